package catalog

import (
	"context"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// elementwiseOps compute each element from those of the operands in its place, once those have been broadcast.
func elementwiseOps() []Op {
	return slices.Concat(arithmeticOps(), functionOps(), logicOps(), mathOps())
}

func arithmeticOps() []Op {
	negated := func(b builder, _ Backward, g Value) Value { return b.op("Neg", g) }
	return []Op{
		binary(kernel.Add, numbers, Op{
			Name: "Add", Doc: "a + b.", Func: "Add(a, b) returns a + b.",
			Gradient: byOperand(same, same), Linear: linear,
		}),
		binary(kernel.Sub, numbers, Op{
			Name: "Sub", Doc: "a - b.", Func: "Sub(a, b) returns a - b.",
			Gradient: byOperand(same, negated), Linear: linear,
		}),
		binary(kernel.Mul, numbers, Op{
			Name: "Mul", Doc: "a * b.", Func: "Mul(a, b) returns a * b, element by element.",
			Gradient: byOperand(times(1), times(0)), Linear: linearInFactor,
		}),
		binary(kernel.Div, numbers, Op{
			Name: "Div", Doc: "a / b. Integers round toward zero, and fail on a zero divisor.",
			Func: "Div(a, b) returns a / b. Integers round toward zero, and a zero divisor is then an error.",
			Gradient: byOperand(over(1), func(b builder, c Backward, g Value) Value {
				return b.op("Neg", b.op("Mul", b.op("Div", g, c.Operands[1]), c.Results[0]))
			}),
			Linear: func(f Flow, operand int) bool { return operand == 0 && !f.Operands[1].Examples },
		}),
		fused(elementwise(kernel.MulAdd, 3, numbers, Op{
			Name: "MulAdd", Doc: "a*b + c, with the product rounded.",
			Func:     "MulAdd(a, b, c) returns a*b + c in one pass over memory, with the bits of [Mul] followed by [Add].",
			Gradient: byOperand(times(1), times(0), same), Linear: linearInFactor,
		}), func(b builder, in []Value) Value {
			return b.op("Add", b.op("Mul", in[0], in[1]), in[2])
		}),
		binary(kernel.Maximum, numbers, Op{
			Name: "Maximum", Doc: "The larger of a and b, or NaN if either is.",
			Func:     "Maximum(a, b) returns the larger of a and b, or NaN if either is.",
			Gradient: byOperand(extreme(0, 0), extreme(1, 1)),
		}),
		binary(kernel.Minimum, numbers, Op{
			Name: "Minimum", Doc: "The smaller of a and b, or NaN if either is.",
			Func:     "Minimum(a, b) returns the smaller of a and b, or NaN if either is.",
			Gradient: byOperand(extreme(0, 1), extreme(1, 0)),
		}),
		unary(kernel.Neg, numbers, Op{
			Name: "Neg", Doc: "-a.", Func: "Neg(x) returns -x.",
			Gradient: byOperand(negated), Linear: linear,
		}),
		unary(kernel.Abs, numbers, Op{
			Name: "Abs", Doc: "The magnitude of a.", Func: "Abs(x) returns the magnitude of x.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				x := c.Operands[0]
				return b.op("Sub", b.op("ReluGradient", g, x), b.op("ReluGradient", g, b.op("Neg", x)))
			}),
		}),
		{
			Name: "Cast", Operands: 1, Attrs: attrKinds{"dtype": ir.DType},
			Doc: "a as another type. Floats round to nearest even. A float becomes an integer by truncation, " +
				"saturating, with NaN as 0. Integers wrap. Anything but zero is true.",
			Shape: single(func(attrs Attrs, in []Type) (Type, error) { return in[0].WithDType(attrs.DType("dtype")), nil }),
			Kernel: total(func(_ Attrs, out *tensor.Tensor, in []*tensor.Tensor) {
				kernel.Convert(out.DType(), out.Bytes(), in[0].DType(), in[0].Bytes())
			}),
			Loop:     new(kernel.Cast),
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.cast(g, c.Operands[0].DType) }),
			Linear:   func(f Flow, _ int) bool { return f.Attrs.DType("dtype").IsFloat() },
		},
	}
}

