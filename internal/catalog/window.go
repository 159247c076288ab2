package catalog

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// windowOps slide over images of shape [examples, height, width, channels]. An operand that only gives the images'
// shape may have any number of examples, such as none, so that it keeps no memory alive.
func windowOps() []Op { return slices.Concat(convolutionOps(), poolingOps()) }

func poolingOps() []Op {
	pooling := attrKinds{"size": ir.Ints, "stride": ir.Ints, "padding": ir.Ints}
	return []Op{
		{
			Name: "MaxPool2D", Operands: 1, Attrs: pooling, DTypes: takes(floats),
			Doc: "The largest element or NaN in each window of the images a, padded with -∞; " +
				"and as int32, which of the window's pixels in the images holds it first, counted row by row with the padding.",
			Shape: func(attrs Attrs, in []Type) ([]Type, error) {
				result, err := pooledShape(attrs, in[0])
				return []Type{result, result.WithDType(tensor.Int32)}, err
			},
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.MaxPool2D(ctx, out[0], out[1], in[0], PoolWindow(attrs))
			},
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.with("MaxPool2DGradient", c.Attrs, g, c.Results[1], b.noExamples(c.Operands[0]))
			}),
		},
		{
			Name: "MaxPool2DGradient", Operands: 3, FirstLike: 3, Attrs: pooling, DTypes: takes(floats),
			Doc: "The gradient of images like c, given the gradient a of their MaxPool2D and the pixels b that it chose.",
			Shape: single(func(attrs Attrs, in []Type) (Type, error) {
				if want := in[0].WithDType(tensor.Int32); !in[1].Fits(want) {
					return Type{}, invalid.Argument("the chosen pixels are %v, and must be %v", in[1], want)
				}
				return unpooledShape(attrs, in[0], in[2])
			}),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.MaxPool2DGradient(ctx, out[0], in[0], in[1], PoolWindow(attrs))
			},
		},
		{
			Name: "AveragePool2D", Operands: 1, Attrs: pooling, DTypes: takes(floats),
			Doc:    "The mean of each window of the images a, padded with zeros that count.",
			Shape:  single(func(attrs Attrs, in []Type) (Type, error) { return pooledShape(attrs, in[0]) }),
			Kernel: averaging(kernel.AveragePool2D),
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.with("AveragePool2DGradient", c.Attrs, g, b.noExamples(c.Operands[0]))
			}),
		},
		{
			Name: "AveragePool2DGradient", Operands: 2, FirstLike: 2, Attrs: pooling, DTypes: takes(floats),
			Doc:      "The gradient of images like b, given the gradient a of their AveragePool2D.",
			Shape:    single(func(attrs Attrs, in []Type) (Type, error) { return unpooledShape(attrs, in[0], in[1]) }),
			Kernel:   averaging(kernel.AveragePool2DGradient),
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.with("AveragePool2D", c.Attrs, g) }),
		},
	}
}

// noExamples gives the shape of images without keeping their memory in use.
func (b builder) noExamples(images Value) Value { return b.slice(images, 0, 0, 0) }

func windowOf(attrs Attrs, size []int) kernel.Window {
	return kernel.Window{Size: [2]int(size), Stride: [2]int(attrs.Ints("stride")), Padding: [2]int(attrs.Ints("padding"))}
}

// PoolWindow returns the window of a pooling.
func PoolWindow(attrs Attrs) kernel.Window { return windowOf(attrs, attrs.Ints("size")) }

func averaging(average func(ctx context.Context, out, x *tensor.Tensor, window kernel.Window) error) Kernel {
	return func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
		return average(ctx, out[0], in[0], PoolWindow(attrs))
	}
}

// maxWindow keeps the arithmetic on sizes and strides from overflowing.
const maxWindow = 1 << 15

// slidShape gives the images with one pixel for each place of the window.
func slidShape(attrs Attrs, images Type, size, dilation []int) (tensor.Shape, error) {
	extent, err := windowExtent(attrs, images, size, dilation)
	if err != nil {
		return nil, err
	}
	shape, stride, padding := slices.Clone(images.Shape()), attrs.Ints("stride"), attrs.Ints("padding")
	for i, length := range shape[1:3] {
		if length == 0 || length < extent[i]-2*padding[i] {
			return nil, invalid.Argument("a window of %v does not fit images of shape %v with padding %v; pad more or make the window smaller, "+
				"and see that the channels come last", extent, images.Shape(), padding)
		}
		shape[1+i] = (length+2*padding[i]-extent[i])/stride[i] + 1
	}
	return shape, nil
}

var undilated = []int{1, 1}

// windowExtent checks a window, and returns the pixels from its first tap to its last.
func windowExtent(attrs Attrs, images Type, size, dilation []int) (extent [2]int, err error) {
	stride, padding := attrs.Ints("stride"), attrs.Ints("padding")
	switch {
	case images.Rank() != 4:
		return extent, invalid.Argument("the images have shape %v; they must be [examples, height, width, channels]", images.Shape())
	case len(size) != 2 || len(stride) != 2 || len(padding) != 2:
		return extent, invalid.Argument("size %v, stride %v and padding %v must each be for the height and the width", size, stride, padding)
	case min(slices.Min(size), slices.Min(stride)) < 1 || max(slices.Max(size), slices.Max(stride)) > maxWindow:
		return extent, invalid.Argument("size %v and stride %v must be from 1 to %d", size, stride, maxWindow)
	case len(dilation) != 2 || slices.Min(dilation) < 1 || slices.Max(dilation) > maxWindow:
		return extent, invalid.Argument("dilation %v must be for the height and the width, and from 1 to %d", dilation, maxWindow)
	}
	for i := range extent {
		extent[i] = (size[i]-1)*dilation[i] + 1
	}
	if slices.Min(padding) < 0 || padding[0] > extent[0] || padding[1] > extent[1] {
		return extent, invalid.Argument("padding %v must be from 0 to the window's size %v; for more, use ops.Pad, or ops.Slice after a transposed convolution",
			padding, extent)
	}
	return extent, nil
}

func pooledShape(attrs Attrs, images Type) (Type, error) {
	size, padding := attrs.Ints("size"), attrs.Ints("padding")
	shape, err := slidShape(attrs, images, size, undilated)
	if err == nil && (padding[0] > size[0]/2 || padding[1] > size[1]/2) {
		err = invalid.Argument("padding %v must be at most half of the window's size %v", padding, size)
	}
	if err == nil && (padding[0] > images.Shape()[1] || padding[1] > images.Shape()[2]) {
		err = invalid.Argument("padding %v must be at most the size of the images, which are %v", padding, images.Shape())
	}
	return ir.NewType(images.DType, shape), err
}

func unpooledShape(attrs Attrs, gradient, like Type) (Type, error) {
	return imageGradientShape(gradient, like, func(images Type) (Type, error) { return pooledShape(attrs, images) })
}

func imageGradientShape(gradient, like Type, forward func(images Type) (Type, error)) (Type, error) {
	if gradient.Rank() != 4 || like.Rank() != 4 {
		return Type{}, invalid.Argument("shapes %v and %v must both be [examples, height, width, channels]", gradient.Shape(), like.Shape())
	}
	images := replaceAxis(like, 0, gradient.Shape()[0])
	result, err := forward(images)
	return images, cmp.Or(err, checkGradient(gradient, result))
}

func checkGradient(gradient, result Type) error {
	if !gradient.Fits(result) {
		return invalid.Argument("the gradient is %v, but the result is %v", gradient, result)
	}
	return nil
}
