package testkit

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/tensor"
)

// Otherwise PoCL would compile each kernel again when it first runs.
func init() { Must(0, os.Setenv("POCL_WORK_GROUP_SPECIALIZATION", "0")) }

// NeedGPU takes the error from opening one. It is Need if there is none.
func NeedGPU(t testing.TB, err error) {
	t.Helper()
	Need(t, !errors.Is(err, tensor.NotFound), fmt.Sprintf("a GPU or PoCL (%v)", err))
	OK(t, err)
}

// SkipWithoutSIMD skips a test that compares a GPU's bits with those of the SIMD kernels. It is no Need, since the checks
// leave those out of one build on purpose.
func SkipWithoutSIMD(t testing.TB) {
	t.Helper()
	if cpu.Kernels() == "go" {
		t.Skip("this build has no SIMD kernels")
	}
}

// GPU returns an API's first device, for a test that compares its bits with the CPU's. It is closed when the test ends.
func GPU[Option any](t *testing.T, open func(int, ...Option) (customdevice.Device, error)) customdevice.Device {
	t.Helper()
	SkipIfShort(t)
	SkipWithoutSIMD(t)
	d, err := open(0)
	NeedGPU(t, err)
	t.Cleanup(func() { OK(t, d.Close()) })
	return d
}
