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

// indexingOps take values apart and put them together, along one axis.
func indexingOps() []Op {
	axisOnly, span := attrKinds{"axis": ir.Int}, attrKinds{"axis": ir.Int, "start": ir.Int, "stop": ir.Int}
	return []Op{
		{
			Name: "Slice", Operands: 1, Attrs: span,
			Doc:        "The part of a from start up to stop. Negative bounds count from the end, and the largest int is the end.",
			Shape:      single(func(attrs Attrs, in []Type) (Type, error) { return slicedShape(attrs, in[0]) }),
			Kernel:     copying(sliced),
			Gradient:   byOperand(func(b builder, c Backward, g Value) Value { return b.with("PadLike", c.Attrs, g, c.Operands[0]) }),
			Infallible: true, Rearranges: sliced, Follow: alongOtherAxes,
		},
		{
			Name: "Pad", Doc: "a with zeros before and after it.", Operands: 1,
			Attrs: attrKinds{"axis": ir.Int, "before": ir.Int, "after": ir.Int},
			Shape: single(paddedShape), Kernel: pad("before"),
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				stop := -c.Attrs.Int("after")
				if stop == 0 {
					stop = end
				}
				return b.slice(g, c.Attrs.Int("axis"), c.Attrs.Int("before"), stop)
			}),
			Follow: alongOtherAxes,
		},
		{
			Name: "PadLike", Doc: "Zeros in the shape of b, with a where Slice would take it from.", Operands: 2, FirstLike: 2, Attrs: span,
			Shape: single(paddedLikeShape), Kernel: pad("start"), Decompose: decomposePadLike,
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.with("Slice", c.Attrs, g) }),
		},
		{
			Name: "Concat", Doc: "The operands one after another.", Operands: Variadic, Attrs: axisOnly,
			Joins: func(attrs Attrs) int { return attrs.Int("axis") },
			Shape: single(concatenatedShape),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				axis := checkedAxis(attrs, out[0])
				eachPart(in, axis, func(part *tensor.Tensor, start int) { kernel.Insert(ctx, out[0], part, axis, start) })
				return nil
			},
			Gradient: func(b builder, c Backward) []Value {
				return b.Emit(len(c.Operands), "SplitLike", c.Attrs, slices.Concat(c.Gradients, c.Operands)...)
			},
			Follow: alongOtherAxes,
		},
		{
			Name: "SplitLike", Doc: "The first operand cut into parts with the shapes of the others.", Operands: Variadic, FirstLike: 2, Attrs: axisOnly,
			Shape: splitShapes, Kernel: extractParts, Decompose: decomposeSplitLike,
			Gradient: func(b builder, c Backward) []Value { return b.Emit(1, "Concat", c.Attrs, c.Gradients...) },
		},
		{
			Name: "Gather", Operands: 2, Attrs: axisOnly,
			Doc:   "The slices of a at the integer indices b, whose axes take the place of the axis. An index out of range fails.",
			Shape: single(gatheredShape),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.Gather(ctx, out[0], in[0], in[1], checkedAxis(attrs, in[0]))
			},
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.with("ScatterAdd", c.Attrs, b.fillLike(c.Operands[0], 0), c.Operands[1], g)
			}),
			OnShards: gatherOnShards, Follow: followGather,
		},
		{
			Name: "ScatterAdd", Doc: "a with the slices of c added where Gather would take them from by b.",
			Operands: 3, Attrs: axisOnly, DTypes: takes(numbers), Shape: single(scatteredShape),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.ScatterAdd(ctx, out[0], in[0], in[1], in[2], checkedAxis(attrs, in[0]))
			},
			Gradient: byOperand(same, nil, func(b builder, c Backward, g Value) Value { return b.with("Gather", c.Attrs, g, c.Operands[1]) }),
			Follow:   func(f Flow) (int, bool) { return f.Operands[0].Axis, false },
		},
	}
}

func axisOf(attrs Attrs, t Type) (int, error) { return resolveAxis(attrs.Int("axis"), t.Rank()) }

// end is the bound at the end of an axis, however long that is.
const end = math.MaxInt

func bound(position, length int) int {
	switch {
	case position == end:
		return length
	case position < 0:
		return length + position
	}
	return position
}

func sliced(attrs Attrs, l kernel.Layout) kernel.Layout {
	axis := (attrs.Int("axis") + len(l.Shape)) % len(l.Shape)
	start, stop := bound(attrs.Int("start"), l.Shape[axis]), bound(attrs.Int("stop"), l.Shape[axis])
	return l.Slice(axis, start, stop-start)
}

func slicedShape(attrs Attrs, t Type) (Type, error) {
	axis, err := axisOf(attrs, t)
	if err != nil {
		return Type{}, err
	}
	length := t.Shape()[axis]
	start, stop := bound(attrs.Int("start"), length), bound(attrs.Int("stop"), length)
	if start < 0 || start > stop || stop > length {
		return Type{}, invalid.Argument("the slice from %d to %d does not lie within axis %d of shape %v", start, stop, axis, t.Shape())
	}
	return replaceAxis(t, axis, stop-start), nil
}

