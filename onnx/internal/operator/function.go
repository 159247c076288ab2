package operator

import (
	"math"

	"github.com/lockstep/lockstep/ops"
)

func functionOperators() []*Operator {
	return []*Operator{
		unary("Abs", ops.Abs), unary("Neg", ops.Neg), unary("Sign", ops.Sign),
		unary("Floor", ops.Floor), unary("Ceil", ops.Ceil), unary("Round", ops.Round),
		unary("Sqrt", ops.Sqrt), unary("Exp", ops.Exp), unary("Log", ops.Log), unary("Erf", ops.Erf),
		unary("Sin", ops.Sin), unary("Cos", ops.Cos), unary("Tanh", ops.Tanh),
		formula("Reciprocal", reciprocal),
		formula("Tan", func(x Array) Array { return x.Unary(ops.Sin).Div(x.Unary(ops.Cos)) }),
		formula("Atan", atan),
		formula("Asin", func(x Array) Array {
			cosine := oneMinus(x).Mul(x.Plus(1)).Unary(ops.Sqrt)
			return atan(x.Div(cosine.Plus(1))).Times(2)
		}),
		formula("Acos", func(x Array) Array { return atan(oneMinus(x).Div(x.Plus(1)).Unary(ops.Sqrt)).Times(2) }),
		formula("Sinh", func(x Array) Array { return x.Unary(ops.Tanh).Mul(cosh(x)) }),
		formula("Cosh", cosh),
		formula("Asinh", asinh),
		formula("Acosh", func(x Array) Array {
			// Twice the asinh of √((x-1)/2) neither cancels near 1 nor overflows.
			return asinh(x.Plus(-1).Times(0.5).Unary(ops.Sqrt)).Times(2)
		}),
		formula("Atanh", func(x Array) Array { return x.Unary(ops.Log1p).Sub(x.Unary(ops.Neg).Unary(ops.Log1p)).Times(0.5) }),
	}
}

// function returns the record of an elementwise operator that is made of several ops.
func function(name, attributes string, f func(n *Node, x Array) Array) *Operator {
	return &Operator{Name: name, Inputs: "X", Attributes: attributes, Compute: widened(one(func(n *Node, in []Array) Array { return f(n, in[0]) }))}
}

// formula is function without attributes.
func formula(name string, f func(x Array) Array) *Operator {
	return function(name, "", func(_ *Node, x Array) Array { return f(x) })
}

func reciprocal(x Array) Array { return x.Scalar(1).Div(x) }
func oneMinus(x Array) Array   { return x.Scalar(1).Sub(x) }

func clipped(x Array, low, high float64) Array {
	return x.Unary(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Clip(s, x, low, high) })
}

// huge is where a function's asymptote is exact in any type, and its square is still finite.
const huge = 1e18

// atan halves the angle until its tangent is below 0.1, where eight terms of the series are exact in float64.
func atan(x Array) Array {
	const halvings, terms = 4, 8
	x = clipped(x, -huge, huge)
	for range halvings {
		x = x.Div(x.Mul(x).Plus(1).Unary(ops.Sqrt).Plus(1))
	}
	square, sum := x.Mul(x), x.Scalar(1/float64(2*terms-1))
	for k := terms - 2; k >= 0; k-- {
		sum = x.Scalar(1 / float64(2*k+1)).Sub(square.Mul(sum))
	}
	return x.Mul(sum).Times(1 << halvings)
}

// cosh squares the exponentials of x/2, so that it overflows only where its result does.
func cosh(x Array) Array {
	up, down := x.Times(0.5).Unary(ops.Exp), x.Times(-0.5).Unary(ops.Exp)
	return up.Times(0.5).Mul(up).Add(down.Times(0.5).Mul(down))
}

func asinh(x Array) Array {
	sign := x.Less(x.Scalar(0)).Where(x.Scalar(-1), x.Scalar(1)) // Abs has no gradient at 0
	size := x.Mul(sign)
	near := clipped(size, 0, huge)
	square := near.Mul(near)
	y := near.Add(square.Div(square.Plus(1).Unary(ops.Sqrt).Plus(1))).Unary(ops.Log1p)
	beyond := clipped(size, huge, math.Inf(1)).Div(x.Scalar(huge)).Unary(ops.Log)
	return y.Add(beyond).Mul(sign)
}
