package customdevice

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

func reductionOps() []OpDef {
	return []OpDef{
		reduction("Sum", kernel.Add, "The sum"),
		reduction("Max", kernel.Maximum, "The largest element, NaN if there is one, or the type's lowest value if there are none,"),
		reduction("Min", kernel.Minimum, "The smallest element, NaN if there is one, or the type's highest value if there are none,"),
		{
			Name: "Count", Doc: "How many elements of a go into each result of Sum, as a scalar of a's float type.",
			Operands: 1, Attrs: attrKinds{"axes": AttrInts},
			Shape: single(func(attrs Attrs, in []Type) (Type, error) {
				_, err := reducedAxes(attrs, in[0].Shape())
				return NewType(in[0].DType, nil), cmp.Or(err, supports(kernel.Exp, in[0].DType))
			}),
			Kernel: total(func(attrs Attrs, out *tensor.Tensor, in []*tensor.Tensor) {
				copy(out.Bytes(), kernel.Element(out.DType(), count(attrs, in[0].Shape())))
			}),
			Decompose: func(b *Builder, op Op, in []Buffer) []Buffer {
				return []Buffer{b.fill(op.Results[0], count(op.Attrs, in[0].Type().Shape()))}
			},
		},
		fused(OpDef{
			Name: "SumLike", Doc: "a summed over the axes along which b would broadcast to it.", Operands: 2,
			Shape: single(func(_ Attrs, in []Type) (Type, error) {
				if err := supports(kernel.Add, in[0].DType); err != nil {
					return Type{}, err
				}
				return in[1].withDType(in[0].DType), checkBroadcasts(in[1].Shape(), in[0].Shape())
			}),
			Kernel: func(ctx context.Context, _ Site, _ Attrs, in, out []*tensor.Tensor) error {
				return kernel.Reduce(ctx, kernel.Add, out[0], in[0], stretchedAxes(out[0].Shape(), in[0].Shape()))
			},
		}, decomposeSumLike),
		fused(OpDef{
			Name: "AllFinite", Doc: "Whether the float operands hold neither a NaN nor an infinity, as a bool scalar.", Operands: Variadic,
			Shape: single(func(_ Attrs, in []Type) (_ Type, err error) {
				for _, t := range in {
					err = cmp.Or(err, supports(kernel.Exp, t.DType))
				}
				return NewType(tensor.Bool, nil), err
			}),
			Kernel: total(func(_ Attrs, out *tensor.Tensor, in []*tensor.Tensor) {
				if out.Bytes()[0] = 1; slices.ContainsFunc(in, func(t *tensor.Tensor) bool { return !kernel.AllFinite(t) }) {
					out.Bytes()[0] = 0
				}
			}),
		}, decomposeAllFinite),
		{
			Name: "ArgMax", Doc: "The int64 index of the first largest element along an axis. NaN is the largest.",
			Operands: 1, Attrs: attrKinds{"axis": AttrInt}, Shape: single(argMaxShape),
			Kernel: func(ctx context.Context, _ Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.ArgMax(ctx, out[0], in[0], checkedAxis(attrs, in[0]))
			},
		},
	}
}

func reduction(name string, op kernel.Op, result string) OpDef {
	return OpDef{
		Name: name, Doc: result + " over the given axes, which are dropped. No axes means all.",
		Operands: 1, Attrs: attrKinds{"axes": AttrInts},
		Shape: single(func(attrs Attrs, in []Type) (Type, error) {
			reduced, err := reducedAxes(attrs, in[0].Shape())
			if err != nil {
				return Type{}, err
			}
			var shape tensor.Shape
			for axis, length := range in[0].Shape() {
				if !reduced[axis] {
					shape = append(shape, length)
				}
			}
			return NewType(in[0].DType, shape), supports(op, in[0].DType)
		}),
		Kernel: func(ctx context.Context, _ Site, attrs Attrs, in, out []*tensor.Tensor) error {
			reduced, _ := reducedAxes(attrs, in[0].Shape()) // the shape rule has accepted them
			return kernel.Reduce(ctx, op, out[0], in[0], reduced)
		},
	}
}

func reducedAxes(attrs Attrs, shape tensor.Shape) ([]bool, error) {
	if axes := attrs.Ints("axes"); len(axes) > 0 {
		return markAxes(axes, len(shape))
	}
	return stretchedAxes(nil, shape), nil
}

func count(attrs Attrs, shape tensor.Shape) float64 {
	reduced, _ := reducedAxes(attrs, shape) // the shape rule has accepted them
	n := 1
	for axis, length := range shape {
		if reduced[axis] {
			n *= length
		}
	}
	return float64(n)
}

// stretchedAxes marks the axes of to along which from is repeated when it broadcasts.
func stretchedAxes(from, to tensor.Shape) []bool {
	stretched, added := make([]bool, len(to)), len(to)-len(from)
	for axis, length := range to {
		stretched[axis] = axis < added || from[axis-added] != length
	}
	return stretched
}

func decomposeSumLike(b *Builder, in []Buffer) Buffer {
	var axes []int
	for axis, stretched := range stretchedAxes(in[1].Type().Shape(), in[0].Type().Shape()) {
		if stretched {
			axes = append(axes, axis)
		}
	}
	if axes == nil {
		return in[0]
	}
	return b.reshape(b.Apply("Sum", Attrs{"axes": axes}, in[0]), in[1].Type().Shape())
}

func decomposeAllFinite(b *Builder, in []Buffer) Buffer {
	finite := b.fill(NewType(tensor.Bool, nil), 1)
	for _, x := range in {
		zeroOrNaN := b.Apply("Sum", Attrs{"axes": []int{}}, b.Apply("Sub", nil, x, x))
		finite = b.Apply("And", nil, finite, b.Apply("Equal", nil, zeroOrNaN, zeroOrNaN))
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
	return replaceAxis(in[0], axis).withDType(tensor.Int64), supports(kernel.Less, in[0].DType)
}
