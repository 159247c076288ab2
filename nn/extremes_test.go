package nn_test

import (
	"math"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

var (
	inf = float32(math.Inf(1))
	nan = float32(math.NaN())
)

func build[L any](t *testing.T, d customdevice.Device, layer func(*nn.Builder) L) L {
	built, variables, err := nn.Build(t.Context(), d, 0, layer)
	kit.OK(t, err)
	kit.Destroy(t, variables...)
	return built
}

func values(t *testing.T, s *ops.Scope, h ops.Handle) []float64 {
	t.Helper()
	if h.Type().Kind == customdevice.PerDevice {
		h = parallel.AllGather(s, h)
	}
	read, err := ops.Cast(s, h, tensor.Float64).Read(t.Context())
	kit.OK(t, err)
	return kit.Must(tensor.View[float64](read))
}

func TestEveryLayerAgreesWithFloat64AtTheEndsOfTheRange(t *testing.T) {
	checkLayers(t, "testdata/extremes.safetensors", func(want *tensor.Tensor) cmp.Option {
		elements, _ := tensor.View[float32](want) // none, if it is a count
		largest := 0.0
		for _, x := range elements {
			if !math.IsInf(float64(x), 0) {
				largest = max(largest, math.Abs(float64(x)))
			}
		}
		return testutil.TensorsWithin(2e-5, 1e-5*largest+1e-44)
	})
}

func TestADenseLayersGradientsOverAMillionRows(t *testing.T) {
	d := kit.CPU(t, 0)
	dense := build(t, d, func(b *nn.Builder) *nn.Dense { return nn.NewDense(b, "d", 2, 1) })
	kit.Run(t, d, func(s *ops.Scope) {
		tape := autodiff.Record(s)
		y := dense.Forward(s, ops.Fill(s, tensor.Float32, 0.1, 1_000_000, 2))
		kit.Equal(t, values(t, s, tape.Gradient(ops.Sum(s, y), dense.Weight)), []float64{1e5, 1e5}, testutil.TensorsWithin(2e-5, 0))
		kit.Equal(t, values(t, s, tape.Gradient(ops.Scale(s, ops.Sum(s, y), 0.1), dense.Bias)), []float64{1e5}, testutil.TensorsWithin(2e-5, 0))
	})
}

// eachNorm normalizes x as one row of a layer norm, and as one feature of a batch norm.
func eachNorm[T float32 | float64](t *testing.T, x []T, epsilon float64, check func(got []float64)) {
	d := kit.Parallel(t, 3)
	layer := &nn.LayerNorm{Weight: kit.Variable(t, d, "row", slices.Repeat([]T{1}, len(x))), Epsilon: epsilon}
	batch := &nn.BatchNorm{
		Weight: kit.Variable(t, d, "weight", []T{1}), Batches: kit.Variable(t, d, "batches", int64(0)), Momentum: 0.1, Epsilon: epsilon,
		RunningMean: kit.Variable(t, d, "mean", []T{0}), RunningVariance: kit.Variable(t, d, "variance", []T{1}),
	}
	kit.Run(t, d, func(s *ops.Scope) {
		check(values(t, s, layer.Forward(s, ops.Const(s, x))))
		check(values(t, s, batch.Forward(s.In(ops.Training), ops.ExpandDims(s, parallel.Shard(s, x), 1))))
	})
}

func TestANormOfAConstantIsZero(t *testing.T) {
	for _, length := range []int{3, 768, 100_003} {
		for _, value := range []float32{11000.1, -0.1, 1e-42, 7.7e19, math.MaxFloat32} {
			eachNorm(t, slices.Repeat([]float32{value}, length), 1e-5, func(got []float64) {
				if slices.Min(got) != 0 || slices.Max(got) != 0 {
					t.Errorf("%d times %v gives %v", length, value, got[0])
				}
			})
		}
	}
}

func TestANormOfAHugeConstantHasAGradient(t *testing.T) {
	d := kit.CPU(t, 0)
	norm := build(t, d, func(b *nn.Builder) *nn.LayerNorm { return nn.NewLayerNorm(b, "n", 3) })
	norm.Epsilon = 0.01
	kit.Run(t, d, func(s *ops.Scope) {
		tape, x := autodiff.Record(s), ops.Fill(s, tensor.Float32, 1.1e30, 3)
		target := ops.Sum(s, ops.Mul(s, norm.Forward(s, x), ops.Const(s, []float32{3, 0, 0})))
		kit.Is(t, tape.Gradient(target, x), []float32{20, -10, -10})
	})
}

func TestANormNeedsNoSquareToBeInRange(t *testing.T) {
	near := func(want ...float64) func([]float64) {
		return func(got []float64) { kit.Equal(t, got, want, testutil.TensorsWithin(1e-5, 1e-6)) }
	}
	third := 1 / math.Sqrt(3)
	eachNorm(t, []float32{-3e38, 3e38, 3e38, 3e38}, 1e-5, near(-3*third, third, third, third))
	eachNorm(t, []float64{-1.7e308, 1.7e308, 1.7e308, 1.7e308}, 1e-5, near(-3*third, third, third, third))
	eachNorm(t, []float32{1e-30, 2e-30, 2e-30, 2e-30}, 0, near(-3*third, third, third, third))

	// One element stands out, by a unit in the last place or by far.
	const n = 10_001
	for _, pair := range [][2]float32{{1 << 24, 1<<24 + 2}, {0.1, 1e6}} {
		x, want := slices.Repeat(pair[:1], n), slices.Repeat([]float64{-0.01}, n)
		x[0], want[0] = pair[1], 100
		eachNorm(t, x, 0, near(want...))
	}
}

func TestLossesAndActivationsTakeTheirLimitsAtInfinity(t *testing.T) {
	binary := func(targets ...float32) nn.Func {
		return func(s *ops.Scope, x ops.Handle) ops.Handle { return nn.BinaryCrossEntropy(s, x, ops.Const(s, targets)) }
	}
	label := func(class int32) nn.Func {
		return func(s *ops.Scope, x ops.Handle) ops.Handle {
			return ops.Reshape(s, nn.CrossEntropy(s, x, ops.Const(s, class)), 1)
		}
	}
	squared := nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle { return nn.SquaredError(s, x, ops.FillLike(s, x, 1)) })
	type vector = []float32
	ends := vector{-inf, -3e38, 3e38, inf}
	for name, c := range map[string]struct {
		layer       nn.Layer
		x, y, slope vector
	}{
		"binary, right":       {binary(0, 0, 1, 1), ends, vector{0, 0, 0, 0}, vector{0, 0, 0, 0}},
		"binary, wrong":       {binary(1, 1, 0, 0), ends, vector{inf, 3e38, 3e38, inf}, vector{-1, -1, 1, 1}},
		"binary, unsure":      {binary(0.5, 0.5, 0.25, 0.25), ends, vector{inf, 1.5e38, 2.25e38, inf}, vector{-0.5, -0.5, 0.75, 0.75}},
		"binary, NaN":         {binary(0, 1), vector{nan, nan}, vector{nan, nan}, vector{nan, nan}},
		"a masked class":      {label(0), vector{0, 0, -inf}, vector{math.Ln2}, vector{-0.5, 0.5, 0}},
		"a masked label":      {label(2), vector{0, 0, -inf}, vector{inf}, vector{0.5, 0.5, -1}},
		"a certain label":     {label(1), vector{5, inf, -inf}, vector{0}, vector{0, 0, 0}},
		"a certain mistake":   {label(0), vector{5, inf, -inf}, vector{inf}, vector{-1, 1, 0}},
		"two certain classes": {label(0), vector{inf, inf}, vector{nan}, vector{nan, nan}},
		"certain, or NaN":     {label(0), vector{inf, nan}, vector{nan}, vector{nan, nan}},
		"squared error":       {squared, vector{-inf, inf}, vector{inf, inf}, vector{-inf, inf}},
		"relu":                {nn.ReLU(), ends, vector{0, 0, 3e38, inf}, vector{0, 0, 1, 1}},
		"gelu":                {nn.GELU(), ends, vector{0, 0, 3e38, inf}, vector{0, 0, 1, 1}},
		"gelu, handing over":  {nn.GELU(), vector{-40, 39.99, 40, 40.01, nan}, vector{0, 39.99, 40, 40.01, nan}, vector{0, 1, 1, 1, nan}},
		"tanh":                {nn.Tanh(), ends, vector{-1, -1, 1, 1}, vector{0, 0, 0, 0}},
		"sigmoid":             {nn.Sigmoid(), ends, vector{0, 0, 1, 1}, vector{0, 0, 0, 0}},
		"dropout":             {nn.Dropout(1), ends, vector{0, 0, 0, 0}, vector{0, 0, 0, 0}},
	} {
		t.Run(name, func(t *testing.T) {
			kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
				tape, x := autodiff.Record(s), ops.Const(s, c.x)
				y := c.layer.Forward(s.In(ops.Training), x)
				kit.Is(t, y, c.y)
				kit.Is(t, ops.Scale(s, tape.Gradient(ops.Sum(s, ops.Scale(s, y, 4)), x), 0.25), c.slope) // 4·x overflows
			}, ops.WithSeed(1, 0))
		})
	}
}

func TestAHardTargetHasAGradient(t *testing.T) {
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		tape, targets := autodiff.Record(s), ops.Const(s, []float32{0, 1})
		losses := nn.BinaryCrossEntropy(s, ops.Const(s, []float32{-3, 2}), targets)
		kit.Is(t, tape.Gradient(ops.Sum(s, losses), targets), []float32{3, -2})
	})
}

func TestCausalAttentionHidesALaterScoreThatOverflows(t *testing.T) {
	d := kit.CPU(t, 0)
	attention := &nn.Attention{
		In:  &nn.Dense{Weight: kit.Variable(t, d, "in", [][]float32{{1}, {1}, {1}})},
		Out: &nn.Dense{Weight: kit.Variable(t, d, "out", [][]float32{{1}})}, Heads: 1, Causal: true,
	}
	kit.Run(t, d, func(s *ops.Scope) {
		y := attention.Attend(s, ops.Const(s, [][][]float32{{{1e19}, {1}}}), ops.Const(s, [][][]float32{{{2}, {1e30}}}))
		kit.Is(t, y, [][][]float32{{{2}, {1e30}}})
	})
}
