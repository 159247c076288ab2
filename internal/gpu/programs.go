package gpu

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"

	"github.com/lockstep/lockstep/internal/atomicfile"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/gpu/kernels"
)

// programs has the kernels that a device has loaded. It compiles those that are not in a folder of binaries.
type programs struct {
	driver backend.Driver
	cache  string   // the folder, or "" for none
	loaded sync.Map // a *loading by *kernels.Program
}

type loading struct {
	mu     sync.Mutex     // held while the kernel is compiled
	kernel backend.Kernel // nil until that has succeeded
}

// cacheFolder returns "" if the user wants no cache, or has no place for one.
func cacheFolder() string {
	switch folder := os.Getenv("LOCKSTEP_KERNEL_CACHE"); folder {
	case "off":
		return ""
	case "":
	default:
		return folder
	}
	caches, err := os.UserCacheDir()
	if err != nil {
		return ""
	}
	return filepath.Join(caches, "lockstep", "kernels")
}

func (all *programs) load(p *kernels.Program) (_ backend.Kernel, err error) {
	known, ok := all.loaded.Load(p)
	if !ok {
		known, _ = all.loaded.LoadOrStore(p, &loading{})
	}
	l := known.(*loading)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.kernel != nil {
		return l.kernel, nil
	}
	kernel, err := all.build(p.Source(all.driver.Dialect()))
	if err != nil {
		return nil, fmt.Errorf("the kernel %s: %w", p.Kernel, err)
	}
	l.kernel = kernel
	return kernel, nil
}

// build takes a binary from the cache if it is whole and the driver takes it, and otherwise replaces it.
func (all *programs) build(source string) (backend.Kernel, error) {
	name := sha256.Sum256([]byte(all.driver.Toolchain() + "\x00" + source))
	file := hex.EncodeToString(name[:])
	if binary := all.readBinary(file); binary != nil {
		if kernel, err := all.driver.Load(binary); err == nil {
			return kernel, nil
		}
	}
	binary, err := all.driver.Compile(source)
	if err != nil {
		return nil, err
	}
	all.writeBinary(file, binary)
	return all.driver.Load(binary)
}

// A file of the cache is the SHA-256 of a binary, and then that. A driver may crash on one that is damaged.
func (all *programs) readBinary(file string) []byte {
	if all.cache == "" {
		return nil
	}
	data, err := os.ReadFile(filepath.Join(all.cache, file))
	if err != nil || len(data) <= sha256.Size {
		return nil
	}
	if sum := sha256.Sum256(data[sha256.Size:]); !bytes.HasPrefix(data, sum[:]) {
		return nil
	}
	return data[sha256.Size:]
}

// writeBinary gives up in silence, since a cache that cannot be written only costs time.
func (all *programs) writeBinary(file string, binary []byte) {
	if all.cache == "" || os.MkdirAll(all.cache, 0o700) != nil {
		return
	}
	sum := sha256.Sum256(binary)
	_ = atomicfile.Write(filepath.Join(all.cache, file), func(w io.Writer) error {
		_, err := w.Write(append(sum[:], binary...))
		return err
	})
}
