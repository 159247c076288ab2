package cuda

import (
	"path/filepath"
	"testing"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func TestListDescribesEachGPUWithoutAContext(t *testing.T) {
	s := UseStandIn(t)
	s.Set("memory", 80<<30)
	s.Fail("cuDevicePrimaryCtxRetain", outOfMemory)
	all, err := list()
	kit.OK(t, err)
	kit.Equal(t, all, []backend.Properties{
		{Model: "Stand-in 0", Memory: 80 << 30, MaxAllocation: 80 << 30, Units: 100},
		{Model: "Stand-in 1", Memory: 80 << 30, MaxAllocation: 80 << 30, Units: 101},
	})
	_, err = openDriver(1, ownProducts) // the first to ask for a context
	kit.Error(t, err, tensor.ResourceExhausted, "cuDevicePrimaryCtxRetain")
	kit.Equal(t, mustOpen(t, 1, ownProducts).Properties(), all[1])
}

func TestAMissingDriverSaysWhatToInstall(t *testing.T) {
	t.Setenv("LOCKSTEP_CUDA", filepath.Join(t.TempDir(), "none.so"))
	_, err := list()
	kit.Error(t, err, tensor.NotFound, "none.so", "install NVIDIA's driver", "LOCKSTEP_CUDA")
}

func TestOpeningSaysWhatIsAmiss(t *testing.T) {
	variable := func(name, file string) func(*testing.T, *StandIn) {
		return func(t *testing.T, _ *StandIn) { t.Setenv(name, Toolkit(t, file)) }
	}
	setting := func(name string, value int) func(*testing.T, *StandIn) {
		return func(_ *testing.T, s *StandIn) { s.Set(name, value) }
	}
	initResult := func(result int) func(*testing.T, *StandIn) {
		return func(_ *testing.T, s *StandIn) { s.Fail("cuInit", result) }
	}
	for name, c := range map[string]struct {
		prepare func(*testing.T, *StandIn)
		code    tensor.Code
		words   []string
	}{
		"the stub of libcuda":  {variable("LOCKSTEP_CUDA", "lib/stubs/libcuda.so"), tensor.NotFound, []string{"stub", "install NVIDIA's driver"}},
		"not libcuda":          {variable("LOCKSTEP_CUDA", "lib/libnvrtc.so"), tensor.NotFound, []string{"lacks cuInit", "LOCKSTEP_CUDA"}},
		"an old driver":        {setting("version", 11080), tensor.NotFound, []string{"11.8", "525"}},
		"no GPU":               {setting("devices", 0), tensor.NotFound, []string{"no GPU", "CUDA_VISIBLE_DEVICES"}},
		"too few GPUs":         {setting("devices", 1), tensor.NotFound, []string{"no GPU 1", "from 0 to 0"}},
		"an updated driver":    {initResult(driverMismatch), tensor.FailedPrecondition, []string{"error 803", "reboot"}},
		"a broken driver":      {initResult(999), tensor.Unavailable, []string{"CUDA_ERROR_UNKNOWN", "nvidia-smi"}},
		"no NVRTC":             {variable("LOCKSTEP_NVRTC", "none.so"), tensor.NotFound, []string{"cuda-nvrtc", "LOCKSTEP_NVRTC", "libnvrtc.so.13"}},
		"not NVRTC":            {variable("LOCKSTEP_NVRTC", "lib/stubs/libcuda.so"), tensor.FailedPrecondition, []string{"lacks nvrtcVersion", "LOCKSTEP_NVRTC"}},
		"a driver for CUDA 12": {setting("version", 12080), tensor.FailedPrecondition, []string{"too new for NVIDIA's driver", "libnvrtc.so.12"}},
		"a GPU for CUDA 12":    {setting("architecture", 70), tensor.FailedPrecondition, []string{"capability 7.0", "libnvrtc.so.12"}},
		"no cuBLAS":            {variable("LOCKSTEP_CUBLAS", "none.so"), tensor.NotFound, []string{"conda-forge's libcublas", "LOCKSTEP_CUBLAS"}},
		"not cuBLAS":           {variable("LOCKSTEP_CUBLAS", "lib/libnvrtc.so"), tensor.FailedPrecondition, []string{"lacks cublas", "LOCKSTEP_CUBLAS"}},
	} {
		t.Run(name, func(t *testing.T) {
			c.prepare(t, UseStandIn(t))
			_, err := openDriver(1, Float32)
			kit.Error(t, err, c.code, c.words...)
		})
	}
}

func TestTheNewestLibraryThatCanRunIsTriedFirst(t *testing.T) {
	kit.Equal(t, toolkitPaths("libnvrtc", 13), []string{
		"libnvrtc.so.13", "/usr/local/cuda/lib64/libnvrtc.so.13", "libnvrtc.so.12", "/usr/local/cuda/lib64/libnvrtc.so.12",
	})
}

func TestGoKeepsItsSignalHandlers(t *testing.T) {
	s := UseStandIn(t)
	replaced := func() bool { return int32(dynlib.Call(s.library.Address("standin_has_signal"))) != 0 }
	kit.Must(list())
	kit.Equal(t, replaced(), false)

	first := dynlib.KeepSignals()
	dynlib.Call(s.library.Address("cuInit"), 0)
	kit.Equal(t, replaced(), true)
	second := dynlib.KeepSignals()
	first()
	second()
	kit.Equal(t, replaced(), false)
}
