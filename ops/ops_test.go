package ops_test

import (
	"context"
	"math"
	"slices"
	"testing"

	"gonum.org/v1/gonum/stat"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

type (
	vector = []float64
	matrix = [][]float64
)

var nan, inf = math.NaN(), math.Inf(1)

// decomposing declines every op that can be built from others.
func decomposing(d customdevice.Device) customdevice.Device {
	return customdevice.Intercept(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if def, err := customdevice.LookupOp(call.Op.Name); err == nil && def.Decompose != nil {
			return nil, customdevice.ErrDeclined
		}
		return next(ctx, call)
	})
}

func TestOpsGiveTheirValuesNativelyDecomposedAndOnTheHost(t *testing.T) {
	for name, d := range map[string]customdevice.Device{"cpu": kit.CPU(t, 0), "decomposed": decomposing(kit.CPU(t, 0)), "host": &kit.CopyOnly{}} {
		for _, test := range []func(*testing.T, *ops.Scope){arithmetic, comparisons, reductions, layouts, indexing, matrices} {
			t.Run(name, func(t *testing.T) { kit.Run(t, d, func(s *ops.Scope) { test(t, s) }) })
		}
	}
}

func arithmetic(t *testing.T, s *ops.Scope) {
	for _, dtype := range []tensor.DType{tensor.Float32, tensor.Float64, tensor.Int8, tensor.Int32, tensor.Int64} {
		a, b := ops.Cast(s, ops.Const(s, matrix{{6}, {-12}}), dtype), ops.Cast(s, ops.Const(s, vector{2, -3}), dtype)
		is := func(h ops.Handle, want any) { t.Helper(); kit.Is(t, ops.Cast(s, h, tensor.Float64), want) }
		is(ops.Add(s, a, b), matrix{{8, 3}, {-10, -15}})
		is(ops.Sub(s, a, b), matrix{{4, 9}, {-14, -9}})
		is(ops.Mul(s, a, b), matrix{{12, -18}, {-24, 36}})
		is(ops.Div(s, a, b), matrix{{3, -2}, {-6, 4}})
		is(ops.MulAdd(s, b, b, a), matrix{{10, 15}, {-8, -3}})
		is(ops.Maximum(s, a, b), matrix{{6, 6}, {2, -3}})
		is(ops.Minimum(s, a, b), matrix{{2, -3}, {-12, -12}})
		is(ops.Neg(s, b), vector{-2, 3})
		is(ops.Abs(s, b), vector{2, 3})
		is(ops.ReLU(s, b), vector{2, 0})
		is(ops.Scale(s, b, 4), vector{8, -12})
		is(ops.FillLike(s, a, 7), matrix{{7}, {7}})
		is(ops.Apply(s, "ReluGradient", nil, a, b), matrix{{6, 0}, {-12, 0}})
	}
	x := ops.Const(s, vector{0, 4, -1, nan})
	kit.Is(t, ops.Exp(s, x), vector{1, 54.598150033, 0.367879441, nan})
	kit.Is(t, ops.Log(s, x), vector{-inf, 1.386294361, nan, nan})
	kit.Is(t, ops.Sqrt(s, x), vector{0, 2, nan, nan})
	kit.Is(t, ops.Tanh(s, x), vector{0, 0.9993293, -0.761594156, nan})
	kit.Is(t, ops.ReLU(s, x), vector{0, 4, 0, nan})
	kit.Is(t, ops.Maximum(s, ops.Const(s, 1.0), x), vector{1, 4, 1, nan})
	kit.Is(t, ops.Div(s, ops.Const(s, []int32{7, -7}), ops.Const(s, int32(2))), []int32{3, -3})
}

func comparisons(t *testing.T, s *ops.Scope) {
	x, two := ops.Const(s, vector{1, 2, 3, nan}), ops.Const(s, 2.0)
	less, equal := ops.Less(s, x, two), ops.Equal(s, x, two)
	kit.Is(t, less, []bool{true, false, false, false})
	kit.Is(t, equal, []bool{false, true, false, false})
	kit.Is(t, ops.NotEqual(s, x, two), []bool{true, false, true, true})
	kit.Is(t, ops.LessEqual(s, x, two), []bool{true, true, false, false})
	kit.Is(t, ops.Greater(s, x, two), []bool{false, false, true, false})
	kit.Is(t, ops.GreaterEqual(s, x, two), []bool{false, true, true, false})
	kit.Is(t, ops.And(s, ops.Or(s, less, equal), ops.Not(s, less)), []bool{false, true, false, false})
	kit.Is(t, ops.Where(s, less, ops.Const(s, matrix{{8}, {9}}), x), matrix{{8, 2, 3, nan}, {9, 2, 3, nan}})
}

