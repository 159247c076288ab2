package gpu_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/gpu"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/gpu/gputest"
	"github.com/lockstep/lockstep/internal/optest"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// checkBits lets nothing fall back to the host, which would have the CPU's bits anyway.
func checkBits(t *testing.T, c gputest.Case, d, cpu customdevice.Device, traced bool) {
	t.Helper()
	strict := kit.Must(customdevice.NewFallback(d, customdevice.WithoutHost()))
	want, err := c.Run(t.Context(), cpu, false)
	kit.OK(t, err)
	got, err := c.Run(t.Context(), strict, traced)
	kit.OK(t, err)
	if diff := gputest.Difference(got, want); diff != "" {
		t.Errorf("%s, traced %t: %s", c.Name, traced, diff)
	}
}

func TestEveryOpHasTheBitsOfTheCPU(t *testing.T) {
	cpu, d := reference(t), device(t)
	for _, op := range optest.All() {
		t.Run(op.Name, func(t *testing.T) {
			for _, c := range gputest.OpCases(op, tensor.Float32, tensor.Float64) {
				checkBits(t, c, d, cpu, false)
			}
		})
	}
}

func TestLargeWorkHasTheBitsOfTheCPU(t *testing.T) {
	cpu, d := reference(t), device(t)
	for _, c := range gputest.Cases() {
		t.Run(c.Name, func(t *testing.T) {
			checkBits(t, c, d, cpu, false)
			checkBits(t, c, d, cpu, true)
		})
	}
}

// With little memory, long sums take several launches.
func TestWideIndicesAndLittleScratchMemoryKeepTheBits(t *testing.T) {
	cpu, d := reference(t), deviceOn(t, newSpy(t), gpu.Settings{Wide: true, MemoryLimit: new(int64(4 << 20))})
	names := []string{"dense[65 1025 67]", "dense[20 5300 20]", "many images", "strides", "causal attention", "a look-up", "sorting"}
	for _, c := range named(t, names...) {
		checkBits(t, c, d, cpu, true)
	}
}

func named(t *testing.T, names ...string) []gputest.Case {
	cases := slices.DeleteFunc(gputest.Cases(), func(c gputest.Case) bool { return !slices.Contains(names, c.Name) })
	kit.Equal(t, len(cases), len(names))
	return cases
}

// A contracting driver fuses products with sums, as compilers do unless they are told not to.
type contracting struct{ backend.Driver }

func (contracting) Toolchain() string { return "contracting" }

func (d contracting) Compile(source string) ([]byte, error) {
	return d.Driver.Compile(strings.Replace(source, "FP_CONTRACT OFF", "FP_CONTRACT ON", 1))
}

func TestTheComparisonFindsACompilerThatContracts(t *testing.T) {
	t.Setenv("LOCKSTEP_KERNEL_CACHE", "off")
	cpu, spy := reference(t), newSpy(t)
	if spy.Dialect() != backend.OpenCL {
		t.Skip("only OpenCL's source has a say in that")
	}
	d, c := deviceOn(t, contracting{spy}, gpu.Settings{}), named(t, "rotation")[0]
	if gputest.Difference(kit.Must(c.Run(t.Context(), d, false)), kit.Must(c.Run(t.Context(), cpu, false))) == "" {
		t.Error("the bits are the same")
	}
}
