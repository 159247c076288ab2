package autodiff_test

import (
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

const ruleless = "test.Ruleless"

func init() {
	def := *kit.Must(customdevice.LookupOp("Neg"))
	def.Name = ruleless
	kit.Must(0, customdevice.Register(def))
}

func TestGradientsOfGradientsAndStoppedOnes(t *testing.T) {
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		tape, x := autodiff.Record(s), kit.Scalar(s, 3)
		first := tape.Gradient(ops.Add(s, ops.Mul(s, x, x), x), x)
		kit.Is(t, first, float32(7))
		kit.Is(t, tape.Gradient(first, x), float32(2))
		kit.Is(t, tape.Gradient(ops.Mul(s, x, ops.StopGradient(s, x)), x), float32(3))
		kit.Is(t, tape.Gradient(x, x), float32(1))
	})
}

func TestAnUnconnectedSourceHasNoGradientWhichIsNotZeros(t *testing.T) {
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		tape, x := autodiff.Record(s), kit.Scalar(s, 3)
		for _, target := range []ops.Handle{
			kit.Scalar(s, 1), ops.FillLike(s, x, 1), ops.Cast(s, ops.Less(s, x, x), tensor.Float32),
			ops.Apply(s, ruleless, nil, ops.StopGradient(s, x)), ops.StopGradient(s, ops.Apply(s, ruleless, nil, x)),
		} {
			kit.Equal(t, tape.Gradient(target, x).IsZero(), true)
		}
		kit.Is(t, tape.Gradient(ops.Scale(s, x, 0), x), float32(0))
	})
}

func TestWhatCannotBeDifferentiatedIsAnError(t *testing.T) {
	d := kit.CPU(t, 0)
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) {
		tape, x := autodiff.Record(s), kit.Scalar(s, 3)
		tape.Gradient(ops.Apply(s, ruleless, nil, x), x)
	}), tensor.NotFound, ruleless, "autodiff.Register")
	kit.Refused(t, d, func(s *ops.Scope) { autodiff.Record(s).Gradient(kit.Scalar(s, 1), ops.Const(s, 1)) }, "int64")
	kit.Refused(t, d, func(s *ops.Scope) { autodiff.Record(s).Gradient(kit.Scalar(s, 1), nil) }, "zero")
	for _, op := range []string{"Add", "StopGradient"} {
		kit.Error(t, autodiff.Register(op, func(*ops.Scope, *autodiff.Call) []ops.Handle { return nil }), tensor.AlreadyExists, op)
	}
}

func TestAMirroredValuesGradientIsSummedExactlyOnce(t *testing.T) {
	d := kit.Parallel(t, 2)
	w := kit.Variable(t, d, "w", float32(1))
	kit.Run(t, d, func(s *ops.Scope) {
		tape, x := autodiff.Record(s), parallel.Pack[float32](s, 2, 5)
		gradient := tape.Gradient(parallel.Sum(s, ops.Mul(s, w.Read(s), x)), w)
		kit.Equal(t, gradient.Type().Kind, customdevice.Mirrored)
		kit.Parts[float32](t, s, gradient, 7, 7)

		local := parallel.Vary(s, w.Read(s))
		kit.Parts[float32](t, s, tape.Gradient(ops.Mul(s, local, x), local), 2, 5)
		kit.Is(t, tape.Gradient(ops.Scale(s, w.Read(s), 3), w), float32(3))

		loss := parallel.AllReduce(s, ops.Mul(s, w.Read(s), parallel.Pack[float32](s, 3, 5)), collective.Sum)
		kit.Is(t, loss, float32(8))
		kit.Is(t, tape.Gradient(loss, w), float32(8))
		kit.Is(t, tape.Gradient(ops.Add(s, loss, ops.Scale(s, w.Read(s), 100)), w), float32(108))
	})
	kit.Refused(t, d, func(s *ops.Scope) {
		autodiff.Record(s).Gradient(ops.Mul(s, w.Read(s), parallel.Pack[float32](s, 2, 5)), w)
	}, "parallel.Mean", "parallel.Sum")
}

func TestAVariablesGradientCoversAllItsReads(t *testing.T) {
	d := kit.CPU(t, 0)
	w := kit.Variable(t, d, "w", float32(3))
	kit.Run(t, d, func(s *ops.Scope) {
		early := w.Read(s)
		tape := autodiff.Record(s)
		loss := ops.Mul(s, early, w.Read(s))
		w.AssignSub(s, tape.Gradient(loss, w))
		kit.Is(t, tape.Gradient(loss, w), float32(6))
	})
}

func TestOneStepOfADenseLayer(t *testing.T) {
	log := logging.New(kit.Parallel(t, 2))
	step := func(total func(*ops.Scope, ops.Handle) ops.Handle, options ...variable.Option) (w, b *variable.Variable) {
		w = kit.Variable(t, log, "w", [][]float32{{1, 1, 1, 1, 1}}, options...)
		b = kit.Variable(t, log, "b", []float32{1, 1, 1, 1, 1}, options...)
		kit.Run(t, log, func(s *ops.Scope) {
			tape, x := autodiff.Record(s), parallel.Shard(s, [][]float32{{-0.5}, {0.5}})
			miss := ops.Sub(s, ops.Add(s, ops.MatMul(s, x, w.Read(s)), b.Read(s)), ops.Const(s, []float32{0, 1, 2, 3, 4}))
			gradients := autodiff.Gradients(tape, total(s, ops.Mul(s, miss, miss)), w, b)
			w.AssignSub(s, ops.Scale(s, gradients[0], 0.01))
			b.AssignSub(s, ops.Scale(s, gradients[1], 0.01))
		})
		return w, b
	}
	w, b := step(func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.Sum(s, x) })
	_, ownBias := step(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Sum(s, x) }, variable.WithValuePerDevice())
	kit.Run(t, log, func(s *ops.Scope) {
		kit.Is(t, w.Read(s), [][]float32{{0.99, 0.99, 0.99, 0.99, 0.99}})
		kit.Is(t, b.Read(s), []float32{0.96, 1, 1.04, 1.08, 1.12})
		kit.Parts(t, s, ownBias.Read(s), []float32{0.99, 1.01, 1.03, 1.05, 1.07}, []float32{0.97, 0.99, 1.01, 1.03, 1.05})
	})
	var reduced []int
	for _, e := range log.Record() {
		if e.Name == "AllReduce" {
			reduced = append(reduced, len(e.Operands))
		}
	}
	kit.Equal(t, reduced, []int{1, 2}) // the loss, and then both gradients as one
}

func TestReleasingNeverSilentlyCutsAGradient(t *testing.T) {
	w := kit.Variable(t, kit.CPU(t, 0), "w", float32(3))
	square := func(s *ops.Scope) []ops.Handle { return []ops.Handle{ops.Mul(s, w.Read(s), w.Read(s))} }
	kit.Run(t, w.Device(), func(s *ops.Scope) {
		s.Tidy(square)
		tape := autodiff.Record(s)
		kit.Is(t, tape.Gradient(s.Tidy(square)[0], w), float32(6))
	})
	kit.Error(t, kit.Try(t, w.Device(), func(s *ops.Scope) {
		tape := autodiff.Record(s)
		y := square(s)[0]
		w.Read(s).Release()
		tape.Gradient(y, w)
	}), tensor.FailedPrecondition, "released")
}
