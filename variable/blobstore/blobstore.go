// Package blobstore keeps checkpoints in a bucket of the Go CDK, and so in S3, GCS or Azure.
package blobstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"syscall"

	"gocloud.dev/blob"
	"gocloud.dev/gcerrors"

	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// New returns the store of the objects at the top of a bucket, which stays the caller's to close. To use a part of
// one, pass [blob.PrefixedBucket], or add ?prefix=job/ to its URL.
//
// A bucket has no locks: see [variable.Checkpoints.Lock]. One of package fileblob needs ?no_tmp_dir=true, unless it is on
// the file system of [os.TempDir].
func New(bucket *blob.Bucket) variable.Store {
	if bucket == nil {
		return nil // which variable.Checkpoints explains
	}
	return store{bucket}
}

type store struct{ bucket *blob.Bucket }

func (s store) Write(ctx context.Context, name string, write func(io.Writer) error) error {
	uploadCtx, abort := context.WithCancel(ctx)
	defer abort()
	u := &upload{ctx: uploadCtx, bucket: s.bucket, name: name, partSize: unknownPartSize}
	err := write(u)
	if err != nil {
		abort() // or else closing would publish what has been written so far
	}
	closeErr := u.close()
	err = cmp.Or(err, closeErr)
	switch {
	case err != nil && ctx.Err() != nil && !errors.Is(err, ctx.Err()): // drivers may keep only its text
		return fmt.Errorf("%w: %w", ctx.Err(), err)
	case errors.Is(err, syscall.EXDEV):
		return tensor.Errorf(tensor.FailedPrecondition,
			"%w; the bucket is on another file system than the temporary folder, so add no_tmp_dir=true to its URL, or set fileblob's NoTempDir", err)
	}
	return coded(err)
}

// coded marks a refusal, which trying again would not help.
func coded(err error) error {
	if gcerrors.Code(err) == gcerrors.PermissionDenied {
		return tensor.Errorf(tensor.PermissionDenied, "%w", err)
	}
	return err
}

func (s store) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	r, err := s.bucket.NewReader(ctx, name, nil)
	if gcerrors.Code(err) == gcerrors.NotFound {
		return nil, fmt.Errorf("%w: %w", fs.ErrNotExist, err)
	}
	if err != nil {
		return nil, coded(err)
	}
	return &download{ReadCloser: r, left: r.Size()}, nil
}

// A download fails if it ends before the object does, so that the object is not taken for a truncated one.
type download struct {
	io.ReadCloser
	left int64
}

func (d *download) Read(p []byte) (int, error) {
	n, err := d.ReadCloser.Read(p)
	d.left -= int64(n)
	if errors.Is(err, io.EOF) && d.left > 0 {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

func (s store) List(ctx context.Context) (names []string, err error) {
	for objects := s.bucket.List(&blob.ListOptions{Delimiter: "/"}); ; {
		switch object, err := objects.Next(ctx); {
		case errors.Is(err, io.EOF):
			return names, nil
		case err != nil:
			return nil, coded(err)
		case !object.IsDir:
			names = append(names, object.Key)
		}
	}
}

func (s store) Delete(ctx context.Context, name string) error { return s.bucket.Delete(ctx, name) }
