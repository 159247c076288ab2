package catalog

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// layoutOps rearrange or repeat all the elements of a value.
func layoutOps() []Op {
	broadcast := func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
		kernel.Broadcast(ctx, out[0], in[0])
		return nil
	}
	shapedBack := byOperand(func(b builder, c Backward, g Value) Value { return b.op("ReshapeLike", g, c.Operands[0]) })
	return []Op{
		{
			Name: "Reshape", Doc: "a in another shape, of which one length may be -1 for whatever remains.",
			Operands: 1, Attrs: attrKinds{"shape": ir.Ints}, View: true,
			Shape:  single(func(attrs Attrs, in []Type) (Type, error) { return reshaped(in[0], attrs.Ints("shape")) }),
			Kernel: copyFirst, Gradient: shapedBack, Follow: followReshape,
		},
		view(Op{
			Name: "ReshapeLike", Doc: "a in the shape of b.", Operands: 2, FirstLike: 2,
			Func:     "ReshapeLike(x, like) returns the elements of x in the shape of like.",
			Shape:    single(func(_ Attrs, in []Type) (Type, error) { return reshaped(in[0], in[1].Shape()) }),
			Gradient: shapedBack,
		}),
		view(Op{
			Name: "ExpandDims", Doc: "a with new axes of length 1, at the given places of the result.",
			Operands: 1, Attrs: attrKinds{"axes": ir.Ints},
			Shape: single(expandedShape), Gradient: shapedBack, Follow: followExpandDims,
		}),
		{
			Name: "Transpose", Doc: "a with axis order[i] as axis i.", Operands: 1, Attrs: attrKinds{"order": ir.Ints},
			Shape:  single(transposedShape),
			Kernel: copying(transposed), Rearranges: transposed,
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.with("Transpose", Attrs{"order": inverted(c.Attrs.Ints("order"))}, g)
			}),
			Follow: followTranspose, Linear: linear,
		},
		{
			Name: "BroadcastTo", Doc: "a repeated to a shape, by NumPy's rules.", Operands: 1, Attrs: attrKinds{"shape": ir.Ints},
			Shape: single(func(attrs Attrs, in []Type) (Type, error) {
				return ir.NewType(in[0].DType, attrs.Ints("shape")), checkBroadcasts(in[0].Shape(), attrs.Ints("shape"))
			}),
			Kernel: broadcast, Gradient: byOperand(same), Linear: linear,
		},
		fused(Op{
			Name: "BroadcastLike", Doc: "a repeated to the shape of b.", Operands: 2, FirstLike: 2,
			Func: "BroadcastLike(x, like) repeats x to the shape of like.",
			Shape: single(func(_ Attrs, in []Type) (Type, error) {
				return in[1].WithDType(in[0].DType), checkBroadcasts(in[0].Shape(), in[1].Shape())
			}),
			Kernel: broadcast, Gradient: byOperand(same), Linear: linear,
		}, func(b builder, in []Value) Value {
			return b.with("BroadcastTo", Attrs{"shape": []int(in[1].Shape())}, in[0])
		}),
	}
}

func transposed(attrs Attrs, l kernel.Layout) kernel.Layout { return l.Transpose(attrs.Ints("order")) }

// copying returns the kernel of an op that only rearranges its operand.
func copying(rearrange func(Attrs, kernel.Layout) kernel.Layout) Kernel {
	return func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
		from := kernel.ViewOf(in[0])
		from.Layout = rearrange(attrs, from.Layout)
		kernel.Copy(ctx, kernel.ViewOf(out[0]), from)
		return nil
	}
}

func reshaped(t Type, requested tensor.Shape) (Type, error) {
	shape, count := slices.Clone(requested), t.Shape().Len()
	free := slices.Index(shape, -1)
	if free >= 0 {
		shape[free] = 1
	}
	if _, err := shape.Bytes(t.DType); err != nil {
		return Type{}, invalid.Argument("cannot reshape to %v, where at most one length may be -1: %w", requested, err)
	}
	if free >= 0 {
		if shape.Len() == 0 {
			return Type{}, invalid.Argument("the -1 in shape %v could be any length, since another is 0; state it", requested)
		}
		shape[free] = count / shape.Len()
	}
	if shape.Len() != count {
		return Type{}, invalid.Argument("the %d elements of shape %v do not fit shape %v", count, t.Shape(), requested)
	}
	return ir.NewType(t.DType, shape), nil
}

func expandedShape(attrs Attrs, in []Type) (Type, error) {
	axes, rest := attrs.Ints("axes"), in[0].Shape()
	added, err := markAxes(axes, len(rest)+len(axes))
	shape := make(tensor.Shape, len(added))
	for axis := range shape {
		if added[axis] {
			shape[axis] = 1
		} else {
			shape[axis], rest = rest[0], rest[1:]
		}
	}
	return ir.NewType(in[0].DType, shape), err
}

func transposedShape(attrs Attrs, in []Type) (Type, error) {
	order, from := attrs.Ints("order"), in[0].Shape()
	if _, err := markAxes(order, len(from)); err != nil || len(order) != len(from) || len(order) > 0 && slices.Min(order) < 0 {
		return Type{}, invalid.Argument("order %v must list each axis of shape %v once, counting from 0", order, from)
	}
	shape := make(tensor.Shape, len(order))
	for i, axis := range order {
		shape[i] = from[axis]
	}
	return ir.NewType(in[0].DType, shape), nil
}

// followReshape is wary of a first length of 1: it may be a new axis, and a loss that is written for one example may
// drop its axis.
func followReshape(f Flow) (axis int, combines bool) {
	x, shape := f.Operands[0], f.Attrs.Ints("shape")
	if x.Axis == 0 || x.Axis != -x.Rank() || len(shape) == 0 {
		return 0, false
	}
	if shape[0] == -1 || shape[0] > 1 && x.Shape()[0] > 1 {
		return -len(shape), false
	}
	return 0, false
}

func followExpandDims(f Flow) (axis int, combines bool) {
	axis = f.Operands[0].Axis
	if axis == 0 {
		return 0, false
	}
	added := fromEnd(f.Result, f.Attrs.Ints("axes")...)
	slices.Sort(added)
	for _, other := range slices.Backward(added) {
		if other >= axis {
			axis--
		}
	}
	return axis, false
}

func followTranspose(f Flow) (axis int, combines bool) {
	x := f.Operands[0]
	place := slices.Index(fromEnd(x.Type, f.Attrs.Ints("order")...), x.Axis)
	if place < 0 {
		return 0, false
	}
	return place - x.Rank(), false
}