func reductions(t *testing.T, s *ops.Scope) {
	x, none := ops.Const(s, matrix{{1, 5, 5}, {4, 2, -6}}), ops.Fill(s, tensor.Float64, 0, 0, 2)
	kit.Is(t, ops.Sum(s, x), 11.0)
	kit.Is(t, ops.Sum(s, x, -1), vector{11, 0})
	kit.Is(t, ops.Mean(s, x, 0), vector{2.5, 3.5, -0.5})
	kit.Is(t, ops.Max(s, x, 0), vector{4, 5, 5})
	kit.Is(t, ops.Min(s, x, 1, 0), -6.0)
	kit.Is(t, ops.ArgMax(s, x, 1), []int64{1, 0})
	kit.Is(t, ops.ArgMax(s, x, 0), []int64{1, 0, 0})
	kit.Is(t, ops.ArgMax(s, ops.Const(s, vector{1, nan, inf, nan}), 0), 1)
	kit.Is(t, ops.Max(s, ops.Const(s, vector{1, nan, inf})), nan)
	kit.Is(t, ops.SumLike(s, x, ops.Const(s, matrix{{0}, {0}})), matrix{{11}, {0}})
	kit.Is(t, ops.SumLike(s, x, x), matrix{{1, 5, 5}, {4, 2, -6}})
	kit.Is(t, ops.Sum(s, none, 0), vector{0, 0})
	kit.Is(t, ops.Max(s, none), -inf)
	kit.Is(t, ops.Min(s, ops.Cast(s, none, tensor.Int8)), int8(127))
}

func layouts(t *testing.T, s *ops.Scope) {
	x := ops.Const(s, matrix{{1, 2, 3}, {4, 5, 6}})
	kit.Is(t, ops.Reshape(s, x, -1, 2), matrix{{1, 2}, {3, 4}, {5, 6}})
	kit.Is(t, ops.ReshapeLike(s, x, ops.Iota(s, 6)), vector{1, 2, 3, 4, 5, 6})
	kit.Is(t, ops.ExpandDims(s, ops.Iota(s, 2), 0, -1), [][][]int{{{0}, {1}}})
	kit.Is(t, ops.Transpose(s, x), matrix{{1, 4}, {2, 5}, {3, 6}})
	kit.Is(t, ops.Transpose(s, x, -1, 0), matrix{{1, 4}, {2, 5}, {3, 6}})
	kit.Is(t, ops.BroadcastTo(s, ops.Const(s, matrix{{1}, {2}}), 2, 2), matrix{{1, 1}, {2, 2}})
	kit.Is(t, ops.BroadcastLike(s, ops.Iota(s, 3), x), [][]int{{0, 1, 2}, {0, 1, 2}})
	kit.Is(t, ops.StopGradient(s, ops.Const(s, 1)), 1)
}

func indexing(t *testing.T, s *ops.Scope) {
	x, column := ops.Const(s, matrix{{1, 2, 3}, {4, 5, 6}}), ops.Const(s, matrix{{7}, {8}})
	kit.Is(t, ops.Slice(s, x, 1, -2, ops.End), matrix{{2, 3}, {5, 6}})
	kit.Is(t, ops.Slice(s, x, 0, 1, 1), [][3]float64{})
	kit.Is(t, ops.Pad(s, column, -1, 2, 1), matrix{{0, 0, 7, 0}, {0, 0, 8, 0}})
	kit.Is(t, ops.Apply(s, "PadLike", customdevice.Attrs{"axis": 1, "start": -2, "stop": 2}, column, x), matrix{{0, 7, 0}, {0, 8, 0}})
	joined := ops.Concat(s, 1, column, x)
	kit.Is(t, joined, matrix{{7, 1, 2, 3}, {8, 4, 5, 6}})
	kit.Is(t, ops.ApplyN(s, 2, "SplitLike", customdevice.Attrs{"axis": 1}, joined, x, column)[1], matrix{{3}, {6}})
	kit.Is(t, ops.Gather(s, x, 1, ops.Const(s, []uint8{2, 0, 2})), matrix{{3, 1, 3}, {6, 4, 6}})
	kit.Is(t, ops.Gather(s, x, 0, ops.Const(s, 1)), vector{4, 5, 6})
	kit.Is(t, ops.ScatterAdd(s, x, 1, ops.Const(s, []int32{2, 0, 2}), x), matrix{{3, 2, 7}, {9, 5, 16}})
}

