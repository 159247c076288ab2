package catalog

import (
	"slices"

	"github.com/lockstep/lockstep/internal/kernel"
)

// mathOps are the elementwise ops of C's math library. Where one has no derivative, its gradient is PyTorch's.
func mathOps() []Op { return slices.Concat(smoothOps(), piecewiseOps()) }

func smoothOps() []Op {
	return []Op{
		binary(kernel.Pow, numbers, Op{
			Name: "Pow", Doc: "a to the power b, with the special cases of C's pow. Integers wrap, and their fractions round toward zero.",
			Func: "Pow(a, b) returns a to the power b, with the special cases of [math.Pow]. Integers wrap, and with a negative exponent\n" +
				"give 0 unless a is 1 or -1.",
			Gradient: byOperand(powerByBase, powerByExponent),
		}),
		fused(unary(kernel.Rsqrt, floats, Op{
			Name: "Rsqrt", Doc: "1 over the square root of a.", Func: "Rsqrt(x) returns 1 / √x, with the bits of [Sqrt] followed by [Div].",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				y := c.Results[0]
				return b.op("Mul", b.scale(g, -0.5), b.op("Mul", b.op("Mul", y, y), y))
			}),
		}), func(b builder, in []Value) Value {
			return b.op("Div", b.scalar(in[0], 1), b.op("Sqrt", in[0]))
		}),
		unary(kernel.Log1p, floats, Op{
			Name: "Log1p", Doc: "The natural logarithm of 1 + a.", Func: "Log1p(x) returns log(1 + x), and keeps its precision near 0.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.op("Div", g, b.shift(c.Operands[0], 1)) }),
		}),
		unary(kernel.Expm1, floats, Op{
			Name: "Expm1", Doc: "e to the power a, less 1.", Func: "Expm1(x) returns eˣ - 1, and keeps its precision near 0.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.op("Mul", g, b.shift(c.Results[0], 1)) }),
		}),
		unary(kernel.Sin, floats, Op{
			Name: "Sin", Doc: "The sine of a radians.", Func: "Sin(x) returns the sine of x radians, however many those are.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.op("Mul", g, b.op("Cos", c.Operands[0])) }),
		}),
		unary(kernel.Cos, floats, Op{
			Name: "Cos", Doc: "The cosine of a radians.", Func: "Cos(x) returns the cosine of x radians, however many those are.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.op("Mul", g, b.op("Neg", b.op("Sin", c.Operands[0])))
			}),
		}),
	}
}

func piecewiseOps() []Op {
	flat := byOperand(func(b builder, _ Backward, g Value) Value { return b.fillLike(g, 0) })
	return []Op{
		unary(kernel.Round, numbers, Op{
			Name: "Round", Doc: "The whole number nearest to a, and the even one in a tie.",
			Func: "Round(x) returns the whole number nearest to x, and the even one in a tie. Its gradient is 0.", Gradient: flat,
		}),
		unary(kernel.Floor, numbers, Op{
			Name: "Floor", Doc: "a rounded down.", Func: "Floor(x) rounds x down to a whole number. Its gradient is 0.", Gradient: flat,
		}),
		unary(kernel.Ceil, numbers, Op{
			Name: "Ceil", Doc: "a rounded up.", Func: "Ceil(x) rounds x up to a whole number. Its gradient is 0.", Gradient: flat,
		}),
		unary(kernel.Trunc, numbers, Op{
			Name: "Trunc", Doc: "a rounded toward zero.", Func: "Trunc(x) rounds x toward zero, to a whole number. Its gradient is 0.", Gradient: flat,
		}),
		fused(unary(kernel.Sign, numbers, Op{
			Name: "Sign", Doc: "1 where a > 0, -1 where a < 0, and 0 elsewhere.",
			Func: "Sign(x) returns 1 where x is positive, -1 where it is negative, and 0 for a zero or a NaN. Its gradient is 0.", Gradient: flat,
		}), func(b builder, in []Value) Value {
			x, zero := in[0], b.scalar(in[0], 0)
			return b.op("Sub", b.cast(b.op("Less", zero, x), x.DType), b.cast(b.op("Less", x, zero), x.DType))
		}),
		fused(elementwise(kernel.Clip, 3, numbers, Op{
			Name: "Clip", Doc: "The Minimum of c and the Maximum of a and b.",
			Func:     "ClipBetween(x, low, high) is [Clip] with bounds that are values, and get the gradient where they replace x.",
			Gradient: byOperand(withinBounds, belowBounds, aboveBounds),
		}), func(b builder, in []Value) Value {
			return b.op("Minimum", b.op("Maximum", in[0], in[1]), in[2])
		}),
		binary(kernel.Fmod, numbers, Op{
			Name: "Fmod", Doc: "The remainder of a / b that has the sign of a. Integers fail on a zero divisor.",
			Func: "Fmod(a, b) returns the remainder of a / b that has the sign of a, as Go's % does. For integers a zero divisor is an error.",
			Gradient: byOperand(same, func(b builder, c Backward, g Value) Value {
				return b.op("Mul", b.op("Neg", g), b.op("Trunc", b.op("Div", c.Operands...)))
			}),
		}),
		binary(kernel.Remainder, numbers, Op{
			Name: "Remainder", Doc: "Fmod, plus b where that is not 0 and differs from b in sign.",
			Func:     "Remainder(a, b) is [Fmod] for the remainder that has the sign of b, as in Python.",
			Gradient: byOperand(same, remainderByDivisor),
		}),
	}
}