func functionOps() []Op {
	return []Op{
		unary(kernel.Exp, floats, Op{
			Name: "Exp", Doc: "e to the power a.", Func: "Exp(x) returns e to the power x.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.op("Mul", g, c.Results[0]) }),
		}),
		unary(kernel.Log, floats, Op{
			Name: "Log", Doc: "The natural logarithm of a.", Func: "Log(x) returns the natural logarithm of x.",
			Gradient: byOperand(over(0)),
		}),
		unary(kernel.Sqrt, floats, Op{
			Name: "Sqrt", Doc: "The square root of a.", Func: "Sqrt(x) returns the square root of x.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.op("Div", g, b.scale(c.Results[0], 2)) }),
		}),
		unary(kernel.Tanh, floats, Op{
			Name: "Tanh", Doc: "The hyperbolic tangent of a.", Func: "Tanh(x) returns the hyperbolic tangent of x.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				y := c.Results[0]
				return b.op("Mul", g, b.op("Sub", b.scalar(y, 1), b.op("Mul", y, y)))
			}),
		}),
		unary(kernel.Erf, floats, Op{
			Name: "Erf", Doc: "The error function of a.", Func: "Erf(x) returns the error function of x.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				x := c.Operands[0]
				return b.op("Mul", g, b.scale(b.op("Exp", b.op("Neg", b.op("Mul", x, x))), 2/math.SqrtPi))
			}),
		}),
		unary(kernel.Sigmoid, floats, Op{
			Name: "Sigmoid", Doc: "1 / (1 + e to the power -a).", Func: "Sigmoid(x) returns 1 / (1 + e⁻ˣ).",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				y := c.Results[0]
				return b.op("Mul", g, b.op("Mul", y, b.op("Sub", b.scalar(y, 1), y)))
			}),
		}),
		unary(kernel.Softplus, floats, Op{
			Name: "Softplus", Doc: "The logarithm of 1 + e to the power a.", Func: "Softplus(x) returns log(1 + eˣ), without its overflow.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.op("Mul", g, b.op("Sigmoid", c.Operands[0])) }),
		}),
		fused(unary(kernel.FlushDenormals, floats, Op{
			Name: "FlushDenormals", Doc: "0 where a is denormal or zero, and a elsewhere.",
			Func: "FlushDenormals(x) returns x with 0 in place of denormal numbers. A value that decays from step to step ends up among\n" +
				"those, which many processors compute with a hundred times more slowly.",
			Gradient: byOperand(same),
		}), func(b builder, in []Value) Value {
			smallest := map[tensor.DType]float64{tensor.Float32: 0x1p-126, tensor.Float64: 0x1p-1022}[in[0].DType]
			tiny := b.op("Less", b.op("Abs", in[0]), b.scalar(in[0], smallest))
			return b.op("Where", tiny, b.scalar(in[0], 0), in[0])
		}),
		fused(unary(kernel.Relu, numbers, Op{
			Name: "Relu", Doc: "0 where a < 0, and a elsewhere.", Func: "ReLU(x) returns 0 where x is negative, and x elsewhere.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.op("ReluGradient", g, c.Results[0]) }),
		}), func(b builder, in []Value) Value {
			zero := b.scalar(in[0], 0)
			return b.op("Where", b.op("Less", in[0], zero), zero, in[0])
		}),
		fused(binary(kernel.ReluGradient, numbers, Op{
			Name: "ReluGradient", Doc: "0 where b <= 0, and a elsewhere.", FirstConstant: 2,
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.op("ReluGradient", g, c.Operands[1]) }),
		}), func(b builder, in []Value) Value {
			zero := b.scalar(in[0], 0)
			return b.op("Where", b.op("LessEqual", in[1], zero), zero, in[0])
		}),
		fused(unary(kernel.Relu6, floats, Op{
			Name: "Relu6", Doc: "6 where a > 6, and its Relu elsewhere.", Func: "ReLU6(x) returns [ReLU] of x, but at most 6.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.op("Relu6Gradient", g, c.Results[0]) }),
		}), func(b builder, in []Value) Value {
			return b.op("Minimum", b.op("Relu", in[0]), b.scalar(in[0], 6))
		}),
		fused(binary(kernel.Relu6Gradient, floats, Op{
			Name: "Relu6Gradient", Doc: "0 where b <= 0 or b >= 6, and a elsewhere.", FirstConstant: 2,
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.op("Relu6Gradient", g, c.Operands[1]) }),
		}), func(b builder, in []Value) Value {
			return b.op("ReluGradient", b.op("ReluGradient", in[0], in[1]), b.op("Sub", b.scalar(in[1], 6), in[1]))
		}),
	}
}

