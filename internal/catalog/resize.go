package catalog

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// resizeOps change the length of one axis, so an image takes two.
func resizeOps() []Op {
	attrs := attrKinds{"axis": ir.Int, "length": ir.Int, "mode": ir.String, "align_corners": ir.Bool}
	return []Op{
		{
			Name: "Resize", Operands: 1, Attrs: attrs,
			Doc: `a with a new length m on an axis of length n. In mode "nearest", position i is read at i*(n/m), in float32 and ` +
				`rounded down. In mode "linear", floats are interpolated at (i + 0.5)*(n/m) - 0.5, or with aligned corners at ` +
				`i*((n-1)/(m-1)), in their own type. Positions are kept within the axis.`,
			Shape: single(func(attrs Attrs, in []Type) (Type, error) { return resizedShape(attrs, in[0]) }),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				if out[0].Len() == 0 {
					return nil
				}
				axis, taps := checkedAxis(attrs, in[0]), resizeTaps(attrs, ir.TypeOf(in[0]))
				if attrs.Text("mode") == "nearest" {
					return kernel.Gather(ctx, out[0], in[0], sources(taps), axis)
				}
				return kernel.Resample(ctx, out[0], in[0], axis, taps)
			},
			Decompose: func(b builder, c Call) []Value {
				x, axis := c.Operands[0], c.Attrs.Int("axis")
				taps := resizeTaps(c.Attrs, x.Type)
				if c.Attrs.Text("mode") == "nearest" {
					return []Value{b.with("Gather", Attrs{"axis": axis}, x, b.constant(sources(taps)))}
				}
				return []Value{b.resample(c.Results[0], x, axis, taps)}
			},
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.with("ResizeGradient", c.Attrs, g, c.Operands[0]) }),
			Follow:   alongOtherAxes, Linear: linear,
		},
		{
			Name: "ResizeGradient", Doc: "The gradient of b, given the gradient a of its Resize.",
			Operands: 2, FirstLike: 2, Attrs: attrs, DTypes: takes(floats, floats), Shape: takenBack(resizedShape),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				if out[0].Len() == 0 {
					return nil
				}
				return kernel.Resample(ctx, out[0], in[0], checkedAxis(attrs, in[0]), reversed(resizeTaps(attrs, ir.TypeOf(out[0]))))
			},
			Decompose: func(b builder, c Call) []Value {
				return []Value{b.resample(c.Results[0], c.Operands[0], c.Attrs.Int("axis"), reversed(resizeTaps(c.Attrs, c.Results[0])))}
			},
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.with("Resize", c.Attrs, g) }),
		},
	}
}

func resizedShape(attrs Attrs, t Type) (Type, error) {
	axis, err := axisOf(attrs, t)
	if err != nil {
		return Type{}, err
	}
	length, mode := attrs.Int("length"), attrs.Text("mode")
	switch {
	case mode != "linear" && (mode != "nearest" || attrs.Bool("align_corners")):
		return Type{}, invalid.Argument(`the mode is %q; it must be "linear" or, without aligned corners, "nearest"`, mode)
	case mode == "linear" && !floats.Has(t.DType):
		return Type{}, invalid.Argument("%v values cannot be interpolated; cast them to a type such as float32", t.DType)
	case length < 1 || t.Shape()[axis] < 1:
		return Type{}, invalid.Argument("cannot resize axis %d of shape %v to %d; both lengths must be at least 1", axis, t.Shape(), length)
	}
	return replaceAxis(t, axis, length), nil
}

// resizeTaps finds the positions in the precision that PyTorch uses, since its rounding decides which pixel is nearest.
func resizeTaps(attrs Attrs, operand Type) []kernel.Tap {
	from, to := operand.Dim(attrs.Int("axis")), attrs.Int("length")
	switch {
	case attrs.Text("mode") == "nearest":
		return nearestTaps(from, to)
	case operand.DType == tensor.Float32:
		return linearTaps[float32](from, to, attrs.Bool("align_corners"))
	}
	return linearTaps[float64](from, to, attrs.Bool("align_corners"))
}

func nearestTaps(from, to int) []kernel.Tap {
	taps, scale := make([]kernel.Tap, to), float32(from)/float32(to)
	for i := range taps {
		taps[i] = kernel.Tap{From: min(int(float32(i)*scale), from-1), To: i, Weight: 1}
	}
	return taps
}

func linearTaps[T float32 | float64](from, to int, alignCorners bool) []kernel.Tap {
	scale, half := T(from)/T(to), T(0.5)
	if alignCorners {
		scale, half = T(from-1)/T(max(to-1, 1)), 0
	}
	taps := make([]kernel.Tap, 0, 2*to)
	for i := range to {
		position := max(T((T(i)+half)*scale)-half, 0)
		before := min(int(position), from-1)
		share := min(position-T(before), 1)
		taps = append(taps,
			kernel.Tap{From: before, To: i, Weight: float64(1 - share)},
			kernel.Tap{From: min(before+1, from-1), To: i, Weight: float64(share)})
	}
	return taps
}

// reversed returns the taps of the gradient.
func reversed(taps []kernel.Tap) []kernel.Tap {
	back := make([]kernel.Tap, len(taps))
	for i, tap := range taps {
		back[i] = kernel.Tap{From: tap.To, To: tap.From, Weight: tap.Weight}
	}
	return back
}

func sources(taps []kernel.Tap) *tensor.Tensor {
	return fieldOf(taps, func(tap kernel.Tap) int64 { return int64(tap.From) })
}

func fieldOf[T int64 | float64](taps []kernel.Tap, field func(kernel.Tap) T) *tensor.Tensor {
	values := make([]T, len(taps))
	for i, tap := range taps {
		values[i] = field(tap)
	}
	vector, _ := tensor.New(values, len(values)) // the shape fits
	return vector
}

func (b builder) constant(t *tensor.Tensor) Value { return b.with("Const", Attrs{"value": t}) }

// resample is the decomposition of kernel.Resample.
func (b builder) resample(result Type, x Value, axis int, taps []kernel.Tap) Value {
	along, shape := Attrs{"axis": axis}, slices.Repeat([]int{1}, -fromEnd(result, axis)[0])
	shape[0] = len(taps)
	weights := b.constant(fieldOf(taps, func(tap kernel.Tap) float64 { return tap.Weight }))
	terms := b.op("Mul", b.with("Gather", along, x, b.constant(sources(taps))), b.reshape(b.cast(weights, x.DType), shape...))
	return b.with("ScatterAdd", along, b.fill(result.DType, result.Shape(), 0), b.constant(sources(reversed(taps))), terms)
}
