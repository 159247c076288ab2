package array

import (
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// Unary applies an elementwise op.
func (a Array) Unary(op func(s *ops.Scope, x ops.Handle) ops.Handle) Array {
	return Map(func(s *ops.Scope, in []ops.Handle) ops.Handle { return op(s, in[0]) }, a)
}

// Binary applies an elementwise op to the array and another.
func (a Array) Binary(op func(s *ops.Scope, a, b ops.Handle) ops.Handle, b Array) Array {
	return Map(func(s *ops.Scope, in []ops.Handle) ops.Handle { return op(s, in[0], in[1]) }, a, b)
}

// Add returns a + b.
func (a Array) Add(b Array) Array { return a.Binary(ops.Add, b) }

// Sub returns a - b.
func (a Array) Sub(b Array) Array { return a.Binary(ops.Sub, b) }

// Mul returns a * b.
func (a Array) Mul(b Array) Array { return a.Binary(ops.Mul, b) }

// Div returns a / b.
func (a Array) Div(b Array) Array { return a.Binary(ops.Div, b) }

// Less returns a < b.
func (a Array) Less(b Array) Array { return a.Binary(ops.Less, b) }

// Equal returns a == b.
func (a Array) Equal(b Array) Array { return a.Binary(ops.Equal, b) }

// Plus adds a number.
func (a Array) Plus(value float64) Array { return a.Add(a.Scalar(value)) }

// Times multiplies by a number.
func (a Array) Times(value float64) Array {
	if value == 1 {
		return a
	}
	return a.Mul(a.Scalar(value))
}

// Where returns yes where the array is true, and no elsewhere.
func (a Array) Where(yes, no Array) Array {
	return Map(func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Where(s, in[0], in[1], in[2]) }, a, yes, no)
}

// Cast converts the elements.
func (a Array) Cast(dtype tensor.DType) Array {
	if a.DType() == dtype {
		return a
	}
	return a.Unary(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Cast(s, x, dtype) })
}

// Reduce applies a reduction such as ops.Sum, and leaves its axes with a length of 1. No axes means none.
func (a Array) Reduce(op func(s *ops.Scope, x ops.Handle, axes ...int) ops.Handle, axes ...int) Array {
	if len(axes) == 0 {
		return a
	}
	return a.Along(axes, func(s *ops.Scope, x ops.Handle, axes []int) ops.Handle {
		return ops.ExpandDims(s, op(s, x, axes...), axes...)
	})
}

// MatMul is NumPy's matmul.
func (a Array) MatMul(b Array) Array {
	Require(a.Rank() > 0 && b.Rank() > 0 && a.Dim(-1) == b.Dim(max(b.Rank()-2, 0)), "%v and %v cannot be multiplied", a, b)
	switch {
	case a.Rank() == 1:
		return a.Unsqueeze(0).MatMul(b).Squeeze(-min(b.Rank(), 2))
	case b.Rank() == 1:
		return a.MatMul(b.Unsqueeze(1)).Squeeze(-1)
	case b.Rank() == 2 && a.Rank() > 2: // the rows may lie in any order
		rows, back := a.WithLast(-1)
		return back(product(rows, b))
	}
	return product(a, b)
}

// product leaves it to the kernel to transpose a factor whose last two axes are stored the other way round.
func product(a, b Array) Array {
	rank := max(a.Rank(), b.Rank())
	leading := Letters(rank - 2)
	var transposed ops.Transposed
	factor := func(x Array, last string, flag ops.Transposed) (Array, string) {
		x = x.filled([]int{x.Rank() - 2, x.Rank() - 1})
		if stored := x.significant(); slices.Index(stored, x.Rank()-2) > slices.Index(stored, x.Rank()-1) && slices.Contains(stored, x.Rank()-1) {
			x, last = x.MoveAxis(-1, -2), last[1:]+last[:1]
			transposed |= flag
		}
		return x, leading[rank-x.Rank():] + last + "*"
	}
	a, left := factor(a, "M_", ops.TransposeA)
	b, right := factor(b, "_N", ops.TransposeB)
	return One(left+","+right+"->"+leading+"MN", func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return ops.MatMul(s, in[0], in[1], transposed)
	}, a, b)
}