func logicOps() []Op {
	return []Op{
		comparison(kernel.Equal, numbers|bools, Op{Name: "Equal", Doc: "a == b.", Func: "Equal(a, b) returns a == b, as bools."}),
		comparison(kernel.NotEqual, numbers|bools, Op{Name: "NotEqual", Doc: "a != b.", Func: "NotEqual(a, b) returns a != b, as bools."}),
		comparison(kernel.Less, numbers, Op{Name: "Less", Doc: "a < b.", Func: "Less(a, b) returns a < b, as bools."}),
		comparison(kernel.LessEqual, numbers, Op{Name: "LessEqual", Doc: "a <= b.", Func: "LessEqual(a, b) returns a <= b, as bools."}),
		binary(kernel.And, bools, Op{Name: "And", Doc: "a && b.", Func: "And(a, b) returns a && b."}),
		binary(kernel.Or, bools, Op{Name: "Or", Doc: "a || b.", Func: "Or(a, b) returns a || b."}),
		unary(kernel.Not, bools, Op{Name: "Not", Doc: "!a.", Func: "Not(x) returns !x."}),
		{
			Name: "Where", Doc: "b where a is true, and c elsewhere.", Operands: 3,
			Func:  "Where(condition, a, b) returns a where the condition is true, and b elsewhere.",
			Shape: single(whereShape), Kernel: looping(kernel.Where), Loop: new(kernel.Where),
			Gradient: byOperand(nil,
				func(b builder, c Backward, g Value) Value { return b.masked(c.Operands[0], g) },
				func(b builder, c Backward, g Value) Value { return b.masked(b.op("Not", c.Operands[0]), g) }),
		},
		{
			Name: "Assert", Operands: 1, Attrs: attrKinds{"message": ir.String}, DTypes: takes(bools), Effect: Impure,
			Doc:   "Fails, as InvalidArgument and with the message, unless all of the bools a are true. It has no result.",
			Shape: noResults,
			Kernel: func(_ context.Context, _ ir.Site, attrs Attrs, in, _ []*tensor.Tensor) error {
				if slices.Contains(in[0].Bytes(), 0) {
					return invalid.Argument("the assertion %q failed", attrs.Text("message"))
				}
				return nil
			},
		},
	}
}

func unary(loop kernel.Op, dtypes DTypes, op Op) Op  { return elementwise(loop, 1, dtypes, op) }
func binary(loop kernel.Op, dtypes DTypes, op Op) Op { return elementwise(loop, 2, dtypes, op) }

// elementwise completes the record of an op whose operands and result have one element type, and whose kernel is a loop.
//
//go:noinline
func elementwise(loop kernel.Op, operands int, dtypes DTypes, op Op) Op {
	op.Operands, op.DTypes = operands, takes(dtypes)
	op.Kernel, op.Loop = looping(loop), &loop
	op.Shape = single(func(_ Attrs, in []Type) (Type, error) { return elementwiseShape(in[0].DType, in) })
	return op
}

func comparison(loop kernel.Op, dtypes DTypes, op Op) Op {
	op = binary(loop, dtypes, op)
	op.Shape = single(func(_ Attrs, in []Type) (Type, error) { return elementwiseShape(tensor.Bool, in) })
	return op
}

func looping(loop kernel.Op) Kernel {
	return func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
		return kernel.Elementwise(ctx, loop, out[0], in...)
	}
}

func elementwiseShape(result tensor.DType, in []Type) (Type, error) {
	if err := sameDType(in); err != nil {
		return Type{}, err
	}
	return broadcastTypes(result, in)
}

func whereShape(_ Attrs, in []Type) (Type, error) {
	if in[0].DType != tensor.Bool {
		return Type{}, invalid.Argument("the condition is %v; it must be bool, as a comparison gives", in[0].DType)
	}
	if err := sameDType(in[1:]); err != nil {
		return Type{}, err
	}
	return broadcastTypes(in[1].DType, in)
}

func times(operand int) partial {
	return func(b builder, c Backward, g Value) Value { return b.op("Mul", g, c.Operands[operand]) }
}

func over(operand int) partial {
	return func(b builder, c Backward, g Value) Value { return b.op("Div", g, c.Operands[operand]) }
}

// extreme gives an operand the gradient where it did not lose, and half of it in a tie. It has lost where the lesser
// operand is the given one.
func extreme(operand, lesser int) partial {
	return func(b builder, c Backward, g Value) Value {
		ties := b.op("Equal", c.Operands[operand], c.Operands[1-operand])
		share := b.op("Where", ties, b.scale(g, 0.5), g)
		loses := b.op("Less", c.Operands[lesser], c.Operands[1-lesser])
		return b.masked(b.op("Not", loses), share)
	}
}

// linearInFactor is the Linear of a*b, and of a*b + c.
func linearInFactor(f Flow, operand int) bool { return operand == 2 || !f.Operands[1-operand].Examples }
