package customdevice

import (
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// layoutOps rearrange or repeat all the elements of a value.
func layoutOps() []OpDef {
	broadcast := total(func(_ Attrs, out *tensor.Tensor, in []*tensor.Tensor) { kernel.Broadcast(out, in[0]) })
	return []OpDef{
		{
			Name: "Reshape", Doc: "a in another shape, of which one length may be -1 for whatever remains.",
			Operands: 1, Attrs: attrKinds{"shape": AttrInts}, View: true, Kernel: copyFirst,
			Shape: single(func(attrs Attrs, in []Type) (Type, error) { return reshaped(in[0], attrs.Ints("shape")) }),
		},
		view(OpDef{
			Name: "ReshapeLike", Doc: "a in the shape of b.", Operands: 2,
			Shape: single(func(_ Attrs, in []Type) (Type, error) { return reshaped(in[0], in[1].Shape()) }),
		}),
		view(OpDef{
			Name: "ExpandDims", Doc: "a with new axes of length 1, at the given places of the result.",
			Operands: 1, Attrs: attrKinds{"axes": AttrInts}, Shape: single(expandedShape),
		}),
		{
			Name: "Transpose", Doc: "a with axis order[i] as axis i.", Operands: 1, Attrs: attrKinds{"order": AttrInts},
			Shape: single(transposedShape),
			Kernel: total(func(attrs Attrs, out *tensor.Tensor, in []*tensor.Tensor) {
				kernel.Transpose(out, in[0], attrs.Ints("order"))
			}),
		},
		{
			Name: "BroadcastTo", Doc: "a repeated to a shape, by NumPy's rules.", Operands: 1, Attrs: attrKinds{"shape": AttrInts},
			Shape: single(func(attrs Attrs, in []Type) (Type, error) {
				return NewType(in[0].DType, attrs.Ints("shape")), checkBroadcasts(in[0].Shape(), attrs.Ints("shape"))
			}),
			Kernel: broadcast,
		},
		fused(OpDef{
			Name: "BroadcastLike", Doc: "a repeated to the shape of b.", Operands: 2,
			Shape: single(func(_ Attrs, in []Type) (Type, error) {
				return in[1].withDType(in[0].DType), checkBroadcasts(in[0].Shape(), in[1].Shape())
			}),
			Kernel: broadcast,
		}, func(b *Builder, in []Buffer) Buffer {
			return b.Apply("BroadcastTo", Attrs{"shape": []int(in[1].Type().Shape())}, in[0])
		}),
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
	return NewType(t.DType, shape), nil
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
	return NewType(in[0].DType, shape), err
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
	return NewType(in[0].DType, shape), nil
}