func (b builder) shift(x Value, term float64) Value { return b.op("Add", x, b.scalar(x, term)) }

// powerByBase is 0 for an exponent of 0, even at a base of 0.
func powerByBase(b builder, c Backward, g Value) Value {
	base, exponent := c.Operands[0], c.Operands[1]
	slope := b.op("Mul", exponent, b.op("Pow", base, b.shift(exponent, -1)))
	return b.masked(b.op("NotEqual", exponent, b.scalar(exponent, 0)), b.op("Mul", g, slope))
}

// powerByExponent is 0 for a base of 0, unless the exponent is negative.
func powerByExponent(b builder, c Backward, g Value) Value {
	base, exponent, zero := c.Operands[0], c.Operands[1], b.scalar(g, 0)
	flat := b.op("And", b.op("Equal", base, zero), b.op("LessEqual", zero, exponent))
	return b.op("Mul", g, b.op("Where", flat, zero, b.op("Mul", c.Results[0], b.op("Log", base))))
}

// withinBounds passes the whole gradient on a bound, where Maximum and Minimum would pass half.
func withinBounds(b builder, c Backward, g Value) Value {
	x, low, high := c.Operands[0], c.Operands[1], c.Operands[2]
	return b.masked(b.op("And", b.op("LessEqual", low, x), b.op("LessEqual", x, high)), g)
}

func belowBounds(b builder, c Backward, g Value) Value {
	x, low, high := c.Operands[0], c.Operands[1], c.Operands[2]
	return b.masked(b.op("And", b.op("Less", x, low), b.op("Less", low, high)), g)
}

func aboveBounds(b builder, c Backward, g Value) Value {
	x, low, high := c.Operands[0], c.Operands[1], c.Operands[2]
	return b.masked(b.op("Or", b.op("Less", high, x), b.op("Less", high, low)), g)
}

// remainderByDivisor finds the quotient from the remainder, since a / b may round up to the next whole number.
func remainderByDivisor(b builder, c Backward, g Value) Value {
	rest := b.op("Fmod", c.Operands...)
	truncated := b.op("Round", b.op("Div", b.op("Sub", c.Operands[0], rest), c.Operands[1]))
	moved := b.cast(b.op("NotEqual", rest, c.Results[0]), g.DType)
	quotient := b.op("Where", b.op("Equal", c.Operands[1], b.scalar(g, 0)), b.op("Div", c.Operands...), b.op("Sub", truncated, moved))
	return b.op("Mul", b.op("Neg", g), quotient)
}
