package optest

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func logistic(x float64) float64 { return 1 / (1 + math.Exp(-x)) }

func activationOps() []*Op {
	inner := func(x float64) float64 { return math.Sqrt(2/math.Pi) * (x + 0.044715*x*x*x) }
	return slices.Concat(
		gatedOps("Silu", logistic, func(x float64) float64 { return logistic(x) * logistic(-x) }),
		gatedOps("Gelu",
			func(x float64) float64 { return math.Erfc(-x/math.Sqrt2) / 2 },
			func(x float64) float64 { return math.Exp(-x*x/2) / math.Sqrt(2*math.Pi) }),
		gatedOps("GeluTanh",
			func(x float64) float64 { return (1 + math.Tanh(inner(x))) / 2 },
			func(x float64) float64 {
				return math.Sqrt(2/math.Pi) * (1 + 3*0.044715*x*x) / (2 * math.Pow(math.Cosh(inner(x)), 2))
			}),
		[]*Op{{
			Name: "Leak", types: floats, Elementwise: true,
			reference: one(func(c call) Array {
				dtype := c.in[0].DType
				return each(dtype, c.in, func(x []uint64) uint64 { return pick(toFloat(dtype, x[1]) > 0, x[0], mul(dtype, x[0], x[2])) })
			}),
			cases: func(l *caseList) {
				l.add(nil, Rounded, of(3, 19), of(3, 19), of())
				l.add(nil, Rounded, extremesOf(67), extremesOf(67), extremesOf(67))
			},
			extremes: func(l *extremeList) { l.add(nil, signed(l.elements), signed(l.elements), signed(l.elements)) },
			Gradients: gradientOf(func(s scope, x, w handle) handle {
				return ops.Apply(s, "Leak", nil, x, x, w)
			}),
		}},
	)
}

// gatedOps are the entries of x·F(x) and its gradient, for a distribution function and its density.
func gatedOps(name string, distribution, density func(float64) float64) []*Op {
	const far = 1e4 // where only the limits are left, and the formulas would multiply 0 by ∞
	activation := unaryOp(name, floats, function(func(x float64) float64 { return max(x, -far) * distribution(x) }), anyReal)
	// F is ½ plus an odd function, so its error is that of a sum.
	activation.ExtremesFloor, activation.cases = nearOne, func(l *caseList) {
		for _, x := range []Operand{of(), of(2, 0), of(3, 23), spikesOf(131)} {
			l.add(nil, Summed, x)
		}
	}
	gradient := &Op{
		Name: name + "Gradient", types: floats, Elementwise: true, ExtremesFloor: nearOne,
		reference: one(func(c call) Array {
			dtype := c.in[0].DType
			return each(dtype, c.in, func(in []uint64) uint64 {
				x := min(max(toFloat(dtype, in[1]), -far), far)
				return FromFloat(dtype, toFloat(dtype, in[0])*(distribution(x)+x*density(x)))
			})
		}),
		cases: func(l *caseList) {
			l.add(nil, Summed, of(3, 23), of(3, 23))
			l.add(nil, Summed, of(), spikesOf(131))
		},
		extremes: func(l *extremeList) { l.add(nil, indicesOf(tensor.Float32, 3, l.elements), signed(l.elements)) },
	}
	return []*Op{activation, gradient}
}
