package catalog

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/kernel"
)

// activationOps each take one pass, as do their gradients, and keep nothing but their operand for those.
func activationOps() []Op {
	return slices.Concat(
		gated(kernel.Silu, kernel.SiluGradient, logisticGate, Op{
			Name: "Silu", Doc: "a times its Sigmoid.", Func: "SiLU(x) returns x·σ(x), where σ is [Sigmoid].",
		}),
		gated(kernel.Gelu, kernel.GeluGradient, normalGate, Op{
			Name: "Gelu", Doc: "a times the standard normal distribution function of a.",
			Func: "GELU(x) returns x·Φ(x), where Φ is the standard normal distribution function.",
		}),
		gated(kernel.GeluTanh, kernel.GeluTanhGradient, cubicGate, Op{
			Name: "GeluTanh", Doc: "a/2 * (1 + tanh(√(2/π) * (a + 0.044715a³))).",
			Func: "GELUTanh(x) returns the approximation of [GELU] by tanh, which GPT-2 uses.",
		}),
		[]Op{fused(elementwise(kernel.Leak, 3, floats, Op{
			Name: "Leak", Doc: "a where b > 0, and a*c elsewhere. It is a leaky ReLU if a is b, and otherwise its gradient.",
			Gradient: byOperand(
				func(b builder, c Backward, g Value) Value { return b.op("Leak", g, c.Operands[1], c.Operands[2]) },
				nil,
				func(b builder, c Backward, g Value) Value {
					return b.op("Where", b.positive(c.Operands[1]), b.scalar(g, 0), b.op("Mul", g, c.Operands[0]))
				}),
		}), func(b builder, in []Value) Value {
			return b.op("Where", b.positive(in[1]), in[0], b.op("Mul", in[0], in[2]))
		})},
	)
}

func (b builder) positive(x Value) Value { return b.op("Less", b.scalar(x, 0), x) }

// A gate is a distribution function, and its density given its value.
type gate struct {
	value   func(b builder, x Value) Value
	density func(b builder, x, value Value) Value
}

// gated completes the record of an activation x·F(x), and adds that of its gradient.
func gated(loop, gradientLoop kernel.Op, f gate, op Op) []Op {
	gradient := Op{Name: op.Name + "Gradient", Doc: "a times the derivative of " + op.Name + " at b."}
	op.Gradient = byOperand(func(b builder, c Backward, g Value) Value { return b.op(gradient.Name, g, c.Operands[0]) })
	return []Op{
		fused(unary(loop, floats, op), func(b builder, in []Value) Value {
			x := b.op("Maximum", in[0], b.scalar(in[0], -kernel.GateRange))
			return b.op("Mul", x, f.value(b, b.op("Minimum", x, b.scalar(x, kernel.GateRange))))
		}),
		fused(binary(gradientLoop, floats, gradient), func(b builder, in []Value) Value {
			x := b.op("Maximum", in[1], b.scalar(in[1], -kernel.GateRange))
			x = b.op("Minimum", x, b.scalar(x, kernel.GateRange))
			value := f.value(b, x)
			return b.op("Mul", in[0], b.op("MulAdd", x, f.density(b, x, value), value))
		}),
	}
}

var (
	logisticGate = gate{
		value:   func(b builder, x Value) Value { return b.op("Sigmoid", x) },
		density: func(b builder, _, value Value) Value { return b.logisticDensity(value) },
	}
	cubicGate = gate{
		value: func(b builder, x Value) Value {
			return b.op("Sigmoid", b.op("Mul", x, b.affine(b.op("Mul", x, x), kernel.CubicGateCubic, kernel.CubicGateLinear)))
		},
		density: func(b builder, x, value Value) Value {
			return b.op("Mul", b.logisticDensity(value), b.affine(b.op("Mul", x, x), 3*kernel.CubicGateCubic, kernel.CubicGateLinear))
		},
	}
	normalGate = gate{
		value: func(b builder, x Value) Value { return b.affine(b.op("Erf", b.scale(x, 1/math.Sqrt2)), 0.5, 0.5) },
		density: func(b builder, x, _ Value) Value {
			return b.scale(b.op("Exp", b.scale(b.op("Mul", x, x), -0.5)), 1/math.Sqrt2/math.SqrtPi)
		},
	}
)

func (b builder) logisticDensity(value Value) Value {
	return b.op("Mul", value, b.op("Sub", b.scalar(value, 1), value))
}

func (b builder) affine(x Value, factor, term float64) Value {
	return b.op("MulAdd", x, b.scalar(x, factor), b.scalar(x, term))
}