func matrices(t *testing.T, s *ops.Scope) {
	m, batch := ops.Const(s, kit.M), ops.Const(s, [][][]float32{kit.M, {{0, 1}, {1, 0}}})
	kit.Is(t, ops.MatMul(s, m, m, ops.TransposeA), [][]float32{{10, 14}, {14, 20}})
	kit.Is(t, ops.MatMul(s, m, m, ops.TransposeB), [][]float32{{5, 11}, {11, 25}})
	kit.Is(t, ops.MatMul(s, batch, m), [][][]float32{kit.MM, {{3, 4}, {1, 2}}})
	kit.Is(t, ops.MatMul(s, m, batch), [][][]float32{kit.MM, {{2, 1}, {4, 3}}})
	kit.Is(t, ops.MatMul(s, ops.Fill(s, tensor.Int32, 1, 1, 0), ops.Fill(s, tensor.Int32, 1, 0, 2)), [][]int32{{0, 0}})

	logits, labels := ops.Const(s, matrix{{1000, 1000 + math.Log(3)}, {0, -inf}}), ops.Const(s, []uint8{0, 0})
	kit.Is(t, ops.Softmax(s, logits), matrix{{0.25, 0.75}, {1, 0}})
	kit.Is(t, ops.LogSoftmax(s, logits), matrix{{math.Log(0.25), math.Log(0.75)}, {0, -inf}})
	kit.Is(t, ops.CrossEntropy(s, logits, labels), vector{math.Log(4), 0})
	kit.Is(t, ops.Apply(s, "CrossEntropyGradient", nil, ops.Const(s, vector{2, 1}), logits, labels), matrix{{-1.5, 1.5}, {0, 0}})
	kit.Is(t, ops.Softmax(s, ops.Const(s, []float32{5, 5})), []float32{0.5, 0.5})
}

func TestOpsRefuseOperandsThatMakeNoSense(t *testing.T) {
	for _, d := range []customdevice.Device{kit.CPU(t, 0), decomposing(kit.CPU(t, 0))} {
		for words, op := range map[string]func(*ops.Scope, ops.Handle) ops.Handle{
			"[2,2] and [3] do not broadcast": func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.Add(s, m, ops.Fill(s, m.DType(), 0, 3)) },
			"does not take int64":            func(s *ops.Scope, _ ops.Handle) ops.Handle { return ops.Exp(s, ops.Iota(s, 1)) },
			"are float16 and float":          func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.Add(s, ops.Cast(s, m, tensor.Float16), m) },
			"int64 cannot hold 0.5":          func(s *ops.Scope, _ ops.Handle) ops.Handle { return ops.Scale(s, ops.Iota(s, 1), 0.5) },
			"would be rounded":               func(s *ops.Scope, _ ops.Handle) ops.Handle { return ops.Mean(s, ops.Iota(s, 1)) },
			"must be bool":                   func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.Where(s, m, m, m) },
			"axis 2 is out of range":         func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.Sum(s, m, 2) },
			"axis 1 twice":                   func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.Sum(s, m, 1, -1) },
			"at most one length":             func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.Reshape(s, m, -1, -1) },
			"each axis":                      func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.Transpose(s, m, 0, 0) },
			"does not broadcast to [2]":      func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.BroadcastTo(s, m, 2) },
			"from 1 to 3":                    func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.Slice(s, m, 0, 1, 3) },
			"cannot pad":                     func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.Pad(s, m, 0, math.MaxInt, 1) },
			"differ only on axis 0":          func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.Concat(s, 0, m, ops.Sum(s, m, 0)) },
			"at least one operand":           func(s *ops.Scope, _ ops.Handle) ops.Handle { return ops.Concat(s, 0) },
			"no largest element":             func(s *ops.Scope, _ ops.Handle) ops.Handle { return ops.ArgMax(s, ops.Iota(s, 0), 0) },
			"index -1":                       func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.Gather(s, m, 0, ops.Const(s, -1)) },
			"index 2": func(s *ops.Scope, m ops.Handle) ops.Handle {
				return ops.ScatterAdd(s, m, 0, ops.Const(s, []int{0, 2}), m)
			},
			"2, at position 1":      func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.CrossEntropy(s, m, ops.Const(s, []int{0, 2})) },
			"integer class numbers": func(s *ops.Scope, m ops.Handle) ops.Handle { return ops.CrossEntropy(s, m, m) },
		} {
			kit.Refused(t, d, func(s *ops.Scope) { op(s, ops.Const(s, kit.M)) }, words)
		}
	}
}

