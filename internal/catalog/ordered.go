package catalog

import (
	"context"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// orderedOps keep an axis, along which each result depends on many elements and on their order.
func orderedOps() []Op {
	return []Op{
		{
			Name: "CumSum", Doc: "For each element of a, its sum with those before it along an axis, or in reverse with those after it.",
			Operands: 1, Attrs: attrKinds{"axis": ir.Int, "reverse": ir.Bool}, DTypes: takes(numbers), Shape: single(sameAlongAxis),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.CumSum(ctx, out[0], in[0], checkedAxis(attrs, in[0]), attrs.Bool("reverse"))
			},
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.with("CumSum", Attrs{"axis": c.Attrs.Int("axis"), "reverse": !c.Attrs.Bool("reverse")}, g)
			}),
			Follow: combinesAlongAxis, Linear: linear,
		},
		{
			Name: "ArgSort", Operands: 1, Attrs: attrKinds{"axis": ir.Int, "descending": ir.Bool, "count": ir.Int}, DTypes: takes(numbers),
			Doc: "The int64 positions along an axis of the first count elements of a in sorted order, or of all for the largest int. " +
				"Equal elements keep their order, and NaN is the largest.",
			Shape: single(sortedShape),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.ArgSort(ctx, out[0], in[0], checkedAxis(attrs, in[0]), attrs.Bool("descending"))
			},
			Follow: combinesAlongAxis,
		},
	}
}

func sortedShape(attrs Attrs, in []Type) (Type, error) {
	axis, err := axisOf(attrs, in[0])
	if err != nil {
		return Type{}, err
	}
	length, count := in[0].Shape()[axis], attrs.Int("count")
	if count == end {
		count = length
	}
	if count < 0 || count > length {
		return Type{}, invalid.Argument("cannot take %d elements from axis %d of shape %v; ask for 0 to %d", count, axis, in[0].Shape(), length)
	}
	return replaceAxis(in[0], axis, count).WithDType(tensor.Int64), nil
}

func combinesAlongAxis(f Flow) (axis int, combines bool) {
	axis, _ = alongOtherAxes(f)
	return axis, f.axisAttr() == f.Operands[0].Axis
}
