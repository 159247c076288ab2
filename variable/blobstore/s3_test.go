package blobstore_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"gocloud.dev/blob/fileblob"
	"gocloud.dev/blob/s3blob"

	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
	"github.com/lockstep/lockstep/variable/blobstore"
)

const mebibyte = 1 << 20

// A fakeS3 answers the real client's uploads, and keeps only their sizes.
type fakeS3 struct {
	onPart func() // called once each part has arrived

	mu        sync.Mutex // guards the rest
	parts     []int64    // of the upload in progress
	published []int64    // the parts of the object
}

func (f *fakeS3) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	size, _ := io.Copy(io.Discard, r.Body)
	f.mu.Lock()
	defer f.mu.Unlock()
	switch query := r.URL.Query(); {
	case query.Has("list-type"):
		_, _ = fmt.Fprint(w, "<ListBucketResult/>")
	case query.Has("uploads"):
		f.parts = []int64{}
		_, _ = fmt.Fprint(w, "<InitiateMultipartUploadResult><UploadId>only</UploadId></InitiateMultipartUploadResult>")
	case query.Get("uploadId") != "only" || f.parts == nil:
		w.WriteHeader(http.StatusForbidden)
		_, _ = fmt.Fprint(w, "<Error><Code>AccessDenied</Code></Error>")
	case query.Has("partNumber"):
		f.parts = append(f.parts, size)
		f.onPart()
	case r.Method == http.MethodPost:
		f.published, f.parts = f.parts, nil
		_, _ = fmt.Fprint(w, "<CompleteMultipartUploadResult/>")
	case r.Method == http.MethodDelete && r.URL.Path == "/bucket/big":
		f.parts = nil
		w.WriteHeader(http.StatusNoContent)
	}
}

func (f *fakeS3) state() (parts, published []int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.parts, f.published
}

func storeOn(t *testing.T, handler http.Handler) variable.Store {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	client := s3.New(s3.Options{
		BaseEndpoint: &server.URL, Region: "nowhere", UsePathStyle: true, HTTPClient: server.Client(),
		Credentials: aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
			return aws.Credentials{AccessKeyID: "dummy", SecretAccessKey: "dummy"}, nil
		}),
	})
	bucket := kit.Must(s3blob.OpenBucket(t.Context(), client, "bucket", nil))
	t.Cleanup(func() { kit.OK(t, bucket.Close()) })
	return blobstore.New(bucket)
}

// announce tells the writer a size, as a checkpoint does.
func announce(w io.Writer, size int) {
	if grower, ok := w.(interface{ Grow(int) }); ok {
		grower.Grow(size)
	}
}

func TestPartsAreLargeEnoughForTenThousandToHoldTheObject(t *testing.T) {
	for announced, written := range map[int]int{100 << 30: 17 * mebibyte, 0: 65 * mebibyte} {
		server := &fakeS3{onPart: func() {}}
		kit.OK(t, storeOn(t, server).Write(t.Context(), "big", func(w io.Writer) error {
			if announced > 0 {
				announce(w, announced)
			}
			_, err := w.Write(make([]byte, written))
			return err
		}))
		if _, parts := server.state(); 10_000*slices.Max(parts) < 100<<30 {
			t.Errorf("with a size of %d, the parts are %v", announced, parts)
		}
	}
}

func TestACheckpointOfCommonSizeGoesInSmallParts(t *testing.T) {
	server := &fakeS3{onPart: func() {}}
	v := kit.Variable(t, cpu.New(0), "v", make([]uint8, 17*mebibyte))
	kit.OK(t, variable.NewCheckpoints(storeOn(t, server)).Save(t.Context(), 1, []*variable.Variable{v}, nil))
	_, parts := server.state()
	kit.Equal(t, slices.Max(parts), 8*mebibyte)
}

func TestAnAbortedUploadLeavesNoParts(t *testing.T) {
	failure := errors.New("the device failed")
	for _, cause := range []error{failure, context.Canceled} {
		ctx, cancel := context.WithCancel(t.Context())
		arrived := make(chan struct{})
		server := &fakeS3{onPart: sync.OnceFunc(func() { close(arrived) })}
		err := storeOn(t, server).Write(ctx, "big", func(w io.Writer) error {
			announce(w, 17*mebibyte)
			kit.Must(w.Write(make([]byte, 17*mebibyte)))
			<-arrived
			if errors.Is(cause, failure) {
				return failure
			}
			cancel()
			return nil
		})
		cancel()
		kit.Error(t, err, cause)
		if parts, published := server.state(); parts != nil || published != nil {
			t.Errorf("after %q, the parts %v are left and %v are published", cause, parts, published)
		}
	}
}

func TestABucketThatForbidsWritingIsFoundByTheCheck(t *testing.T) {
	err := variable.NewCheckpoints(storeOn(t, &fakeS3{})).CheckWritable(t.Context(), nil)
	kit.Error(t, err, tensor.PermissionDenied, "cannot be saved")
}

func TestAConnectionThatIsCutIsNotADamagedCheckpoint(t *testing.T) {
	const name = "checkpoint-000000001.safetensors"
	folder, v := t.TempDir(), []*variable.Variable{kit.Variable(t, cpu.New(0), "v", make([]uint8, 1000))}
	kit.OK(t, variable.NewCheckpoints(variable.Folder(folder)).Save(t.Context(), 1, v, nil))
	content := kit.Must(os.ReadFile(filepath.Join(folder, name)))
	store := storeOn(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("list-type") {
			_, _ = fmt.Fprintf(w, "<ListBucketResult><Contents><Key>%s</Key><Size>%d</Size><LastModified>2020-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>", name, len(content))
			return
		}
		w.Header().Set("Content-Length", fmt.Sprint(len(content)))
		_, _ = w.Write(content[:700])
	}))
	_, err := variable.NewCheckpoints(store).Restore(t.Context(), v)
	kit.Error(t, err, tensor.Unavailable, name)
}

func TestAFileBucketOnAnotherFileSystemSaysWhatItNeeds(t *testing.T) {
	folder := t.TempDir()
	elsewhere, err := os.MkdirTemp("/dev/shm", "lockstep") //nolint:usetesting // it must be on another file system
	if err != nil {
		t.Skip("no second file system:", err)
	}
	defer os.RemoveAll(elsewhere) //nolint:errcheck // it is temporary
	if os.Rename(t.TempDir(), filepath.Join(elsewhere, "moved")) == nil {
		t.Skip("no second file system")
	}
	t.Setenv("TMPDIR", elsewhere)
	save := func(options *fileblob.Options) error {
		bucket := kit.Must(fileblob.OpenBucket(folder, options))
		return errors.Join(variable.NewCheckpoints(blobstore.New(bucket)).Save(t.Context(), 1, nil, nil), bucket.Close())
	}
	kit.Error(t, save(nil), tensor.FailedPrecondition, "no_tmp_dir")
	kit.OK(t, save(&fileblob.Options{NoTempDir: true}))
}
