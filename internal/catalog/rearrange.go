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

// rearrangingOps move elements in regular patterns. Other ops could do the same, but only with each replica's lengths
// in their attributes, as the decompositions have them.
func rearrangingOps() []Op {
	repeats, steps := attrKinds{"repeats": ir.Ints}, attrKinds{"axis": ir.Int, "step": ir.Int}
	return []Op{
		{
			Name: "Split", Doc: "a cut into parts of the given lengths, of which one may be -1 for whatever remains.",
			Operands: 1, Attrs: attrKinds{"axis": ir.Int, "lengths": ir.Ints},
			Shape: partShapes, Kernel: extractParts, Decompose: decomposeSplitLike,
			Gradient: func(b builder, c Backward) []Value {
				return []Value{b.with("Concat", Attrs{"axis": c.Attrs.Int("axis")}, c.Gradients...)}
			},
			Follow: alongOtherAxes, Linear: linear,
		},
		{
			Name: "Tile", Doc: "a repeated so many times along each axis.", Operands: 1, Attrs: repeats,
			Shape: single(func(attrs Attrs, in []Type) (Type, error) { return tiledShape(attrs, in[0]) }),
			Kernel: func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
				kernel.Tile(ctx, out[0], in[0])
				return nil
			},
			Decompose: decomposeTile,
			Gradient:  byOperand(func(b builder, c Backward, g Value) Value { return b.with("SumTilesLike", c.Attrs, g, c.Operands[0]) }),
			Follow:    followTile, Linear: linear,
		},
		{
			Name: "SumTilesLike", Doc: "The sum of the parts of a that Tile would fill with copies of b.",
			Operands: 2, FirstLike: 2, Attrs: repeats, DTypes: takes(numbers), Shape: takenBack(tiledShape),
			Kernel: func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
				return kernel.SumTiles(ctx, out[0], in[0])
			},
			Decompose: decomposeSumTiles,
			Gradient:  byOperand(func(b builder, c Backward, g Value) Value { return b.with("Tile", c.Attrs, g) }),
		},
		{
			Name: "Flip", Doc: "a in reverse order along an axis.", Operands: 1, Attrs: attrKinds{"axis": ir.Int},
			Shape: single(sameAlongAxis),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				axis := checkedAxis(attrs, in[0])
				return kernel.Spread(ctx, out[0], in[0], axis, in[0].Shape()[axis]-1, -1)
			},
			Decompose: func(b builder, c Call) []Value {
				length := c.Operands[0].Dim(c.Attrs.Int("axis"))
				return []Value{b.with("Gather", c.Attrs, c.Operands[0], b.sequence(length, length-1, -1))}
			},
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.with("Flip", c.Attrs, g) }),
			Follow:   alongOtherAxes, Linear: linear,
		},
		{
			Name: "Subsample", Doc: "The slices of a at positions 0, step, 2*step and so on.", Operands: 1, Attrs: steps,
			Shape:  single(func(attrs Attrs, in []Type) (Type, error) { return subsampledShape(attrs, in[0]) }),
			Kernel: copying(subsampled), Rearranges: subsampled, Decompose: decomposeSubsample,
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.with("SpreadLike", c.Attrs, g, c.Operands[0]) }),
			Follow:   alongOtherAxes, Linear: linear,
		},
		{
			Name: "SpreadLike", Doc: "Zeros in the shape of b, with a where Subsample would take it from.",
			Operands: 2, FirstLike: 2, Attrs: steps, Shape: takenBack(subsampledShape),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				clear(out[0].Bytes())
				return kernel.Spread(ctx, out[0], in[0], checkedAxis(attrs, in[0]), 0, attrs.Int("step"))
			},
			Decompose: decomposeSpread,
			Gradient:  byOperand(func(b builder, c Backward, g Value) Value { return b.with("Subsample", c.Attrs, g) }),
		},
		{
			Name: "Triangle", Operands: 1, Attrs: attrKinds{"diagonal": ir.Int, "upper": ir.Bool},
			Doc: "The matrices in the last two axes of a, with zeros where column - row is below the diagonal if upper is set, " +
				"and otherwise where it is above.",
			Shape: single(func(_ Attrs, in []Type) (Type, error) {
				if in[0].Rank() < 2 {
					return Type{}, invalid.Argument("shape %v holds no matrices; it needs at least two axes", in[0].Shape())
				}
				return in[0], nil
			}),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.Triangle(ctx, out[0], in[0], attrs.Int("diagonal"), attrs.Bool("upper"))
			},
			Decompose: decomposeTriangle,
			Gradient:  byOperand(func(b builder, c Backward, g Value) Value { return b.with("Triangle", c.Attrs, g) }),
			Linear:    linear,
		},
	}
}

func sameAlongAxis(attrs Attrs, in []Type) (Type, error) {
	_, err := axisOf(attrs, in[0])
	return in[0], err
}

// takenBack is the shape rule of an op that takes a gradient back to the shape of its second operand, through an op
// with the given rule.
func takenBack(forward func(Attrs, Type) (Type, error)) func(Attrs, []Type) ([]Type, error) {
	return single(func(attrs Attrs, in []Type) (Type, error) {
		result, err := forward(attrs, in[1])
		if err == nil && !result.Shape().Equal(in[0].Shape()) {
			err = invalid.Argument("shape %v would give shape %v, not %v", in[1].Shape(), result.Shape(), in[0].Shape())
		}
		return in[1].WithDType(in[0].DType), err
	})
}

