// Package blobstore keeps checkpoints in a bucket of the Go CDK, and so in S3, GCS or Azure.
package blobstore

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"gocloud.dev/blob"
	"gocloud.dev/gcerrors"

	"github.com/lockstep/lockstep/variable"
)

// New returns the store of the objects at the top of a bucket, which stays the caller's to close. To use a part of
// one, pass [blob.PrefixedBucket], or add ?prefix=job/ to its URL.
func New(bucket *blob.Bucket) variable.Store {
	if bucket == nil {
		return nil // which variable.Checkpoints explains
	}
	return store{bucket}
}

type store struct{ bucket *blob.Bucket }

func (s store) Write(ctx context.Context, name string, write func(io.Writer) error) error {
	ctx, abort := context.WithCancel(ctx)
	defer abort()
	w, err := s.bucket.NewWriter(ctx, name, &blob.WriterOptions{ContentType: "application/octet-stream"})
	if err != nil {
		return err
	}
	if err := write(w); err != nil {
		abort() // or else closing would publish what has been written so far
		_ = w.Close()
		return err
	}
	return w.Close()
}

func (s store) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	r, err := s.bucket.NewReader(ctx, name, nil)
	if gcerrors.Code(err) == gcerrors.NotFound {
		return nil, fmt.Errorf("%w: %w", fs.ErrNotExist, err)
	}
	if err != nil {
		return nil, err
	}
	return r, nil
}

func (s store) List(ctx context.Context) (names []string, err error) {
	for objects := s.bucket.List(&blob.ListOptions{Delimiter: "/"}); ; {
		switch object, err := objects.Next(ctx); {
		case errors.Is(err, io.EOF):
			return names, nil
		case err != nil:
			return nil, err
		case !object.IsDir:
			names = append(names, object.Key)
		}
	}
}

func (s store) Delete(ctx context.Context, name string) error { return s.bucket.Delete(ctx, name) }
