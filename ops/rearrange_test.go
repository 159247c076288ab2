package ops_test

import (
	"math"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func TestOpsAlongTheBatchAxisTakeEachReplicasLength(t *testing.T) {
	t.Parallel()
	kit.Run(t, kit.Parallel(t, 2), func(s *ops.Scope) {
		x := parallel.Shard(s, kit.Must(tensor.From([]int64{1, 2, 3, 5, 4})))
		kit.Parts(t, s, ops.Flip(s, x), []int64{3, 2, 1}, []int64{4, 5})
		kit.Parts(t, s, ops.Tile(s, x, 2), []int64{1, 2, 3, 1, 2, 3}, []int64{5, 4, 5, 4})
		kit.Parts(t, s, ops.StridedSlice(s, x, 0, 0, ops.End, 2), []int64{1, 3}, []int64{5})
		kit.Parts(t, s, ops.Split(s, x, 0, -1, 1)[0], []int64{1, 2}, []int64{5})
		kit.Parts(t, s, ops.PadConstant(s, x, 0, 1, 0, 9), []int64{9, 1, 2, 3}, []int64{9, 5, 4})
		kit.Parts(t, s, ops.PadReflect(s, x, 0, 1, 1), []int64{2, 1, 2, 3, 2}, []int64{4, 5, 4, 5})
		kit.Parts(t, s, ops.PadReplicate(s, x, 0, 0, 2), []int64{1, 2, 3, 3, 3}, []int64{5, 4, 4, 4})
		kit.Parts(t, s, ops.PadCircular(s, x, 0, 2, 0), []int64{2, 3, 1, 2, 3}, []int64{5, 4, 5, 4})
		kit.Parts(t, s, ops.ArgSort(s, x, 0, ops.Descending), []int64{2, 1, 0}, []int64{0, 1})
	})
}

func TestIntegersKeepTheirLimits(t *testing.T) {
	t.Parallel()
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		kit.Is(t, ops.ArgMin(s, ops.Const(s, []int8{0, math.MaxInt8, math.MinInt8, math.MinInt8}), 0), int64(2))
		kit.Is(t, ops.ArgMin(s, ops.Const(s, []uint64{math.MaxUint64, 1, 0}), 0), int64(2))
		kit.Is(t, ops.Clip(s, ops.Const(s, []int64{math.MinInt64, math.MaxInt64}), -3, math.Inf(1)), []int64{-3, math.MaxInt64})
		kit.Is(t, ops.Remainder(s, ops.Const(s, []int32{math.MinInt32, -7, 7}), ops.Const(s, []int32{-1, 3, -3})), []int32{0, 2, -2})
		kit.Is(t, ops.OneHot(s, ops.Const(s, []uint8{2, 0}), 3, tensor.Bool), [][]bool{{false, false, true}, {true, false, false}})
	})
}

func TestAProductHasItsSecondDerivativeAtZeros(t *testing.T) {
	t.Parallel()
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		outer, x := autodiff.Record(s), ops.Const(s, [][]float64{{0, 2, 3}, {0, 0, 5}})
		inner := autodiff.Record(s)
		gradient := inner.Gradient(ops.Sum(s, ops.Prod(s, x, 1)), x)
		kit.Is(t, gradient, [][]float64{{6, 0, 0}, {0, 0, 0}})
		kit.Is(t, outer.Gradient(ops.Sum(s, gradient), x), [][]float64{{5, 3, 2}, {5, 5, 0}})
	})
}

func TestATracedStridedSliceFeedsProductsAndCopiesWhereItLies(t *testing.T) {
	t.Parallel()
	body := func(s *ops.Scope, in []ops.Handle) (results []ops.Handle) {
		for axis := range 2 {
			every := func(step int) ops.Handle { return ops.StridedSlice(s, in[0], axis, 1, ops.End, step) }
			results = append(results, ops.MatMul(s, every(2), ops.Transpose(s, every(2))), ops.MatMul(s, ops.Transpose(s, every(9)), every(9)),
				ops.Concat(s, axis, every(3), every(4)))
		}
		return results
	}
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		x := ops.Cast(s, ops.Reshape(s, ops.Iota(s, 42), 6, 7), tensor.Float32)
		traced := function.New("strided", body).Call(s, x)
		for i, eager := range body(s, []ops.Handle{x}) {
			kit.Is(t, traced[i], kit.Must(eager.Read(t.Context())))
		}
	})
}

