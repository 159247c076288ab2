// Package atomicfile replaces files so that a reader, even after a crash, finds all of the old or all of the new.
package atomicfile

import (
	"bufio"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// Write has write fill a temporary file beside path, and then syncs it and renames it to path. It follows a
// symbolic link, and keeps the permissions of the file that it replaces. If only the rename fails, as it does for a
// mount point, or on Windows for a file that is open, the error names a file that has what was written.
func Write(path string, write func(io.Writer) error) error {
	file, target, err := create(path)
	if err != nil {
		return err
	}
	if err := fill(file, write); err != nil {
		discard(file)
		return explain(path, err)
	}
	err = os.Rename(file.Name(), target)
	if err != nil {
		err = tensor.Errorf(tensor.FailedPrecondition, "cannot replace %q (%w), so the new content is kept in %q; move or copy it from there",
			path, errors.Unwrap(err), keep(file.Name(), target))
	}
	if folder, err := os.Open(filepath.Dir(target)); err == nil {
		_ = folder.Sync() // not every system can sync a folder, and the file is whole either way
		_ = folder.Close()
	}
	return err
}

func fill(file *os.File, write func(io.Writer) error) error {
	buffered := bufio.NewWriter(file)
	if err := write(buffered); err != nil {
		return err
	}
	for _, step := range []func() error{buffered.Flush, file.Sync, file.Close} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// keep gives a temporary file a name that is not hidden and that Sweep leaves alone, if it can, and returns its path.
func keep(temporary, target string) string {
	extension := filepath.Ext(target)
	kept := fmt.Sprintf("%s.kept-%.8s%s", strings.TrimSuffix(target, extension), rand.Text(), extension)
	if os.Rename(temporary, kept) != nil {
		return temporary
	}
	return kept
}

const temporarySuffix = ".lockstep-tmp"

// Sweep removes what processes that were killed in a Write have left in the folder, for names that begin with a prefix.
func Sweep(folder string, prefixes ...string) {
	entries, _ := os.ReadDir(folder) // leftovers only waste space
	for _, entry := range entries {
		hasPrefix := func(prefix string) bool { return strings.HasPrefix(entry.Name(), "."+prefix) }
		if slices.ContainsFunc(prefixes, hasPrefix) && strings.HasSuffix(entry.Name(), temporarySuffix) {
			_ = os.Remove(filepath.Join(folder, entry.Name()))
		}
	}
}

// Check reports whether Write could begin, so that a long job need not find out at its end.
func Check(path string) error {
	file, _, err := create(path)
	if err == nil {
		discard(file)
	}
	return err
}

func create(path string) (file *os.File, target string, err error) {
	if target, err = filepath.EvalSymlinks(path); err != nil {
		target = path
	}
	old, statErr := os.Stat(target)
	if path == "" || statErr == nil && !old.Mode().IsRegular() {
		return nil, "", invalid.Argument("cannot write %q: it is not a regular file; name one", path)
	}
	temporary := filepath.Join(filepath.Dir(target), fmt.Sprintf(".%.32s.%s%s", filepath.Base(target), rand.Text(), temporarySuffix))
	if file, err = os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666); err != nil {
		return nil, "", explain(path, err)
	}
	if statErr == nil {
		if err := file.Chmod(old.Mode().Perm()); err != nil {
			discard(file)
			return nil, "", explain(path, err)
		}
	}
	return file, target, nil
}

func discard(file *os.File) {
	_ = file.Close()
	_ = os.Remove(file.Name())
}

// explain names the user's path in place of the temporary one.
func explain(path string, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return tensor.Errorf(tensor.NotFound, "cannot write %q: its folder does not exist; create it first: %w", path, err)
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.EROFS):
		return tensor.Errorf(tensor.PermissionDenied, "cannot write %q: %w", path, err)
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return tensor.Errorf(tensor.ResourceExhausted, "cannot write %q: %w", path, err)
	}
	return fmt.Errorf("cannot write %q: %w", path, err)
}
