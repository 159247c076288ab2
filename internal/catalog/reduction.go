package catalog

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// reductionOps combine the elements of a value along some axes, within each replica.
func reductionOps() []Op {
	return []Op{
		reduction(kernel.Add, Op{
			Name: "Sum", Doc: "The sum",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.op("BroadcastLike", b.unreduced(c.Attrs, g), c.Operands[0])
			}),
			Linear: linear,
		}),
		reduction(kernel.Maximum, Op{
			Name: "Max", Doc: "The largest element, NaN if there is one, or the type's lowest value if there are none,",
			Gradient: byOperand(amongWinners), OnShards: extremeOnShards("Max", "max"),
		}),
		reduction(kernel.Minimum, Op{
			Name: "Min", Doc: "The smallest element, NaN if there is one, or the type's highest value if there are none,",
			Gradient: byOperand(amongWinners), OnShards: extremeOnShards("Min", "min"),
		}),
		reduction(kernel.Mul, Op{Name: "Prod", Doc: "The product", Gradient: byOperand(timesTheOthers)}),
		{
			Name: "Count", Doc: "How many elements of a go into each result of Sum, as a scalar of a's float type.",
			Operands: 1, FirstLike: 1, Attrs: attrKinds{"axes": ir.Ints}, DTypes: takes(floats),
			Shape: single(func(attrs Attrs, in []Type) (Type, error) {
				_, err := ReducedAxes(attrs, in[0].Shape())
				return ir.NewType(in[0].DType, nil), err
			}),
			Kernel: total(func(attrs Attrs, out *tensor.Tensor, in []*tensor.Tensor) {
				copy(out.Bytes(), kernel.Element(out.DType(), count(attrs, in[0].Shape())))
			}),
			Decompose: func(b builder, c Call) []Value {
				return []Value{b.scalar(c.Operands[0], count(c.Attrs, c.Operands[0].Shape()))}
			},
		},
		fused(Op{
			Name: "SumLike", Doc: "a summed over the axes along which b would broadcast to it.",
			Func:     "SumLike(x, like) undoes a broadcast: it sums x over the axes along which like would be repeated to the shape of x.",
			Operands: 2, FirstLike: 2, DTypes: takes(numbers),
			Shape: single(func(_ Attrs, in []Type) (Type, error) {
				return in[1].WithDType(in[0].DType), checkBroadcasts(in[1].Shape(), in[0].Shape())
			}),
			Kernel: func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
				return kernel.Reduce(ctx, kernel.Add, out[0], in[0], StretchedAxes(out[0].Shape(), in[0].Shape()))
			},
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.op("BroadcastLike", g, c.Operands[0]) }),
			Follow: func(f Flow) (int, bool) {
				return f.Operands[1].Axis, f.Operands[0].Axis != 0 && !f.Operands[1].Examples
			},
		}, decomposeSumLike),
		fused(Op{
			Name: "AllFinite", Doc: "Whether the float operands hold neither a NaN nor an infinity, as a bool scalar.",
			Operands: Variadic, DTypes: takes(floats), ChecksFinite: true, OnShards: allFiniteOnShards,
			Shape: single(func(Attrs, []Type) (Type, error) { return ir.NewType(tensor.Bool, nil), nil }),
			Kernel: func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
				out[0].Bytes()[0] = 1
				if slices.ContainsFunc(in, func(t *tensor.Tensor) bool { return !kernel.AllFinite(ctx, t) }) {
					out[0].Bytes()[0] = 0
				}
				return ctx.Err()
			},
		}, decomposeAllFinite),
		{
			Name: "BlockSquares", Operands: 2, Attrs: attrKinds{"length": ir.Int}, DTypes: takes(floats), Shape: single(blockSquaresShape),
			Doc: "For each block of so many elements of a, the sum of their squares in units of the scalar b. The last block may be short.",
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.BlockSquares(ctx, out[0], in[0], in[1], attrs.Int("length"))
			},
			Decompose: decomposeBlockSquares, OnShards: blockSquaresOnShards,
		},
		{
			Name: "ArgMax", Doc: "The int64 index of the first largest element along an axis. NaN is the largest.",
			Operands: 1, Attrs: attrKinds{"axis": ir.Int}, DTypes: takes(numbers), Shape: single(argMaxShape),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.ArgMax(ctx, out[0], in[0], checkedAxis(attrs, in[0]))
			},
			Follow: func(f Flow) (int, bool) { return f.throughAxes(f.Attrs.Int("axis")) },
		},
	}
}

// reduction completes the record of an op that folds axes with a loop.
func reduction(loop kernel.Op, op Op) Op {
	op.Doc += " over the given axes, which are dropped. No axes means all."
	op.Operands, op.Attrs, op.DTypes = 1, attrKinds{"axes": ir.Ints}, takes(numbers)
	op.Shape, op.Folds = single(reducedShape), &loop
	op.Kernel = func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
		reduced, _ := ReducedAxes(attrs, in[0].Shape()) // the shape rule has accepted them
		return kernel.Reduce(ctx, loop, out[0], in[0], reduced)
	}
	op.Follow = func(f Flow) (int, bool) { return f.throughAxes(f.Attrs.Ints("axes")...) }
	return op
}

func reducedShape(attrs Attrs, in []Type) (Type, error) {
	reduced, err := ReducedAxes(attrs, in[0].Shape())
	if err != nil {
		return Type{}, err
	}
	var shape tensor.Shape
	for axis, length := range in[0].Shape() {
		if !reduced[axis] {
			shape = append(shape, length)
		}
	}
	return ir.NewType(in[0].DType, shape), nil
}

