package cuda

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

// Toolkit returns the path of a file in the toolkit that the tests use, such as "lib/libnvrtc.so" or "include".
func Toolkit(t testing.TB, file string) string {
	t.Helper()
	root := os.Getenv("LOCKSTEP_TEST_CUDA")
	targets, _ := filepath.Glob(filepath.Join(root, "targets/*-linux"))
	kit.Need(t, root != "" && len(targets) > 0, "the folder that CUDA's headers, NVRTC and cuBLAS are installed in, as LOCKSTEP_TEST_CUDA")
	return filepath.Join(targets[0], file)
}

// A StandIn takes the place of libcuda and cuBLAS. It starts with two GPUs of compute capability 9.0 and 1 GiB.
// Kernels do not run on it, and new memory holds zeros.
type StandIn struct{ library *dynlib.Library }

// standInFile is the library, once a test has built it. The tests that use it set variables, so none runs in parallel.
var standInFile []byte

// UseStandIn has the drivers that the test opens use a new stand-in, and the real NVRTC. When the test ends, it fails if
// a call broke a rule or something was not released.
func UseStandIn(t testing.TB) *StandIn {
	t.Helper()
	include := Toolkit(t, "include")
	if standInFile == nil {
		built := kit.SharedLibrary(t, "testdata/libcuda.c", "testdata/control.c", "testdata/image.c", "testdata/cublas.c",
			"-std=gnu11", "-O1", "-pthread", "-Wl,-Bsymbolic", "-isystem", include)
		standInFile = kit.Must(os.ReadFile(built))
	}
	path := filepath.Join(t.TempDir(), "standin.so") // each copy has a state of its own
	kit.OK(t, os.WriteFile(path, standInFile, 0o700))
	t.Setenv("LOCKSTEP_KERNEL_CACHE", "off")
	t.Setenv("LOCKSTEP_CUDA", path)
	t.Setenv("LOCKSTEP_CUBLAS", path)
	t.Setenv("LOCKSTEP_NVRTC", Toolkit(t, "lib/libnvrtc.so"))
	library, err := dynlib.Open(false, path)
	kit.OK(t, err)
	s := &StandIn{library}
	t.Cleanup(func() {
		if violations := s.Violations(); violations != "" {
			t.Errorf("calls of CUDA broke these rules:\n%s", violations)
		}
		if leaks := s.Leaks(); leaks != "" {
			t.Errorf("these were not released:\n%s", leaks)
		}
	})
	return s
}

// Set changes one of the settings in standin.h.
func (s *StandIn) Set(name string, value int) {
	dynlib.Call(s.library.Address("standin_set"), uintptr(unsafe.Pointer(dynlib.CString(name))), uintptr(value))
}

// Fail has the next call of a symbol, such as "cuMemAlloc_v2", do nothing but return the result.
func (s *StandIn) Fail(symbol string, result int) {
	dynlib.Call(s.library.Address("standin_fail"), uintptr(unsafe.Pointer(dynlib.CString(symbol))), uintptr(result))
}

// Violations returns the rules that calls have broken, and forgets them.
func (s *StandIn) Violations() string {
	return dynlib.String(dynlib.Call(s.library.Address("standin_violations")))
}

// Leaks returns what has not been released.
func (s *StandIn) Leaks() string {
	return dynlib.String(dynlib.Call(s.library.Address("standin_leaks")))
}

// A Launch is a call of cuLaunchKernel.
type Launch struct {
	Groups, Threads int
	Parameters      []byte
}

// Launches returns all of them so far. No launch may overlap with it.
func (s *StandIn) Launches() []Launch {
	var all []Launch
	for {
		address := dynlib.Call(s.library.Address("standin_launch"), uintptr(len(all)))
		if address == 0 {
			return all
		}
		l := (*struct {
			groups, threads, size int
			parameters            *byte
		})(dynlib.Pointer(address))
		all = append(all, Launch{l.groups, l.threads, bytes.Clone(unsafe.Slice(l.parameters, l.size))})
	}
}
