package gpu_test

import (
	"os"
	"testing"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cuda"
	"github.com/lockstep/lockstep/device/opencl"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// The tests run on OpenCL, or on CUDA if LOCKSTEP_TEST_GPU says so.
func openLimited(bytes int64) (customdevice.Device, error) {
	if os.Getenv("LOCKSTEP_TEST_GPU") == "cuda" {
		return cuda.New(0, cuda.WithMemoryLimit(bytes))
	}
	return opencl.New(0, opencl.WithMemoryLimit(bytes))
}

func openDevice() (customdevice.Device, error) { return openLimited(2 << 30) }

// opened takes what a function that opens a device has returned.
func opened(t testing.TB) func(customdevice.Device, error) customdevice.Device {
	return func(d customdevice.Device, err error) customdevice.Device {
		t.Helper()
		kit.NeedGPU(t, err)
		t.Cleanup(func() { kit.OK(t, d.Close()) })
		return d
	}
}

func device(t *testing.T) customdevice.Device { return opened(t)(openDevice()) }

// reference returns a CPU whose bits a GPU has. Tests that compare with it are about arithmetic, and compile many kernels.
func reference(t *testing.T) customdevice.Device {
	kit.SkipIfShort(t)
	kit.SkipWithoutSIMD(t)
	return kit.CPU(t, 0)
}

func asGraph(body function.Body) function.Body {
	f := function.New("body", body)
	return func(s *ops.Scope, in []ops.Handle) []ops.Handle { return f.Call(s, in...) }
}