func paddedShape(attrs Attrs, in []Type) (Type, error) {
	axis, err := axisOf(attrs, in[0])
	if err != nil {
		return Type{}, err
	}
	before, after, length := attrs.Int("before"), attrs.Int("after"), in[0].Shape()[axis]
	if before < 0 || after < 0 || before > math.MaxInt-length-after {
		return Type{}, invalid.Argument("cannot pad by %d and %d; the amounts must not be negative, or overflow", before, after)
	}
	return replaceAxis(in[0], axis, before+length+after), nil
}

func paddedLikeShape(attrs Attrs, in []Type) (Type, error) {
	part, err := slicedShape(attrs, in[1])
	if err == nil && !part.Shape().Equal(in[0].Shape()) {
		err = invalid.Argument("that slice of shape %v has shape %v, not %v", in[1].Shape(), part.Shape(), in[0].Shape())
	}
	return in[1].WithDType(in[0].DType), err
}

func pad(startAttr string) Kernel {
	return func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
		axis := checkedAxis(attrs, out[0])
		clear(out[0].Bytes())
		kernel.Insert(ctx, out[0], in[0], axis, bound(attrs.Int(startAttr), out[0].Shape()[axis]))
		return nil
	}
}

func decomposePadLike(b builder, c Call) []Value {
	axis, _ := axisOf(c.Attrs, c.Results[0]) // the shape rule has accepted it
	length := c.Results[0].Shape()[axis]
	before, after := bound(c.Attrs.Int("start"), length), length-bound(c.Attrs.Int("stop"), length)
	return []Value{b.with("Pad", Attrs{"axis": axis, "before": before, "after": after}, c.Operands[0])}
}

func concatenatedShape(attrs Attrs, in []Type) (Type, error) {
	axis, err := axisOf(attrs, in[0])
	if err != nil {
		return Type{}, err
	}
	length, first := 0, in[0].Shape()
	for _, t := range in {
		shape := t.Shape()
		if len(shape) != len(first) || !shape[:axis].Equal(first[:axis]) || !shape[axis+1:].Equal(first[axis+1:]) {
			return Type{}, invalid.Argument("shapes %v and %v may differ only on axis %d", first, shape, axis)
		}
		if length += shape[axis]; length < 0 {
			return Type{}, invalid.Argument("the length of axis %d overflows", axis)
		}
	}
	return replaceAxis(in[0], axis, length), sameDType(in)
}

func splitShapes(attrs Attrs, in []Type) ([]Type, error) {
	if len(in) < 2 {
		return nil, invalid.Argument("the op takes a value and at least one part")
	}
	whole, err := concatenatedShape(attrs, in[1:])
	if err == nil && !whole.Fits(in[0]) {
		err = invalid.Argument("the parts add up to %v, not %v", whole, in[0])
	}
	return slices.Clone(in[1:]), err
}

func eachPart(parts []*tensor.Tensor, axis int, f func(part *tensor.Tensor, start int)) {
	start := 0
	for _, part := range parts {
		f(part, start)
		start += part.Shape()[axis]
	}
}

func extractParts(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
	axis := checkedAxis(attrs, in[0])
	eachPart(out, axis, func(part *tensor.Tensor, start int) { kernel.Extract(ctx, part, in[0], axis, start) })
	return nil
}

func decomposeSplitLike(b builder, c Call) (parts []Value) {
	axis, _ := axisOf(c.Attrs, c.Results[0]) // the shape rule has accepted it
	start := 0
	for _, t := range c.Results {
		stop := start + t.Shape()[axis]
		parts = append(parts, b.slice(c.Operands[0], axis, start, stop))
		start = stop
	}
	return parts
}

func gatheredShape(attrs Attrs, in []Type) (Type, error) {
	axis, err := axisOf(attrs, in[0])
	if err != nil {
		return Type{}, err
	}
	return replaceAxis(in[0], axis, in[1].Shape()...), checkIndices(in[1])
}

func checkIndices(t Type) error {
	if !t.DType.IsInteger() {
		return invalid.Argument("the indices are %v; cast them to an integer type", t.DType)
	}
	return nil
}

func scatteredShape(attrs Attrs, in []Type) (Type, error) {
	want, err := gatheredShape(attrs, in)
	if err != nil {
		return Type{}, err
	}
	if !want.Fits(in[2]) {
		return Type{}, invalid.Argument("the updates are %v, but those indices pick %v from %v", in[2], want, in[0])
	}
	return in[0], nil
}

// alongOtherAxes loses the examples if the op works along their axis.
func alongOtherAxes(f Flow) (axis int, combines bool) {
	if f.axisAttr() == f.Operands[0].Axis {
		return 0, false
	}
	return f.Operands[0].Axis, false
}

// followGather finds the examples among the indices, as in an embedding.
func followGather(f Flow) (axis int, combines bool) {
	table, indices := f.Operands[0], f.Operands[1]
	if table.Axis != 0 || indices.Axis == 0 {
		return 0, false
	}
	return indices.Axis + f.axisAttr() + 1, false
}
