package variable

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/gofrs/flock"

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
	if strings.HasPrefix(name, namePrefix) { // which is written while no other process writes
		f.sweep()
	}
	return atomicfile.Write(f.path(name), write)
}

func (f folder) sweep() { atomicfile.Sweep(string(f), namePrefix, partPrefix, probeName) }

func (f folder) Open(_ context.Context, name string) (io.ReadCloser, error) {
	return os.Open(f.path(name))
}

func (f folder) List(context.Context) (names []string, err error) {
	entries, err := os.ReadDir(string(f))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if !entry.IsDir() && entry.Name() != lockName {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

func (f folder) Delete(_ context.Context, name string) error { return os.Remove(f.path(name)) }

// lock takes the operating system's lock on a file in the folder, which ends with the process. That is a file, and not
// the folder itself, as NFS shares only the locks of files between machines.
//
// A folder that cannot be written is not locked: it may only be read, and whoever writes to it gets a better error.
func (f folder) lock(unsupported func(error)) (unlock func(), taken bool) {
	_ = os.MkdirAll(string(f), 0o777) // or else the file cannot be opened
	path, flag := f.path(lockName), os.O_CREATE|os.O_RDWR
	for {
		file := flock.New(path, flock.SetFlag(flag), flock.SetPermissions(0o666))
		locked, err := file.TryLock()
		_, unopened := errors.AsType[*fs.PathError](err)
		switch {
		case errors.Is(err, fs.ErrPermission) && flag != os.O_RDONLY:
			flag = os.O_RDONLY // the file may be another user's
		case unopened:
			return func() {}, false
		case err != nil:
			unsupported(err)
			return func() { _ = os.Remove(path) }, false
		case !locked:
			return nil, true
		case wasRemoved(file): // by its last holder, after we opened it
			_ = file.Unlock()
		default:
			f.sweep() // or a job that is killed in each first save would fill the disk
			return func() { removeAndUnlock(file) }, false
		}
	}
}

func wasRemoved(file *flock.Flock) bool {
	held, heldErr := file.Stat()
	named, namedErr := os.Stat(file.Path())
	return errors.Is(namedErr, fs.ErrNotExist) || heldErr == nil && namedErr == nil && !os.SameFile(held, named)
}

// removeAndUnlock never removes a file that another job has locked. It ignores errors: a file that stays locks nothing.
func removeAndUnlock(file *flock.Flock) {
	if runtime.GOOS == "windows" { // which removes a file only if nobody has it open
		_ = file.Unlock()
		_ = os.Remove(file.Path())
		return
	}
	_ = os.Remove(file.Path())
	_ = file.Unlock()
}
