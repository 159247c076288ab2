package gpu_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func zeros(s *ops.Scope, shape ...int) ops.Handle {
	return ops.Const(s, kit.Must(tensor.New(make([]float32, tensor.Shape(shape).Len()), shape...)))
}

func TestANewLengthCompilesNothing(t *testing.T) {
	t.Setenv("LOCKSTEP_KERNEL_CACHE", "off")
	d, spy := spied(t)
	layer := function.New("layer", func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		tape := autodiff.Record(s)
		x := ops.GELU(s, ops.MatMul(s, ops.RMSNorm(s, in[0], in[2], 1e-6), in[1]))
		heads := ops.Reshape(s, x, 2, -1, 2, 12)
		loss := ops.Mean(s, ops.Attention(s, heads, heads, heads, ops.WithCausalMask()))
		return autodiff.Gradients(tape, loss, in...)
	})
	compilations := func(length int) int {
		return counted(&spy.compilations, func() {
			kit.Run(t, d, func(s *ops.Scope) { layer.Call(s, zeros(s, 2, length, 24), zeros(s, 24, 24), zeros(s, 24)) })
		})
	}
	if compilations(20) == 0 {
		t.Fatal("the first call compiled nothing")
	}
	for _, length := range []int{21, 32, 57, 100, 129} {
		if n := compilations(length); n > 0 {
			t.Errorf("a length of %d compiled %d kernels", length, n)
		}
	}
}

func TestKernelsAreKeptOnDisk(t *testing.T) {
	folder := filepath.Join(t.TempDir(), "kernels")
	t.Setenv("LOCKSTEP_KERNEL_CACHE", folder)
	compilations := func() int64 {
		d, spy := spied(t)
		kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Iota(s, 3), []int64{0, 1, 2}) })
		return spy.compilations.Load()
	}
	kit.Equal(t, []int64{compilations(), compilations()}, []int64{1, 0})

	file := kit.Must(filepath.Glob(filepath.Join(folder, "*")))[0]
	whole := kit.Must(os.ReadFile(file))
	for _, damaged := range [][]byte{nil, whole[:len(whole)/2], append([]byte{1}, whole...)} {
		kit.OK(t, os.WriteFile(file, damaged, 0o600))
		kit.Equal(t, []int64{compilations(), compilations()}, []int64{1, 0})
	}

	for _, useless := range []string{"off", filepath.Join(file, "within a file")} {
		t.Setenv("LOCKSTEP_KERNEL_CACHE", useless)
		kit.Equal(t, []int64{compilations(), compilations()}, []int64{1, 1})
	}
}