func TestBadArgumentsAreRefusedWithTheirCause(t *testing.T) {
	t.Parallel()
	d := kit.CPU(t, 0)
	for cause, misuse := range map[string]func(s *ops.Scope, x, indices ops.Handle){
		"must add up":                      func(s *ops.Scope, x, _ ops.Handle) { ops.Split(s, x, 1, 1, 1) },
		"one may be -1":                    func(s *ops.Scope, x, _ ops.Handle) { ops.Split(s, x, 1, -1, -1) },
		"at least one operand":             func(s *ops.Scope, _, _ ops.Handle) { ops.Stack(s, 0) },
		"overflow":                         func(s *ops.Scope, x, _ ops.Handle) { ops.Tile(s, x, math.MaxInt) },
		"twice":                            func(s *ops.Scope, x, _ ops.Handle) { ops.Flip(s, x, 1, -1) },
		"ops.Flip":                         func(s *ops.Scope, x, _ ops.Handle) { ops.StridedSlice(s, x, 1, 0, 2, -1) },
		"at least 4":                       func(s *ops.Scope, x, _ ops.Handle) { ops.PadReflect(s, x, 1, 3, 0) },
		"at least 5":                       func(s *ops.Scope, x, _ ops.Handle) { ops.PadCircular(s, x, 1, 0, 5) },
		"axis 2 is out of range":           func(s *ops.Scope, x, _ ops.Handle) { ops.PadReplicate(s, x, 2, 1, 1) },
		"must not be negative":             func(s *ops.Scope, x, _ ops.Handle) { ops.PadConstant(s, x, 0, -1, 1, 0) },
		"two axes":                         func(s *ops.Scope, x, _ ops.Handle) { ops.Triu(s, ops.Sum(s, x, 0), 0) },
		"index 3, at position 1":           func(s *ops.Scope, x, i ops.Handle) { ops.GatherElements(s, x, 1, i) },
		"longer only on axis 0":            func(s *ops.Scope, x, i ops.Handle) { ops.GatherElements(s, x, 0, ops.Tile(s, i, 2)) },
		"the updates are":                  func(s *ops.Scope, x, i ops.Handle) { ops.ScatterElements(s, x, 1, i, i) },
		"OneHot is at least 0 and below 3": func(s *ops.Scope, _, i ops.Handle) { ops.OneHot(s, i, 3, tensor.Float32) },
		"integer labels":                   func(s *ops.Scope, x, _ ops.Handle) { ops.OneHot(s, x, 3, tensor.Float32) },
		"cannot take 4":                    func(s *ops.Scope, x, _ ops.Handle) { ops.TopK(s, x, 1, 4) },
		"ops.Ascending":                    func(s *ops.Scope, x, _ ops.Handle) { ops.Sort(s, x, 1, 2) },
		"no smallest":                      func(s *ops.Scope, x, _ ops.Handle) { ops.ArgMin(s, ops.Slice(s, x, 1, 0, 0), 1) },
		"the variance of int":              func(s *ops.Scope, _, i ops.Handle) { ops.Variance(s, i, 1) },
		"does not take int":                func(s *ops.Scope, _, i ops.Handle) { ops.LogSumExp(s, i) },
		"division by zero":                 func(s *ops.Scope, _, i ops.Handle) { ops.Remainder(s, i, i) },
		"cannot hold 0.5":                  func(s *ops.Scope, _, i ops.Handle) { ops.Clip(s, i, 0.5, 1) },
		"height, width, channels":          func(s *ops.Scope, x, _ ops.Handle) { ops.ResizeNearest(s, x, 2, 2) },
		"both lengths must be":             func(s *ops.Scope, x, _ ops.Handle) { ops.ResizeNearest(s, ops.ExpandDims(s, x, 0, 3), 0, 2) },
		"cannot be interpolated":           func(s *ops.Scope, _, i ops.Handle) { ops.ResizeBilinear(s, ops.ExpandDims(s, i, 0, 3), 1, 2) },
	} {
		t.Run(cause, func(t *testing.T) {
			kit.Refused(t, d, func(s *ops.Scope) { misuse(s, ops.Fill(s, tensor.Float32, 1, 2, 3), ops.Const(s, [][]int32{{0, 3}})) }, cause)
		})
	}
}

func TestEmptyValuesAreRearrangedAndSortedAtNoCost(t *testing.T) {
	t.Parallel()
	const long = 1 << 40
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		x, indices := ops.Fill(s, tensor.Float32, 1, long, 2, 0), ops.Fill(s, tensor.Int32, 0, long, 2, 0)
		for _, result := range []ops.Handle{
			ops.Split(s, x, 1, 1, 1)[0], ops.Tile(s, x, 2, 2), ops.Flip(s, x), ops.StridedSlice(s, x, 0, 0, ops.End, 2), ops.Triu(s, x, 0),
			ops.GatherElements(s, x, 1, indices), ops.ScatterAddElements(s, x, 0, indices, x), ops.CumSum(s, x, 1), ops.Prod(s, x, 1),
			ops.ArgSort(s, x, 1, ops.Ascending), ops.ResizeBilinear(s, ops.ExpandDims(s, x, 0), 3, long/4),
		} {
			kit.OK(t, result.Err())
			kit.Equal(t, kit.Must(result.Read(t.Context())).Len(), 0)
		}
	})
}
