package cuda

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/internal/gpu/backend"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// arithmetic takes two arrays and 12 bytes.
const arithmetic = `
struct Numbers { int count; float scale, shift; };
extern "C" __global__ void run(char *a, char *b, Numbers numbers) {
	float *x = (float *)a, *y = (float *)b;
	int i = blockIdx.x * blockDim.x + threadIdx.x;
	if (i < numbers.count) y[i] = sqrtf(x[i] * numbers.scale + numbers.shift) / y[i];
}`

// futureGPU is an architecture that no NVRTC knows.
const futureGPU = 990

func TestArithmeticIsNeitherFusedNorApproximateNorFlushed(t *testing.T) {
	UseStandIn(t).Set("architecture", futureGPU)
	ptx, err := mustOpen(t, 0, ownProducts).Compile(arithmetic)
	kit.OK(t, err)
	// With a rounding mode spelled out, the driver may not fuse these either.
	instructions := regexp.MustCompile(`\b[a-z]+(\.[a-z]+)+\.f32\b|\b(mul|add)\.f32\b`).FindAllString(string(ptx), -1)
	var computing []string
	for _, instruction := range instructions {
		if !strings.HasPrefix(instruction, "ld.") && !strings.HasPrefix(instruction, "st.") {
			computing = append(computing, instruction)
		}
	}
	kit.Equal(t, computing, []string{"mul.rn.f32", "add.rn.f32", "sqrt.rn.f32", "div.rn.f32"})
}

func TestAGPUGetsItsOwnCodeOrElsePTX(t *testing.T) {
	for architecture, target := range map[int]string{75: "sm_75", 90: "sm_90", 120: "sm_120", 95: "compute_90", futureGPU: "compute_121"} {
		t.Run(fmt.Sprint(architecture), func(t *testing.T) {
			UseStandIn(t).Set("architecture", architecture)
			d := mustOpen(t, 0, ownProducts)
			if !regexp.MustCompile(`^NVRTC 13\.\d+\.\d+ --gpu-architecture=` + target + ` .*--fmad=false`).MatchString(d.Toolchain()) {
				t.Errorf("the toolchain is %s", d.Toolchain())
			}
			binary, err := d.Compile(arithmetic)
			kit.OK(t, err)
			kit.Equal(t, bytes.HasPrefix(binary, []byte("\x7fELF")), strings.HasPrefix(target, "sm"))
			m := allocate(t, d, 4)
			kit.OK(t, kit.Must(d.NewQueue()).Launch(kit.Must(d.Load(binary)), 1, 1, []backend.Memory{m, m}, make([]byte, 12)))
		})
	}
}

func TestAFailedCompilationShowsTheLog(t *testing.T) {
	UseStandIn(t)
	_, err := mustOpen(t, 0, ownProducts).Compile("\nint x = undeclared;")
	kit.Error(t, err, tensor.Internal, "NVRTC_ERROR_COMPILATION", "kernel.cu(2)", "undeclared")
}

func TestCompilationsMayOverlap(t *testing.T) {
	UseStandIn(t)
	d := mustOpen(t, 0, ownProducts)
	want := kit.Must(d.Compile(arithmetic))
	var all sync.WaitGroup
	for range 4 {
		all.Go(func() {
			if got, err := d.Compile(arithmetic); err != nil || !bytes.Equal(got, want) {
				t.Errorf("the binary differs, and the error is %v", err)
			}
		})
	}
	all.Wait()
}

func TestLoadRefusesWhatHasNoKernel(t *testing.T) {
	UseStandIn(t)
	d := mustOpen(t, 0, ownProducts)
	_, err := d.Load(nil)
	kit.Error(t, err, tensor.Internal, "CUDA_ERROR_INVALID_IMAGE")
	_, err = d.Load(kit.Must(d.Compile(`extern "C" __global__ void other() {}`)))
	kit.Error(t, err, tensor.Internal, "cuModuleGetFunction", "CUDA_ERROR_NOT_FOUND")
}

// A process loads each of these libraries once, so the following tests have one each.

func TestNVRTCFindsItsBuiltinsOffTheLoadersPath(t *testing.T) {
	library := Toolkit(t, "lib/libnvrtc.so")
	kit.Alone(t, func() {
		UseStandIn(t)
		link := filepath.Join(t.TempDir(), "libnvrtc.so") // NVRTC itself looks only beside the link
		kit.OK(t, os.Symlink(library, link))
		t.Setenv("LOCKSTEP_NVRTC", link)
		kit.Must(mustOpen(t, 0, ownProducts).Compile(arithmetic))
	})
}

func TestNVRTCWithoutItsBuiltinsSaysWhereTheyBelong(t *testing.T) {
	library := Toolkit(t, "lib/libnvrtc.so")
	kit.Alone(t, func() {
		UseStandIn(t)
		alone := filepath.Join(t.TempDir(), "libnvrtc.so")
		kit.OK(t, os.WriteFile(alone, kit.Must(os.ReadFile(library)), 0o700))
		t.Setenv("LOCKSTEP_NVRTC", alone)
		_, err := openDriver(0, ownProducts)
		kit.Error(t, err, tensor.NotFound, "put libnvrtc-builtins.so.13.")
	})
}

func TestTheStubOfNVRTCIsRefused(t *testing.T) {
	stub := Toolkit(t, "lib/stubs/libnvrtc.so")
	kit.Alone(t, func() {
		UseStandIn(t)
		t.Setenv("LOCKSTEP_NVRTC", stub)
		_, err := openDriver(0, ownProducts)
		kit.Error(t, err, tensor.NotFound, "toolkit's stub", "cuda-nvrtc")
	})
}
