package customdevice

import (
	"context"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

func elementwiseOps() []OpDef {
	return []OpDef{
		arithmetic("Add", 2, kernel.Add, "a + b."),
		arithmetic("Sub", 2, kernel.Sub, "a - b."),
		arithmetic("Mul", 2, kernel.Mul, "a * b."),
		arithmetic("Div", 2, kernel.Div, "a / b. Integers round toward zero, and fail on a zero divisor."),
		arithmetic("Maximum", 2, kernel.Maximum, "The larger of a and b, or NaN if either is."),
		arithmetic("Minimum", 2, kernel.Minimum, "The smaller of a and b, or NaN if either is."),
		arithmetic("Neg", 1, kernel.Neg, "-a."),
		arithmetic("Abs", 1, kernel.Abs, "The magnitude of a."),
		arithmetic("Exp", 1, kernel.Exp, "e to the power a."),
		arithmetic("Log", 1, kernel.Log, "The natural logarithm of a."),
		arithmetic("Sqrt", 1, kernel.Sqrt, "The square root of a."),
		arithmetic("Tanh", 1, kernel.Tanh, "The hyperbolic tangent of a."),
		arithmetic("Erf", 1, kernel.Erf, "The error function of a."),
		arithmetic("Sigmoid", 1, kernel.Sigmoid, "1 / (1 + e to the power -a)."),
		arithmetic("Softplus", 1, kernel.Softplus, "The logarithm of 1 + e to the power a."),
		fused(arithmetic("FlushDenormals", 1, kernel.FlushDenormals, "0 where a is denormal or zero, and a elsewhere."), func(b *Builder, in []Buffer) Buffer {
			smallest := map[tensor.DType]float64{tensor.Float32: 0x1p-126, tensor.Float64: 0x1p-1022}[in[0].Type().DType]
			tiny := b.Apply("Less", nil, b.Apply("Abs", nil, in[0]), b.fill(NewType(in[0].Type().DType, nil), smallest))
			return b.Apply("Where", nil, tiny, b.zero(in[0]), in[0])
		}),
		arithmetic("And", 2, kernel.And, "a && b."),
		arithmetic("Or", 2, kernel.Or, "a || b."),
		arithmetic("Not", 1, kernel.Not, "!a."),
		comparison("Equal", kernel.Equal, "a == b."),
		comparison("NotEqual", kernel.NotEqual, "a != b."),
		comparison("Less", kernel.Less, "a < b."),
		comparison("LessEqual", kernel.LessEqual, "a <= b."),
		fused(arithmetic("MulAdd", 3, kernel.MulAdd, "a*b + c, with the product rounded."), func(b *Builder, in []Buffer) Buffer {
			return b.Apply("Add", nil, b.Apply("Mul", nil, in[0], in[1]), in[2])
		}),
		fused(arithmetic("Relu", 1, kernel.Relu, "0 where a < 0, and a elsewhere."), func(b *Builder, in []Buffer) Buffer {
			zero := b.zero(in[0])
			return b.Apply("Where", nil, b.Apply("Less", nil, in[0], zero), zero, in[0])
		}),
		fused(arithmetic("ReluGradient", 2, kernel.ReluGradient, "0 where b <= 0, and a elsewhere."), func(b *Builder, in []Buffer) Buffer {
			zero := b.zero(in[0])
			return b.Apply("Where", nil, b.Apply("LessEqual", nil, in[1], zero), zero, in[0])
		}),
		{
			Name: "Where", Doc: "b where a is true, and c elsewhere.", Operands: 3,
			Shape: single(whereShape), Kernel: elementwise(kernel.Where),
		},
		{
			Name: "Cast", Operands: 1, Attrs: attrKinds{"dtype": AttrDType},
			Doc: "a as another type. Floats round to nearest even. A float becomes an integer by truncation, " +
				"saturating, with NaN as 0. Integers wrap. Anything but zero is true.",
			Shape: single(func(attrs Attrs, in []Type) (Type, error) { return in[0].withDType(attrs.DType("dtype")), nil }),
			Kernel: total(func(_ Attrs, out *tensor.Tensor, in []*tensor.Tensor) {
				kernel.Convert(out.DType(), out.Bytes(), in[0].DType(), in[0].Bytes())
			}),
		},
	}
}

func elementwise(op kernel.Op) Kernel {
	return func(ctx context.Context, _ Site, _ Attrs, in, out []*tensor.Tensor) error {
		return kernel.Elementwise(ctx, op, out[0], in...)
	}
}

func arithmetic(name string, operands int, op kernel.Op, doc string) OpDef {
	return OpDef{
		Name: name, Doc: doc, Operands: operands, Kernel: elementwise(op),
		Shape: single(func(_ Attrs, in []Type) (Type, error) { return elementwiseShape(op, in[0].DType, in) }),
	}
}

func comparison(name string, op kernel.Op, doc string) OpDef {
	return OpDef{
		Name: name, Doc: doc, Operands: 2, Kernel: elementwise(op),
		Shape: single(func(_ Attrs, in []Type) (Type, error) { return elementwiseShape(op, tensor.Bool, in) }),
	}
}

func fused(def OpDef, decompose func(b *Builder, in []Buffer) Buffer) OpDef {
	def.Decompose = func(b *Builder, _ Op, in []Buffer) []Buffer { return []Buffer{decompose(b, in)} }
	return def
}

func elementwiseShape(op kernel.Op, result tensor.DType, in []Type) (Type, error) {
	if err := sameDType(in); err != nil {
		return Type{}, err
	}
	if err := supports(op, in[0].DType); err != nil {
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
