package blobstore

import (
	"context"
	"errors"
	"time"

	"github.com/aws/aws-sdk-go-v2/feature/s3/transfermanager"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"gocloud.dev/blob"
)

const (
	maxParts        = 10_000   // of an object in S3, which allows the fewest
	defaultPartSize = 8 << 20  // of the S3 and Azure drivers
	unknownPartSize = 64 << 20 // enough for 625 GiB

	cleanUpTimeout = 30 * time.Second
)

// An upload is the writing of one object. It begins with the first byte, so that it can be told the size before.
type upload struct {
	ctx      context.Context
	bucket   *blob.Bucket
	name     string
	partSize int // 0 for the driver's own

	writer *blob.Writer
	toS3   *transfermanager.UploadObjectInput // nil for other services
}

// Grow takes the object's size, as a checkpoint gives it before its first byte. Drivers hold several parts in memory,
// so those are no larger than they must be.
func (u *upload) Grow(size int) {
	u.partSize = 0
	if needed := size/maxParts + 1; needed > defaultPartSize {
		u.partSize = needed
	}
}

func (u *upload) begin() (err error) {
	if u.writer != nil {
		return nil
	}
	u.writer, err = u.bucket.NewWriter(u.ctx, u.name, &blob.WriterOptions{
		ContentType: "application/octet-stream",
		BufferSize:  u.partSize,
		BeforeWrite: func(as func(any) bool) error {
			as(&u.toS3)
			return nil
		},
	})
	return err
}

func (u *upload) Write(p []byte) (int, error) {
	if err := u.begin(); err != nil {
		return 0, err
	}
	return u.writer.Write(p)
}

// close publishes the object, unless the context has ended.
func (u *upload) close() error {
	if err := u.begin(); err != nil {
		return err
	}
	err := u.writer.Close()
	if err != nil && u.ctx.Err() != nil {
		u.removeParts(err)
	}
	return err
}

// removeParts does what the S3 driver cannot. The only way to abort a write is to end its context, and the driver asks
// for the parts to be removed under that same context. S3 would keep them, unlisted and charged for.
func (u *upload) removeParts(cause error) {
	var client *s3.Client
	var multipart transfermanager.MultipartUploadError
	if u.toS3 == nil || !errors.As(cause, &multipart) || !u.bucket.As(&client) {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(u.ctx), cleanUpTimeout)
	defer cancel()
	request := &s3.AbortMultipartUploadInput{Bucket: u.toS3.Bucket, Key: u.toS3.Key, UploadId: new(multipart.UploadID())}
	_, _ = client.AbortMultipartUpload(ctx, request) // the write's own error matters more
}
