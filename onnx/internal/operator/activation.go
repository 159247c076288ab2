package operator

import (
	"math"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func activationOperators() []*Operator {
	return []*Operator{
		{Name: "Relu", Inputs: "X", Compute: one(func(_ *Node, in []Array) Array {
			if in[0].DType().IsInteger() {
				return in[0].Binary(ops.Maximum, in[0].Scalar(0))
			}
			return in[0].Unary(ops.ReLU)
		})},
		unary("Sigmoid", ops.Sigmoid), unary("Softplus", ops.Softplus),
		function("LeakyRelu", "alpha", func(n *Node, x Array) Array { return leakyRelu(x, n.Float("alpha", 0.01)) }),
		{Name: "PRelu", Inputs: "X slope", Compute: one(func(n *Node, in []Array) Array {
			x, slope := in[0], in[1]
			if n.Opset < 7 && slope.Rank() == 1 { // it has one for each channel
				slope = slope.Unsqueeze(array.Axes(1, x.Rank()-1)...)
			}
			return x.Scalar(0).Less(x).Where(x, x.Mul(slope))
		})},
		function("Elu", "alpha", func(n *Node, x Array) Array { return elu(x, n.Float("alpha", 1)) }),
		function("Selu", "alpha gamma", func(n *Node, x Array) Array {
			return elu(x, n.Float("alpha", 1.6732632)).Times(n.Float("gamma", 1.050701))
		}),
		function("Celu", "alpha", func(n *Node, x Array) Array {
			alpha := n.Float("alpha", 1)
			return x.Scalar(0).Less(x).Where(x, clipped(x, math.Inf(-1), 0).Div(x.Scalar(alpha)).Unary(ops.Expm1).Times(alpha))
		}),
		function("Gelu", "approximate", func(n *Node, x Array) Array {
			if n.Choice("approximate", "none", "tanh") == "tanh" {
				return x.Unary(ops.GELUTanh)
			}
			return x.Unary(ops.GELU)
		}),
		function("Swish", "alpha", func(n *Node, x Array) Array {
			if alpha := n.Float("alpha", 1); alpha != 1 {
				return x.Mul(x.Times(alpha).Unary(ops.Sigmoid))
			}
			return x.Unary(ops.SiLU)
		}),
		formula("Mish", func(x Array) Array { return x.Mul(x.Unary(ops.Softplus).Unary(ops.Tanh)) }),
		function("HardSigmoid", "alpha beta", func(n *Node, x Array) Array { return hardSigmoid(x, n.Float("alpha", 0.2), n.Float("beta", 0.5)) }),
		formula("HardSwish", func(x Array) Array { return x.Mul(hardSigmoid(x, 1.0/6, 0.5)) }),
		formula("Softsign", softsign),
		function("ThresholdedRelu", "alpha", func(n *Node, x Array) Array { return thresholded(x, n.Float("alpha", 1)) }),
		function("Shrink", "bias lambd", func(n *Node, x Array) Array {
			wide, bias, bound := x, n.Float("bias", 0), n.Float("lambd", 0.5)
			if x.DType().IsInteger() {
				wide = x.Cast(tensor.Float64)
			}
			above := wide.Scalar(bound).Less(wide).Where(wide.Plus(-bias), wide.Scalar(0))
			return wide.Less(wide.Scalar(-bound)).Where(wide.Plus(bias), above).Cast(x.DType())
		}),
		overClasses("Softmax", ops.Softmax),
		overClasses("LogSoftmax", ops.LogSoftmax),
		overClasses("Hardmax", func(s *ops.Scope, x ops.Handle) ops.Handle {
			return ops.OneHot(s, ops.ArgMax(s, x, -1), x.Dim(-1), x.DType())
		}),
	}
}

func leakyRelu(x Array, slope float64) Array {
	return x.Unary(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.LeakyReLU(s, x, slope) })
}

// elu keeps large values from the exponential, whose overflow would spoil the gradient.
func elu(x Array, alpha float64) Array {
	return x.Scalar(0).Less(x).Where(x, clipped(x, math.Inf(-1), 0).Unary(ops.Expm1).Times(alpha))
}

func hardSigmoid(x Array, alpha, beta float64) Array { return clipped(x.Times(alpha).Plus(beta), 0, 1) }
func softsign(x Array) Array                         { return x.Div(x.Unary(ops.Abs).Plus(1)) }
func thresholded(x Array, alpha float64) Array       { return x.Scalar(alpha).Less(x).Where(x, x.Scalar(0)) }

// overClasses returns an operator that works along one axis, or before opset 13 along all from that one on.
func overClasses(name string, op unaryOp) *Operator {
	return &Operator{Name: name, Inputs: "input", Attributes: "axis", Compute: one(func(n *Node, in []Array) Array {
		x := in[0]
		if n.Opset >= 13 {
			return rowwise(x, n.Int("axis", -1), op)
		}
		axis := x.Axis(n.Int("axis", 1))
		return rowwise(x.Merge(axis, x.Rank()), axis, op).Cut(axis, x.Shape()[axis:]...)
	})}
}

func rowwise(x Array, axis int, op unaryOp) Array {
	if x.Len() == 0 {
		return x
	}
	return x.Rowwise(axis, func(s *ops.Scope, in []ops.Handle) ops.Handle { return op(s, in[0]) })
}
