package operator

import (
	"math"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

type (
	unaryOp  = func(s *ops.Scope, x ops.Handle) ops.Handle
	binaryOp = func(s *ops.Scope, a, b ops.Handle) ops.Handle
)

func arithmeticOperators() []*Operator {
	return []*Operator{
		binary("Add", ops.Add), binary("Sub", ops.Sub), binary("Mul", ops.Mul), binary("Div", ops.Div),
		binary("And", ops.And), binary("Or", ops.Or), binary("Xor", ops.NotEqual), unary("Not", ops.Not),
		binary("Equal", ops.Equal), binary("Less", ops.Less), binary("LessOrEqual", ops.LessEqual),
		binary("Greater", ops.Greater), binary("GreaterOrEqual", ops.GreaterEqual),
		variadic("Sum", ops.Add), variadic("Max", ops.Maximum), variadic("Min", ops.Minimum),
		{Name: "Mean", Inputs: "data...", Compute: widened(one(func(_ *Node, in []Array) Array {
			return fold(ops.Add, in).Div(in[0].Scalar(float64(len(in))))
		}))},
		{Name: "Pow", Inputs: "X Y", Attributes: "axis broadcast", Compute: one(func(n *Node, in []Array) Array {
			return power(in[0], legacyAligned(n, in[0], in[1]))
		})},
		{Name: "Mod", Inputs: "A B", Attributes: "fmod", Compute: one(func(n *Node, in []Array) Array {
			if n.Bool("fmod", false) {
				return in[0].Binary(ops.Fmod, in[1])
			}
			return in[0].Binary(ops.Remainder, in[1])
		})},
		{Name: "Where", Inputs: "condition X Y", Compute: one(func(_ *Node, in []Array) Array { return in[0].Where(in[1], in[2]) })},
		{Name: "Clip", Inputs: "input =min? =max?", Attributes: "min max", Compute: one(clip)},
		{Name: "Cast", Inputs: "input", Attributes: "to saturate round_mode", Compute: one(func(n *Node, in []Array) Array {
			return in[0].Cast(n.DType("to", 0))
		})},
		{Name: "CastLike", Inputs: "input ~target_type", Attributes: "saturate round_mode", Compute: one(func(_ *Node, in []Array) Array {
			return in[0].Cast(in[1].DType())
		})},
		function("IsNaN", "", func(_ *Node, x Array) Array { return x.Binary(ops.NotEqual, x) }),
		function("IsInf", "detect_negative detect_positive", isInf),
	}
}

func unary(name string, op unaryOp) *Operator {
	return &Operator{Name: name, Inputs: "X", Compute: one(func(_ *Node, in []Array) Array { return in[0].Unary(op) })}
}

func binary(name string, op binaryOp) *Operator {
	return &Operator{Name: name, Inputs: "A B", Attributes: "axis broadcast", Compute: one(func(n *Node, in []Array) Array {
		return in[0].Binary(op, legacyAligned(n, in[0], in[1]))
	})}
}

// legacyAligned follows opset 6, in which the axes of b may match those of a from any one on.
func legacyAligned(n *Node, a, b Array) Array {
	if !n.Has("axis") || !n.Bool("broadcast", false) {
		return b
	}
	return b.Unsqueeze(array.Axes(b.Rank(), a.Rank()-a.Axis(n.Int("axis", 0)))...)
}

func variadic(name string, op binaryOp) *Operator {
	return &Operator{Name: name, Inputs: "data...", Compute: one(func(_ *Node, in []Array) Array { return fold(op, in) })}
}

func fold(op binaryOp, arrays []Array) Array {
	result := arrays[0]
	for _, next := range arrays[1:] {
		result = result.Binary(op, next)
	}
	return result
}

func power(x, exponent Array) Array {
	switch small := exponent.Rank() <= x.Rank(); {
	case small && exponent.Is(1):
		return x
	case small && exponent.Is(2):
		return x.Mul(x)
	case small && exponent.Is(3) && !catalog.IsHalf(x.DType()):
		return x.Mul(x).Mul(x)
	case small && exponent.Is(0.5) && x.DType().IsFloat():
		return x.Unary(ops.Sqrt)
	case x.DType() == exponent.DType():
		return x.Binary(ops.Pow, exponent)
	case x.DType().IsInteger() && exponent.DType().IsInteger():
		return x.Binary(ops.Pow, exponent.Cast(x.DType()))
	}
	return x.Cast(tensor.Float64).Binary(ops.Pow, exponent.Cast(tensor.Float64)).Cast(x.DType())
}

func clip(n *Node, in []Array) Array {
	x := in[0]
	bound := func(input Array, name string, open float64) Array {
		if !input.IsZero() {
			return input.Item()
		}
		return x.Scalar(n.Float(name, float32(open)))
	}
	low, high := bound(in[1], "min", math.Inf(-1)), bound(in[2], "max", math.Inf(1))
	if x.DType().IsFloat() && low.Is(0) && high.Is(6) {
		return x.Unary(ops.ReLU6)
	}
	return array.Map(func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.ClipBetween(s, in[0], in[1], in[2]) }, x, low, high)
}

func isInf(n *Node, x Array) Array {
	find := func(name string, sign int) Array {
		if n.Bool(name, true) {
			return x.Equal(x.Scalar(math.Inf(sign)))
		}
		return n.Known(false).Expand(x.Shape()...)
	}
	return find("detect_negative", -1).Binary(ops.Or, find("detect_positive", 1))
}
