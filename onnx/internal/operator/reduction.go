package operator

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

type reductionOp = func(s *ops.Scope, x ops.Handle, axes ...int) ops.Handle

func reductionOperators() []*Operator {
	sum := by(ops.Sum)
	return []*Operator{
		reduction("ReduceSum", sum), reduction("ReduceProd", by(ops.Prod)), reduction("ReduceMean", mean),
		reduction("ReduceMax", extreme(ops.Max)), reduction("ReduceMin", extreme(ops.Min)),
		reduction("ReduceL1", func(x Array, axes ...int) Array { return sum(x.Unary(ops.Abs), axes...) }),
		reduction("ReduceSumSquare", func(x Array, axes ...int) Array { return sum(x.Mul(x), axes...) }),
		reduction("ReduceL2", inFloats(length)),
		reduction("ReduceLogSum", inFloats(func(x Array, axes ...int) Array { return sum(x, axes...).Unary(ops.Log) })),
		reduction("ReduceLogSumExp", inFloats(by(ops.LogSumExp))),
		position("ArgMax", ops.ArgMax), position("ArgMin", ops.ArgMin),
		{Name: "TopK", Inputs: "X #K?", Outputs: 2, Attributes: "axis k largest sorted", Compute: func(n *Node, in []Array) []Array {
			k, order := n.Int("k", -1), ops.Descending
			if !in[1].IsZero() {
				k = in[1].Int()
			}
			if !n.Bool("largest", true) {
				order = ops.Ascending
			}
			values, indices := sorted(in[0], n.Int("axis", -1), k, order)
			return []Array{values, indices}
		}},
		running("CumSum", 0, func(x Array, axis int) Array {
			return x.Along([]int{axis}, func(s *ops.Scope, x ops.Handle, axes []int) ops.Handle { return ops.CumSum(s, x, axes[0]) })
		}),
		running("CumProd", 1, func(x Array, axis int) Array {
			return scan(x, axis, func(earlier, later Array, _ int) Array { return earlier.Mul(later) })
		}),
	}
}

// A reducer leaves its axes with a length of 1.
type reducer = func(x Array, axes ...int) Array

func by(op reductionOp) reducer {
	return func(x Array, axes ...int) Array { return x.Reduce(op, axes...) }
}

func reduction(name string, reduce reducer) *Operator {
	return &Operator{Name: name, Inputs: "data #axes?", Attributes: "axes keepdims noop_with_empty_axes", Compute: widened(one(func(n *Node, in []Array) Array {
		axes := n.list("axes", in[1])
		if len(axes) == 0 && !n.Bool("noop_with_empty_axes", false) {
			axes = array.Axes(0, in[0].Rank())
		}
		return keptOrDropped(n, reduce(in[0], axes...), axes...)
	}))}
}

func keptOrDropped(n *Node, x Array, axes ...int) Array {
	if n.Bool("keepdims", true) {
		return x
	}
	return x.Squeeze(axes...)
}

func mean(x Array, axes ...int) Array {
	count := 1
	for _, axis := range axes {
		count *= x.Dim(axis)
	}
	return x.Reduce(ops.Sum, axes...).Div(x.Scalar(float64(count)))
}

// length is the Euclidean norm. As in PyTorch its gradient at the origin is 0, where that of the root is infinite.
func length(x Array, axes ...int) Array {
	squares := x.Mul(x).Reduce(ops.Sum, axes...)
	origin := squares.Equal(x.Scalar(0))
	return origin.Where(x.Scalar(0), origin.Where(x.Scalar(1), squares).Unary(ops.Sqrt))
}

func extreme(op reductionOp) reducer {
	return func(x Array, axes ...int) Array {
		if x.DType() == tensor.Bool {
			return x.Cast(tensor.Uint8).Reduce(op, axes...).Cast(tensor.Bool)
		}
		return x.Reduce(op, axes...)
	}
}

func inFloats(reduce reducer) reducer {
	return func(x Array, axes ...int) Array {
		if x.DType().IsInteger() {
			return reduce(x.Cast(tensor.Float64), axes...).Cast(x.DType())
		}
		return reduce(x, axes...)
	}
}

func position(name string, op func(s *ops.Scope, x ops.Handle, axis int) ops.Handle) *Operator {
	first := by(func(s *ops.Scope, x ops.Handle, axes ...int) ops.Handle { return op(s, x, axes[0]) })
	return &Operator{Name: name, Inputs: "data", Attributes: "axis keepdims select_last_index", Compute: one(func(n *Node, in []Array) Array {
		x, axis := in[0], n.Int("axis", 0)
		if n.Bool("select_last_index", false) {
			return keptOrDropped(n, n.Known(x.Dim(axis)-1).Sub(first(x.Flip(axis), axis)), axis)
		}
		return keptOrDropped(n, first(x, axis), axis)
	})}
}

// sorted returns the first k elements of a stable sort, and where they were.
func sorted(x Array, axis, k int, order ops.Order) (values, indices Array) {
	require(0 <= k && k <= x.Dim(axis), "axis %d of %v does not have %d elements", axis, x, k)
	indices = x.Along([]int{axis}, func(s *ops.Scope, x ops.Handle, axes []int) ops.Handle {
		return ops.Apply(s, catalog.Own("ArgSort"), customdevice.Attrs{"axis": axes[0], "count": k, "descending": order == ops.Descending}, x)
	})
	return x.GatherElements(axis, indices), indices
}

func running(name string, neutral float64, accumulate func(x Array, axis int) Array) *Operator {
	return &Operator{Name: name, Inputs: "x #axis", Attributes: "exclusive reverse", Compute: widened(one(func(n *Node, in []Array) Array {
		x, axis := in[0], in[1].Int()
		if n.Bool("reverse", false) {
			x = x.Flip(axis)
		}
		if n.Bool("exclusive", false) && x.Dim(axis) > 0 {
			x = x.Pad(axis, 1, -1, x.Scalar(neutral))
		}
		x = accumulate(x, axis)
		if n.Bool("reverse", false) {
			x = x.Flip(axis)
		}
		return x
	}))}
}
