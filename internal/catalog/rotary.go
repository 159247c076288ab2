package catalog

import (
	"context"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

func rotaryOps() []Op {
	return []Op{fused(Op{
		Name: "Rotate", Operands: 3, DTypes: takes(floats),
		Doc: "With x and y the halves of a along its last axis, x*b - y*c followed by y*b + x*c.",
		Func: "Rotate(x, cosines, sines) turns pairs of elements by angles, as rotary positions do. A pair has an element from each half of the last axis.\n" +
			"The cosines and the sines have one shape, which is that of a half or broadcasts to it along the other axes.",
		Shape: single(rotatedShape),
		Kernel: func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
			return kernel.Rotate(ctx, out[0], in[0], in[1], in[2])
		},
		Gradient: byOperand(
			func(b builder, c Backward, g Value) Value {
				return b.op("Rotate", g, c.Operands[1], b.op("Neg", c.Operands[2]))
			},
			func(b builder, c Backward, g Value) Value {
				return b.withHalves("Add", b.op("Mul", g, c.Operands[0]))
			},
			func(b builder, c Backward, g Value) Value {
				left, right := b.halves(g)
				return b.withHalves("Sub", b.op("Mul", b.joinRows(right, left), c.Operands[0]))
			}),
	}, func(b builder, in []Value) Value {
		x, y := b.halves(in[0])
		cos, sin := in[1], in[2]
		return b.joinRows(b.op("Sub", b.op("Mul", x, cos), b.op("Mul", y, sin)), b.op("MulAdd", y, cos, b.op("Mul", x, sin)))
	})}
}

func rotatedShape(_ Attrs, in []Type) (Type, error) {
	x, cos := in[0], in[1]
	if err := sameDType(in); err != nil {
		return Type{}, err
	}
	if x.Rank() == 0 || cos.Rank() == 0 || !cos.Fits(in[2]) || x.Dim(-1) != 2*cos.Dim(-1) {
		return Type{}, invalid.Argument("the value is %v, the cosines %v and the sines %v; those need one shape, with a last axis half as long as the value's", x, cos, in[2])
	}
	return x, checkBroadcasts(cos.Shape(), replaceAxis(x, x.Rank()-1, cos.Dim(-1)).Shape())
}

func (b builder) halves(x Value) (left, right Value) {
	return b.slice(x, -1, 0, x.Dim(-1)/2), b.slice(x, -1, x.Dim(-1)/2, end)
}

// withHalves applies a binary op to the halves of x.
func (b builder) withHalves(op string, x Value) Value {
	left, right := b.halves(x)
	return b.op(op, left, right)
}

func (b builder) joinRows(parts ...Value) Value { return b.with("Concat", Attrs{"axis": -1}, parts...) }
