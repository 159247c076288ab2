package variable

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/lockstep/lockstep/internal/atomicfile"
)

// A Store holds files by name. Package blobstore has one for S3, GCS and Azure.
type Store interface {
	// Write stores what write writes, durably, in place of any file of that name. If either fails, or the process
	// is killed, the name must hold what it did before.
	Write(ctx context.Context, name string, write func(io.Writer) error) error
	// Open reads a file. For one that is missing, the error matches [fs.ErrNotExist].
	Open(ctx context.Context, name string) (io.ReadCloser, error)
	// List returns the names of the files, in any order.
	List(ctx context.Context) ([]string, error)
	// Delete removes a file.
	Delete(ctx context.Context, name string) error
}

// Folder returns the store of a local folder, which it creates when it first writes. It writes under a temporary
// name, syncs and renames, and removes the temporary files of checkpoints whose process was killed.
func Folder(path string) Store { return folder(cmp.Or(path, ".")) }

type folder string

func (f folder) path(name string) string { return filepath.Join(string(f), name) }

func (f folder) Write(_ context.Context, name string, write func(io.Writer) error) error {
	if err := os.MkdirAll(string(f), 0o777); err != nil {
		return err
	}
	atomicfile.Sweep(string(f), namePrefix)
	return atomicfile.Write(f.path(name), write)
}

func (f folder) Open(_ context.Context, name string) (io.ReadCloser, error) {
	return os.Open(f.path(name))
}

func (f folder) List(context.Context) (names []string, err error) {
	entries, err := os.ReadDir(string(f))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if !entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

func (f folder) Delete(_ context.Context, name string) error { return os.Remove(f.path(name)) }
