package catalog

import (
	"context"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// elementOps have an index for each element, where Gather and ScatterAdd have one for each slice.
func elementOps() []Op {
	axisOnly := attrKinds{"axis": ir.Int}
	gathered := func(b builder, c Backward, g Value) Value { return b.with("GatherElements", c.Attrs, g, c.Operands[1]) }
	return []Op{
		{
			Name: "GatherElements", Operands: 2, Attrs: axisOnly,
			Doc: "For each of the integers b, the element of a in the same place, but at that position along the axis. " +
				"b is no longer than a on the other axes. An index out of range fails.",
			Shape: single(pickedShape),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.GatherElements(ctx, out[0], in[0], in[1], checkedAxis(attrs, in[0]))
			},
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.with("ScatterAddElements", c.Attrs, b.fillLike(c.Operands[0], 0), c.Operands[1], g)
			}),
			Follow: followGatherElements,
		},
		{
			Name: "ScatterElements", Operands: 3, Attrs: axisOnly,
			Doc:   "a with the elements of c where GatherElements would take them from by b. The last one for a place stays.",
			Shape: single(updatedShape),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.ScatterElements(ctx, out[0], in[0], in[1], in[2], checkedAxis(attrs, in[0]))
			},
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.with("ScatterElements", c.Attrs, g, c.Operands[1], b.fillLike(c.Operands[2], 0))
			}, nil, gathered),
			Follow: followScatterElements,
		},
		{
			Name: "ScatterAddElements", Operands: 3, Attrs: axisOnly, DTypes: takes(numbers),
			Doc:   "a with the elements of c added where GatherElements would take them from by b.",
			Shape: single(updatedShape),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.ScatterAddElements(ctx, out[0], in[0], in[1], in[2], checkedAxis(attrs, in[0]))
			},
			Gradient: byOperand(same, nil, gathered),
			Follow:   followScatterElements,
		},
	}
}

func pickedShape(attrs Attrs, in []Type) (Type, error) {
	whole, indices := in[0], in[1]
	axis, err := axisOf(attrs, whole)
	if err != nil {
		return Type{}, err
	}
	if err := checkIndices(indices); err != nil {
		return Type{}, err
	}
	fits := indices.Rank() == whole.Rank()
	for other, length := range indices.Shape() {
		fits = fits && (other == axis || length <= whole.Shape()[other])
	}
	if !fits {
		return Type{}, invalid.Argument("indices of shape %v need as many axes as shape %v, and may be longer only on axis %d", indices.Shape(), whole.Shape(), axis)
	}
	return indices.WithDType(whole.DType), nil
}

func updatedShape(attrs Attrs, in []Type) (Type, error) {
	want, err := pickedShape(attrs, in)
	if err == nil && !want.Fits(in[2]) {
		err = invalid.Argument("the updates are %v, but those indices pick %v from %v", in[2], want, in[0])
	}
	return in[0], err
}

// followGatherElements finds the examples in the indices, which the result is shaped like, or else in the first operand.
func followGatherElements(f Flow) (axis int, combines bool) {
	if indices := f.Operands[1]; indices.Axis != 0 {
		return indices.Axis, false
	}
	return alongOtherAxes(f)
}

// followScatterElements loses the examples of updates that lie along the axis, since any two may meet in one place.
func followScatterElements(f Flow) (axis int, combines bool) {
	for i, x := range f.Operands {
		if x.Axis != 0 && (i == 0 || x.Axis != f.axisAttr()) {
			return x.Axis, false
		}
	}
	return 0, false
}
