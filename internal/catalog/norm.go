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

// rowNormOps normalize along the last axis.
func rowNormOps() []Op {
	return slices.Concat(
		rowNorm(false, Op{
			Name: "RMSNorm", Operands: 2,
			Doc: "a over the root of epsilon plus its mean square along the last axis, times the vector b.",
		}),
		rowNorm(true, Op{
			Name: "LayerNorm", Operands: 3,
			Doc: "RMSNorm of a less its mean along the last axis, with the weight b, plus the vector c.",
		}),
	)
}

// rowNorm completes the record of a norm, and adds that of its gradient.
func rowNorm(centers bool, op Op) []Op {
	normOf := func(attrs Attrs) kernel.RowNorm {
		return kernel.RowNorm{Epsilon: attrs.Float("epsilon"), Centers: centers}
	}
	op.Attrs, op.DTypes = attrKinds{"epsilon": ir.Float}, takes(floats)
	gradient := Op{
		Name: op.Name + "Gradient", Operands: 3, Attrs: op.Attrs, DTypes: op.DTypes,
		Doc: "The gradients of the input b and the weight c of " + op.Name + ", given the gradient a of its result.",
		Shape: func(attrs Attrs, in []Type) ([]Type, error) {
			if err := checkRowNorm(attrs, in[1:]); err != nil {
				return nil, err
			}
			return slices.Clone(in[1:]), checkGradient(in[0], in[1])
		},
		Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
			return normOf(attrs).Gradient(ctx, out[0], out[1], in[0], in[1], in[2])
		},
		Decompose: func(b builder, c Call) []Value {
			return b.rowNormGradient(normOf(c.Attrs), c.Operands[0], c.Operands[1], c.Operands[2])
		},
	}
	op.Shape = single(func(attrs Attrs, in []Type) (Type, error) { return in[0], checkRowNorm(attrs, in) })
	op.Kernel = func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
		if centers {
			return normOf(attrs).Apply(ctx, out[0], in[0], in[1], in[2])
		}
		return normOf(attrs).Apply(ctx, out[0], in[0], in[1], nil)
	}
	op.Decompose = func(b builder, c Call) []Value {
		normal, _ := b.normalizedRows(normOf(c.Attrs), c.Operands[0])
		if centers {
			return []Value{b.op("MulAdd", normal, c.Operands[1], c.Operands[2])}
		}
		return []Value{b.op("Mul", normal, c.Operands[1])}
	}
	op.Gradient = func(b builder, c Backward) []Value {
		gradients := b.Emit(2, gradient.Name, c.Attrs, c.Gradients[0], c.Operands[0], c.Operands[1])
		if centers && c.Wanted[2] {
			gradients = append(gradients, b.op("SumLike", c.Gradients[0], c.Operands[2]))
		}
		return gradients
	}
	op.Follow = withinRows
	return []Op{op, gradient}
}

// checkRowNorm takes the input, and then the vectors.
func checkRowNorm(attrs Attrs, in []Type) error {
	if epsilon := attrs.Float("epsilon"); !(epsilon >= 0) || math.IsInf(epsilon, 1) {
		return invalid.Argument("epsilon is %v; it must be a finite number, 0 or more", epsilon)
	}
	for _, vector := range in[1:] {
		if in[0].Rank() == 0 || vector.Rank() != 1 || vector.Dim(0) != in[0].Dim(-1) {
			return invalid.Argument("the input is %v, and a weight or bias %v; that must be a vector as long as the input's last axis", in[0], vector)
		}
	}
	return sameDType(in)
}

// normalizedRows returns x normalized, and what each row was divided by. It works on (x/2 - origin) / unit, which lies between
// -1 and 1, so no sum or square overflows. The results depend on neither origin nor unit, so those need no gradient.
func (b builder) normalizedRows(norm kernel.RowNorm, x Value) (normal, deviation Value) {
	x = b.scale(x, 0.5) // since the difference of two floats may be twice the largest
	if norm.Centers {
		low, guess := b.alongRows("Min", x), b.meanOfRows(x) // which rounding may put outside the extremes, and overflow may make NaN
		origin := b.op("Where", b.op("Less", low, guess), b.op("Minimum", guess, b.alongRows("Max", x)), low)
		x = b.op("Sub", x, b.op("StopGradient", origin))
	}
	root := b.scalar(x, math.Sqrt(norm.Epsilon)/2)
	unit := b.op("Maximum", b.alongRows("Max", b.op("Abs", x)), root)
	unit = b.op("StopGradient", b.op("Where", b.op("Less", unit, b.scalar(x, math.Inf(1))), unit, b.scalar(x, 1)))
	x, root = b.op("Div", x, unit), b.op("Div", root, unit)
	if norm.Centers {
		x = b.op("Sub", x, b.meanOfRows(x))
	}
	deviation = b.op("Sqrt", b.op("MulAdd", root, root, b.meanOfRows(b.op("Mul", x, x))))
	return b.op("Div", x, deviation), b.op("Mul", b.scale(deviation, 2), unit)
}

func (b builder) meanOfRows(x Value) Value {
	return b.op("Div", b.alongRows("Sum", x), b.with("Count", lastAxis, x))
}

func (b builder) rowNormGradient(norm kernel.RowNorm, g, x, weight Value) []Value {
	normal, deviation := b.normalizedRows(norm, x)
	ofWeight := b.op("SumLike", b.op("Mul", g, normal), weight)
	g = b.op("Mul", g, weight)
	along := b.op("Mul", normal, b.meanOfRows(b.op("Mul", g, normal)))
	if norm.Centers {
		g = b.op("Sub", g, b.meanOfRows(g))
	}
	return []Value{b.op("Div", b.op("Sub", g, along), deviation), ofWeight}
}
