package onnx_test

import (
	"fmt"
	"math"
	"testing"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/kernel"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func mirrored(s *ops.Scope, x *tensor.Tensor) ops.Handle { return ops.Const(s, x) }

func sharded(s *ops.Scope, x *tensor.Tensor) ops.Handle {
	if len(x.Shape()) == 0 {
		return ops.Const(s, x)
	}
	return parallel.Shard(s, x)
}

// call returns a model's whole outputs in inference mode.
func call(t testing.TB, d customdevice.Device, m *onnx.Model, place func(*ops.Scope, *tensor.Tensor) ops.Handle, inputs ...*tensor.Tensor) (outputs []*tensor.Tensor, _ error) {
	err := ops.Run(t.Context(), d, func(s *ops.Scope) error {
		var handles []ops.Handle
		for _, x := range inputs {
			handles = append(handles, place(s, x))
		}
		for _, h := range m.Call(s.In(ops.Inference), handles...) {
			if h.Type().Kind == customdevice.PerDevice {
				h = parallel.AllGather(s, h)
			}
			y, err := h.Read(t.Context())
			if err != nil {
				return err
			}
			outputs = append(outputs, y)
		}
		return nil
	})
	return outputs, err
}

func floats(x *tensor.Tensor) []float64 {
	wide := kit.Must(tensor.Zeros(tensor.Float64, x.Len()))
	kernel.Convert(tensor.Float64, wide.Bytes(), x.DType(), x.Bytes())
	return kit.Must(tensor.View[float64](wide))
}

// agree compares as numpy.allclose does, and integers exactly.
func agree(got, want []*tensor.Tensor, relative, absolute float64) error {
	if len(got) != len(want) {
		return fmt.Errorf("there are %d outputs, want %d", len(got), len(want))
	}
	for i, x := range got {
		y := want[i]
		if x.DType() != y.DType() || !x.Shape().Equal(y.Shape()) {
			return fmt.Errorf("output %d is %v%v, want %v%v", i, x.DType(), x.Shape(), y.DType(), y.Shape())
		}
		if !x.DType().IsFloat() && !x.Equal(y) {
			return fmt.Errorf("output %d is %v, want %v", i, x, y)
		}
		wanted := floats(y)
		for j, a := range floats(x) {
			b := wanted[j]
			if a != b && (!math.IsNaN(a) || !math.IsNaN(b)) && (math.IsInf(b, 0) || !(math.Abs(a-b) <= absolute+relative*math.Abs(b))) {
				return fmt.Errorf("output %d has %v at %d, want %v", i, a, j, b)
			}
		}
	}
	return nil
}

// mustCall is call for a model that works.
func mustCall(t testing.TB, d customdevice.Device, m *onnx.Model, place func(*ops.Scope, *tensor.Tensor) ops.Handle, inputs ...*tensor.Tensor) []*tensor.Tensor {
	t.Helper()
	outputs, err := call(t, d, m, place, inputs...)
	kit.OK(t, err)
	return outputs
}

func near(t testing.TB, got, want []*tensor.Tensor) {
	t.Helper()
	kit.OK(t, agree(got, want, 1e-4, 1e-5))
}

// opsOf counts the ops of a model's optimized graph by name, for sharded inputs.
func opsOf(t testing.TB, d customdevice.Device, m *onnx.Model, mode ops.Mode, inputs ...*tensor.Tensor) map[string]int {
	t.Helper()
	counts := map[string]int{}
	kit.Run(t, d, func(s *ops.Scope) {
		var handles []ops.Handle
		for _, x := range inputs {
			handles = append(handles, sharded(s, x))
		}
		g, err := function.New("model", func(s *ops.Scope, in []ops.Handle) []ops.Handle { return m.Call(s, in...) }).Graph(s.In(mode), handles...)
		kit.OK(t, err)
		for _, n := range g.Nodes() {
			counts[n.Op.Name]++
		}
	})
	return counts
}

// gradients returns those of the sum of the squares of the first output, with respect to each variable that has one.
func gradients(t testing.TB, d customdevice.Device, m *onnx.Model, place func(*ops.Scope, *tensor.Tensor) ops.Handle, inputs ...*tensor.Tensor) (all []*tensor.Tensor) {
	t.Helper()
	kit.Run(t, d, func(s *ops.Scope) {
		var handles []ops.Handle
		for _, x := range inputs {
			handles = append(handles, place(s, x))
		}
		tape := autodiff.Record(s)
		y := m.Call(s.In(ops.Training), handles...)[0]
		total := ops.Sum(s, ops.Mul(s, y, y))
		if total.Type().Kind == customdevice.PerDevice {
			total = parallel.AllReduce(s, total, collective.Sum)
		}
		for _, g := range autodiff.Gradients(tape, total, m.Variables()...) {
			if !g.IsZero() {
				value, err := g.Read(t.Context())
				kit.OK(t, err)
				all = append(all, value)
			}
		}
	}, ops.WithSeed(1, 0))
	return all
}

// trainable says of each variable whether it is.
func trainable(m *onnx.Model) map[string]bool {
	all := map[string]bool{}
	for _, v := range m.Variables() {
		all[v.Name()] = v.Trainable()
	}
	return all
}