func TestEveryTypeCanBeStoredMovedAndCast(t *testing.T) {
	other := kit.CPU(t, 1)
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		for from := tensor.Bool; from <= tensor.Float64; from++ {
			x := ops.Transpose(s.On(other), ops.Cast(s, ops.Const(s, matrix{{1, 1}, {0, 1}}), from))
			for to := tensor.Bool; to <= tensor.Float64; to++ {
				kit.Is(t, ops.Cast(s, ops.Cast(s, x, to), tensor.Float64), matrix{{1, 0}, {1, 1}})
			}
		}
	})
}

func TestCastsAreTheSameOnEveryMachine(t *testing.T) {
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		x := ops.Const(s, vector{-1.9, 300, nan, inf, -inf})
		kit.Is(t, ops.Cast(s, x, tensor.Uint8), []uint8{0, 255, 0, 255, 0})
		kit.Is(t, ops.Cast(s, x, tensor.Int64), []int64{-1, 300, 0, math.MaxInt64, math.MinInt64})
		kit.Is(t, ops.Cast(s, x, tensor.Bool), []bool{true, true, true, true, true})
		kit.Is(t, ops.Cast(s, ops.Const(s, 300), tensor.Int8), int8(44))
		// Rounding to float32 first would make this a tie, and then 256.
		kit.Is(t, ops.Cast(s, ops.Const(s, 257+1e-9), tensor.BFloat16), tensor.NewBF16(258))
		kit.Is(t, ops.Cast(s, ops.Const(s, vector{2049 + 1e-9, 1e300}), tensor.Float16), []tensor.F16{tensor.NewF16(2050), tensor.NewF16(1e9)})
	})
}

func TestRandomValuesDependOnKeyAndPositionOnly(t *testing.T) {
	for _, random := range []func(*ops.Scope, ops.Handle) ops.Handle{ops.RandomUniform, ops.RandomNormal} {
		draw := func(replicas int, seed, step uint64, skipped int) *tensor.Tensor {
			return kit.Must(ops.Eval(t.Context(), kit.Parallel(t, replicas), func(s *ops.Scope) ops.Handle {
				like := parallel.Shard(s, make([][3]float32, 5))
				for range skipped {
					random(s, like)
				}
				return parallel.AllGather(s, random(s, like))
			}, ops.WithSeed(seed, step)))
		}
		want := draw(1, 1, 2, 0)
		for _, replicas := range []int{2, 3, 7} {
			kit.Equal(t, draw(replicas, 1, 2, 0), want)
		}
		if slices.ContainsFunc([]*tensor.Tensor{draw(1, 9, 2, 0), draw(1, 1, 9, 0), draw(1, 1, 2, 1)}, want.Equal) {
			t.Error("another seed, step or draw gave the same values")
		}
	}
	kit.Error(t, kit.Try(t, kit.CPU(t, 0), func(s *ops.Scope) { ops.RandomUniform(s, ops.Const(s, 1.0)) }), tensor.FailedPrecondition, "WithSeed")
}

func TestRandomValuesHaveTheirDistributions(t *testing.T) {
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		like := ops.Fill(s, tensor.Float64, 0, 100_000)
		for h, want := range map[ops.Handle][3]float64{ops.RandomUniform(s, like): {0.5, 1.0 / 12, -1.2}, ops.RandomNormal(s, like): {0, 1, 0}} {
			values := kit.Must(tensor.View[float64](kit.Must(h.Read(t.Context()))))
			mean, variance := stat.MeanVariance(values, nil)
			kurtosis, correlation := stat.ExKurtosis(values, nil), stat.Correlation(values[1:], values[:len(values)-1], nil)
			if max(math.Abs(mean-want[0]), math.Abs(variance/want[1]-1), math.Abs(kurtosis-want[2])/4, math.Abs(correlation)) > 0.015 {
				t.Errorf("mean %v, variance %v, kurtosis %v, correlation %v; want %v", mean, variance, kurtosis, correlation, want)
			}
		}
	}, ops.WithSeed(1, 0))
}
