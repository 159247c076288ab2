package tensorflow

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/tensor"
)

// pluggables are the libraries that TensorFlow has registered. It ends the process if one registers again.
type pluggables struct {
	mu      sync.Mutex // guards the rest, and is held while one registers
	handles []uintptr  // the loader's, which are the same for every name of a file
	digests []string   // which are the same for every copy
}

var entryPoints = []string{"SE_InitPlugin", "TFNPD_InitPlugin", "TF_InitKernel", "TF_InitGraph"}

// load registers a library, unless that has been done.
func (p *pluggables) load(s *status, path string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	digest := digestOf(path)
	if digest != "" && slices.Contains(p.digests, digest) {
		return nil
	}
	if _, err := dynlib.Open(true, s.path); err != nil { // the library needs TensorFlow's symbols
		return fmt.Errorf("loading %q: %w", path, err)
	}
	so, err := dynlib.Open(false, path)
	switch {
	case err != nil:
		return fmt.Errorf("loading %q: %w", path, err)
	case slices.Contains(p.handles, so.Handle):
		return nil
	case !slices.ContainsFunc(entryPoints, so.Has):
		return tensor.Errorf(tensor.FailedPrecondition, "%q is no plug-in of TensorFlow's; load one of lockstep's with plugin.Open", path)
	}
	dynlib.Call(s.loadPluggable, uintptr(unsafe.Pointer(dynlib.CString(path))), s.object)
	if s.failed() {
		return fmt.Errorf("loading %q: %w", path, s.err)
	}
	p.handles = append(p.handles, so.Handle)
	p.digests = append(p.digests, digest)
	return nil
}

// digestOf is empty for a name that the loader must search for, and for a file that cannot be read.
func digestOf(path string) string {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() || !strings.Contains(path, "/") {
		return ""
	}
	file, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer file.Close() //nolint:errcheck // it was only read
	hash := sha256.New()
	if _, err := io.Copy(hash, file); err != nil {
		return ""
	}
	return string(hash.Sum(nil))
}
