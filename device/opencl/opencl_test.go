package opencl_test

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/device/opencl"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// The tests of package internal/gpu run the kernels through this one.
func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func listed(t *testing.T) []opencl.Info {
	all, err := opencl.List()
	kit.NeedGPU(t, err)
	return all
}

func TestOpeningSaysWhatIsAmiss(t *testing.T) {
	beyond := len(listed(t))
	for name, c := range map[string]struct {
		variable, value string
		index           int
		words           []string
	}{
		"no library":      {"LOCKSTEP_OPENCL", filepath.Join(t.TempDir(), "none.so"), 0, []string{"none.so", "ocl-icd-libopencl1"}},
		"no platform":     {"LOCKSTEP_OPENCL_PLATFORM", "Nobody's", 0, []string{`"Nobody's"`, "install"}},
		"too few devices": {"LOCKSTEP_OPENCL", os.Getenv("LOCKSTEP_OPENCL"), beyond, []string{"no device", "from 0 to"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv(c.variable, c.value)
			_, err := opencl.New(c.index)
			kit.Error(t, err, tensor.NotFound, c.words...)
		})
	}
}

func TestALoaderWithoutDriversSaysWhatToInstall(t *testing.T) {
	kit.Alone(t, func() {
		t.Setenv("OCL_ICD_VENDORS", t.TempDir()) // which the loader reads once
		_, err := opencl.New(0)
		kit.Error(t, err, tensor.NotFound, "pocl-opencl-icd")
	})
}

// PoCL's compiler sets handlers of its own, which would end the process.
func TestGoStillRecoversFromANilPointer(t *testing.T) {
	listed(t)
	kit.Alone(t, func() {
		for _, ownCache := range []string{"off", os.Getenv("LOCKSTEP_KERNEL_CACHE")} {
			t.Setenv("LOCKSTEP_KERNEL_CACHE", ownCache)
			d := kit.Must(opencl.New(0))
			kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Iota(s, 2), []int64{0, 1}) })
			kit.OK(t, d.Close())
		}
		defer func() {
			if err, _ := recover().(error); !errors.As(err, new(runtime.Error)) {
				t.Errorf("recovered %v", err)
			}
		}()
		var nowhere *int
		t.Log(*nowhere)
	})
}