// amongWinners shares the gradient equally among the elements that tie for the extreme.
func amongWinners(b builder, c Backward, g Value) Value {
	x := c.Operands[0]
	wins := b.op("Equal", x, b.unreduced(c.Attrs, c.Results[0]))
	winners := b.with("Sum", c.Attrs, b.cast(wins, x.DType))
	return b.masked(wins, b.unreduced(c.Attrs, b.op("Div", g, winners)))
}

// timesTheOthers gives each factor the product of the others, and divides by no zero to find it. Where just one of the
// others is a zero, that takes part as itself, so that the second derivative is right too.
func timesTheOthers(b builder, c Backward, g Value) Value {
	x := c.Operands[0]
	zero, one := b.scalar(x, 0), b.scalar(x, 1)
	whole := func(op string, v Value) Value { return b.unreduced(c.Attrs, b.with(op, c.Attrs, v)) }
	sumOfOthers := func(v Value) Value { return b.op("Sub", whole("Sum", v), v) }
	isZero := b.op("Equal", x, zero)
	nonzero := b.op("Where", isZero, one, x)
	otherZeros := sumOfOthers(b.cast(isZero, x.DType))
	onlyZero := b.masked(b.op("Equal", otherZeros, one), sumOfOthers(b.masked(isZero, x)))
	ofZeros := b.op("Where", b.op("Equal", otherZeros, zero), one, onlyZero)
	return b.op("Mul", b.unreduced(c.Attrs, g), b.op("Mul", b.op("Div", whole("Prod", nonzero), nonzero), ofZeros))
}

// unreduced makes a reduction's result broadcast against its operand.
func (b builder) unreduced(attrs Attrs, x Value) Value {
	if axes := attrs.Ints("axes"); len(axes) > 0 {
		return b.with("ExpandDims", Attrs{"axes": axes}, x)
	}
	return x
}

// ReducedAxes marks the axes that a reduction with these attributes folds.
func ReducedAxes(attrs Attrs, shape tensor.Shape) ([]bool, error) {
	if axes := attrs.Ints("axes"); len(axes) > 0 {
		return markAxes(axes, len(shape))
	}
	return StretchedAxes(nil, shape), nil
}

func count(attrs Attrs, shape tensor.Shape) float64 {
	reduced, _ := ReducedAxes(attrs, shape) // the shape rule has accepted them
	n := 1
	for axis, length := range shape {
		if reduced[axis] {
			n *= length
		}
	}
	return float64(n)
}

// StretchedAxes marks the axes of to along which from is repeated when it broadcasts.
func StretchedAxes(from, to tensor.Shape) []bool {
	stretched, added := make([]bool, len(to)), len(to)-len(from)
	for axis, length := range to {
		stretched[axis] = axis < added || from[axis-added] != length
	}
	return stretched
}

func decomposeSumLike(b builder, in []Value) Value {
	var axes []int
	for axis, stretched := range StretchedAxes(in[1].Shape(), in[0].Shape()) {
		if stretched {
			axes = append(axes, axis)
		}
	}
	if axes == nil {
		return in[0]
	}
	return b.reshape(b.with("Sum", Attrs{"axes": axes}, in[0]), in[1].Shape()...)
}

func decomposeAllFinite(b builder, in []Value) Value {
	finite := b.fill(tensor.Bool, nil, 1)
	for _, x := range in {
		zeroOrNaN := b.with("Sum", Attrs{"axes": []int{}}, b.op("Sub", x, x))
		finite = b.op("And", finite, b.op("Equal", zeroOrNaN, zeroOrNaN))
	}
	return finite
}

func argMaxShape(attrs Attrs, in []Type) (Type, error) {
	axis, err := axisOf(attrs, in[0])
	if err != nil {
		return Type{}, err
	}
	if in[0].Shape()[axis] == 0 {
		return Type{}, invalid.Argument("axis %d of shape %v is empty, so it has no largest element", axis, in[0].Shape())
	}
	return replaceAxis(in[0], axis).WithDType(tensor.Int64), nil
}

func blockSquaresShape(attrs Attrs, in []Type) (Type, error) {
	length, elements := attrs.Int("length"), in[0].Shape().Len()
	if length < 1 || in[1].Rank() != 0 {
		return Type{}, invalid.Argument("the op needs a length of 1 or more and a scalar unit, not %d and %v", length, in[1])
	}
	return ir.NewType(in[0].DType, tensor.Shape{elements/length + min(elements%length, 1)}), sameDType(in)
}

func decomposeBlockSquares(b builder, c Call) []Value {
	length, elements := c.Attrs.Int("length"), c.Operands[0].Shape().Len()
	scaled := b.reshape(b.op("Div", c.Operands[0], c.Operands[1]), elements)
	squares, whole := b.op("Mul", scaled, scaled), elements/length*length
	sums := b.with("Sum", Attrs{"axes": []int{1}}, b.reshape(b.slice(squares, 0, 0, whole), elements/length, length))
	if whole == elements {
		return []Value{sums}
	}
	last := b.with("Sum", Attrs{"axes": []int{1}}, b.reshape(b.slice(squares, 0, whole, end), 1, elements-whole))
	return []Value{b.with("Concat", Attrs{"axis": 0}, sums, last)}
}
