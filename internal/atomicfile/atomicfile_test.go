package atomicfile_test

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/lockstep/lockstep/internal/atomicfile"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func TestAFailedWriteLeavesTheOldFileAndNothingElse(t *testing.T) {
	folder, full := t.TempDir(), errors.New("disk full")
	path := filepath.Join(folder, "weights")
	kit.OK(t, os.WriteFile(path, []byte("old"), 0o600))
	err := atomicfile.Write(path, func(w io.Writer) error {
		kit.Must(w.Write(make([]byte, 1<<20)))
		kit.Equal(t, string(kit.Must(os.ReadFile(path))), "old")
		return full
	})
	kit.Error(t, err, full, "weights")
	kit.Equal(t, string(kit.Must(os.ReadFile(path))), "old")
	kit.Equal(t, len(kit.Must(os.ReadDir(folder))), 1)
}

func TestWriteFollowsLinksAndKeepsPermissions(t *testing.T) {
	path, link := filepath.Join(t.TempDir(), "weights"), filepath.Join(t.TempDir(), "link")
	kit.OK(t, os.WriteFile(path, nil, 0o600))
	before := kit.Must(os.Stat(path)).Mode()
	if err := os.Symlink(path, link); err != nil {
		t.Skip("no symbolic links here:", err)
	}
	kit.OK(t, atomicfile.Write(link, func(w io.Writer) error { _, err := io.WriteString(w, "new"); return err }))
	kit.Equal(t, string(kit.Must(os.ReadFile(path))), "new")
	kit.Equal(t, kit.Must(os.Stat(path)).Mode(), before)
}

func TestCheckRefusesWhatCannotBeWritten(t *testing.T) {
	folder := t.TempDir()
	kit.Error(t, atomicfile.Check(folder), tensor.InvalidArgument, "not a regular file")
	kit.Error(t, atomicfile.Check(filepath.Join(folder, "no", "file")), tensor.NotFound, "folder does not exist")
	kit.OK(t, atomicfile.Check(filepath.Join(folder, "file")))
	kit.Equal(t, len(kit.Must(os.ReadDir(folder))), 0)
}

func TestWhatCannotBeRenamedIntoPlaceIsKeptUnderTheNameInTheError(t *testing.T) {
	folder := t.TempDir()
	path := filepath.Join(folder, "weights.safetensors")
	err := atomicfile.Write(path, func(w io.Writer) error {
		kit.Must(io.WriteString(w, "new"))
		return os.MkdirAll(filepath.Join(path, "in the way"), 0o777)
	})
	atomicfile.Sweep(folder, "weights")
	kept := kit.Must(filepath.Glob(filepath.Join(folder, "weights.*.safetensors")))
	kit.Equal(t, len(kept), 1)
	kit.Error(t, err, tensor.FailedPrecondition, filepath.Base(kept[0]))
	kit.Equal(t, string(kit.Must(os.ReadFile(kept[0]))), "new")
}