// sequence returns so many int64s, from first on in equal steps.
func (b builder) sequence(length, first, step int) Value {
	return b.shift(b.scale(b.with("Iota", Attrs{"length": length}), float64(step)), float64(first))
}

func partShapes(attrs Attrs, in []Type) ([]Type, error) {
	axis, err := axisOf(attrs, in[0])
	if err != nil {
		return nil, err
	}
	lengths := slices.Clone(attrs.Ints("lengths"))
	free, rest := slices.Index(lengths, -1), in[0].Shape()[axis]
	fits := len(lengths) > 0
	for i, length := range lengths {
		if i != free {
			fits = fits && 0 <= length && length <= rest
			rest -= length
		}
	}
	if !fits || free < 0 && rest != 0 {
		return nil, invalid.Argument("lengths %v must add up to that of axis %d of shape %v; one may be -1, for whatever remains", lengths, axis, in[0].Shape())
	}
	if free >= 0 {
		lengths[free] = rest
	}
	parts := make([]Type, len(lengths))
	for i, length := range lengths {
		parts[i] = replaceAxis(in[0], axis, length)
	}
	return parts, nil
}

func tiledShape(attrs Attrs, t Type) (Type, error) {
	repeats, shape := attrs.Ints("repeats"), slices.Clone(t.Shape())
	if len(repeats) != len(shape) {
		return Type{}, invalid.Argument("repeats %v must give a count for each axis of shape %v", repeats, shape)
	}
	for axis, count := range repeats {
		if count < 0 || count > 0 && shape[axis] > math.MaxInt/count {
			return Type{}, invalid.Argument("cannot repeat shape %v by %v; the counts must not be negative, or overflow", t.Shape(), repeats)
		}
		shape[axis] *= count
	}
	return ir.NewType(t.DType, shape), nil
}

// tiling returns the shape of a tiled value with an axis of copies before each that is repeated, and those axes.
func tiling(attrs Attrs, tile Type) (shape, copies []int) {
	for axis, count := range attrs.Ints("repeats") {
		if count != 1 {
			shape, copies = append(shape, count), append(copies, len(shape))
		}
		shape = append(shape, tile.Shape()[axis])
	}
	return shape, copies
}

func decomposeTile(b builder, c Call) []Value {
	shape, copies := tiling(c.Attrs, c.Operands[0].Type)
	tiled := b.with("BroadcastTo", Attrs{"shape": shape}, b.with("ExpandDims", Attrs{"axes": copies}, c.Operands[0]))
	return []Value{b.reshape(tiled, c.Results[0].Shape()...)}
}

func decomposeSumTiles(b builder, c Call) []Value {
	shape, copies := tiling(c.Attrs, c.Results[0])
	if copies == nil {
		return c.Operands[:1]
	}
	return []Value{b.with("Sum", Attrs{"axes": copies}, b.reshape(c.Operands[0], shape...))}
}

func followTile(f Flow) (axis int, combines bool) {
	x := f.Operands[0]
	if x.Axis == 0 || f.Attrs.Ints("repeats")[x.Rank()+x.Axis] != 1 {
		return 0, false
	}
	return x.Axis, false
}

func subsampled(attrs Attrs, l kernel.Layout) kernel.Layout {
	return l.Subsample((attrs.Int("axis")+len(l.Shape))%len(l.Shape), attrs.Int("step"))
}

func subsampledShape(attrs Attrs, t Type) (Type, error) {
	if _, err := axisOf(attrs, t); err != nil {
		return Type{}, err
	}
	if step := attrs.Int("step"); step < 1 {
		return Type{}, invalid.Argument("the step is %d; it must be at least 1, and ops.Flip reverses an axis", step)
	}
	return ir.NewType(t.DType, subsampled(attrs, kernel.Dense(t.Shape())).Shape), nil
}

func decomposeSubsample(b builder, c Call) []Value {
	x, axis := c.Operands[0], c.Attrs.Int("axis")
	positions := b.sequence(c.Results[0].Dim(axis), 0, min(c.Attrs.Int("step"), x.Dim(axis)))
	return []Value{b.with("Gather", Attrs{"axis": axis}, x, positions)}
}

// decomposeSpread puts zeros after each slice, and cuts off those that pass the end.
func decomposeSpread(b builder, c Call) []Value {
	x := c.Operands[0]
	axis, _ := axisOf(c.Attrs, x.Type) // the shape rule has accepted it
	length := c.Results[0].Dim(axis)
	step := min(c.Attrs.Int("step"), max(length, 1))
	padded := b.with("Pad", Attrs{"axis": axis + 1, "before": 0, "after": step - 1}, b.with("ExpandDims", Attrs{"axes": []int{axis + 1}}, x))
	return []Value{b.slice(b.reshape(padded, replaceAxis(x.Type, axis, x.Dim(axis)*step).Shape()...), axis, 0, length)}
}

func decomposeTriangle(b builder, c Call) []Value {
	x := c.Operands[0]
	rows, columns := x.Dim(-2), x.Dim(-1)
	column := b.with("Iota", Attrs{"length": columns})
	diagonal := b.reshape(b.sequence(rows, min(max(c.Attrs.Int("diagonal"), -rows), columns), 1), rows, 1)
	if c.Attrs.Bool("upper") {
		return []Value{b.masked(b.op("LessEqual", diagonal, column), x)}
	}
	return []Value{b.masked(b.op("LessEqual", column, diagonal), x)}
}
