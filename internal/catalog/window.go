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
func windowOps() []Op {
	sliding := attrKinds{"stride": ir.Ints, "padding": ir.Ints}
	pooling := attrKinds{"size": ir.Ints, "stride": ir.Ints, "padding": ir.Ints}
	return []Op{
		// A convolution and its two gradients are each linear in both operands, so they are each other's gradients.
		product(conv2D, Op{
			Name: "Conv2D", Operands: 2, Attrs: sliding, DTypes: takes(floats),
			Doc:   "The images a, padded with zeros and correlated with the filters b of shape [outputs, channels, height, width].",
			Shape: single(func(attrs Attrs, in []Type) (Type, error) { return convolvedShape(attrs, in[0], in[1]) }),
			Gradient: byOperand(
				func(b builder, c Backward, g Value) Value {
					return b.ofImages(c.Attrs, g, c.Operands[1], c.Operands[0])
				},
				func(b builder, c Backward, g Value) Value {
					return b.ofFilters(c.Attrs, g, c.Operands[0], c.Operands[1])
				}),
		}),
		{
			Name: "Conv2DInputGradient", Operands: 3, FirstLike: 3, Attrs: sliding, DTypes: takes(floats),
			Doc: "The gradient of images like c, given the gradient a of their Conv2D with b.",
			Shape: single(func(attrs Attrs, in []Type) (Type, error) {
				return imageGradientShape(in[0], in[2], func(images Type) (Type, error) { return convolvedShape(attrs, images, in[1]) })
			}),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.Conv2DInputGradient(ctx, out[0], in[0], in[1], windowOf(attrs, in[1].Shape()[2:]))
			},
			Gradient: byOperand(
				func(b builder, c Backward, g Value) Value { return b.with("Conv2D", c.Attrs, g, c.Operands[1]) },
				func(b builder, c Backward, g Value) Value {
					return b.ofFilters(c.Attrs, c.Operands[0], g, c.Operands[1])
				}),
		},
		{
			Name: "Conv2DFilterGradient", Operands: 3, FirstLike: 3, Attrs: sliding, DTypes: takes(floats),
			Doc: "The gradient of filters like c, given the gradient a of their Conv2D of b.",
			Shape: single(func(attrs Attrs, in []Type) (Type, error) {
				result, err := convolvedShape(attrs, in[1], in[2])
				return in[2], cmp.Or(err, checkGradient(in[0], result))
			}),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.Conv2DFilterGradient(ctx, out[0], in[0], in[1], windowOf(attrs, in[2].Shape()[2:]))
			},
			Gradient: byOperand(
				func(b builder, c Backward, g Value) Value { return b.with("Conv2D", c.Attrs, c.Operands[1], g) },
				func(b builder, c Backward, g Value) Value {
					return b.ofImages(c.Attrs, c.Operands[0], g, c.Operands[1])
				}),
		},
		{
			Name: "MaxPool2D", Operands: 1, Attrs: pooling, DTypes: takes(floats),
			Doc: "The largest element or NaN in each window of the images a, padded with -∞; " +
				"and as int32, which of the window's pixels in the images holds it first, counted row by row with the padding.",
			Shape: func(attrs Attrs, in []Type) ([]Type, error) {
				result, err := pooledShape(attrs, in[0])
				return []Type{result, result.WithDType(tensor.Int32)}, err
			},
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.MaxPool2D(ctx, out[0], out[1], in[0], poolOf(attrs))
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
				return kernel.MaxPool2DGradient(ctx, out[0], in[0], in[1], poolOf(attrs))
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

func conv2D(ctx context.Context, attrs Attrs, out, images, filters *tensor.Tensor, epilogue kernel.Epilogue) error {
	return kernel.Conv2D(ctx, out, images, filters, windowOf(attrs, filters.Shape()[2:]), epilogue)
}

func (b builder) ofImages(attrs Attrs, g, filters, images Value) Value {
	return b.with("Conv2DInputGradient", attrs, g, filters, b.noExamples(images))
}

func (b builder) ofFilters(attrs Attrs, g, images, filters Value) Value {
	return b.with("Conv2DFilterGradient", attrs, g, images, filters)
}

// noExamples gives the shape of images without keeping their memory in use.
func (b builder) noExamples(images Value) Value { return b.slice(images, 0, 0, 0) }

func windowOf(attrs Attrs, size []int) kernel.Window {
	return kernel.Window{Size: [2]int(size), Stride: [2]int(attrs.Ints("stride")), Padding: [2]int(attrs.Ints("padding"))}
}

func poolOf(attrs Attrs) kernel.Window { return windowOf(attrs, attrs.Ints("size")) }

func averaging(average func(ctx context.Context, out, x *tensor.Tensor, window kernel.Window) error) Kernel {
	return func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
		return average(ctx, out[0], in[0], poolOf(attrs))
	}
}

// maxWindow keeps the arithmetic on sizes and strides from overflowing.
const maxWindow = 1 << 15

// slidShape gives the images with one pixel for each place of the window.
func slidShape(attrs Attrs, images Type, size []int) (tensor.Shape, error) {
	shape, stride, padding := slices.Clone(images.Shape()), attrs.Ints("stride"), attrs.Ints("padding")
	if len(shape) != 4 {
		return nil, invalid.Argument("the images have shape %v; they must be [examples, height, width, channels]", shape)
	}
	if len(size) != 2 || len(stride) != 2 || len(padding) != 2 {
		return nil, invalid.Argument("size %v, stride %v and padding %v must each be for the height and the width", size, stride, padding)
	}
	for i, length := range shape[1:3] {
		switch {
		case min(size[i], stride[i]) < 1 || max(size[i], stride[i]) > maxWindow:
			return nil, invalid.Argument("size %v and stride %v must be from 1 to %d", size, stride, maxWindow)
		case padding[i] < 0 || padding[i] > size[i]:
			return nil, invalid.Argument("padding %v must be from 0 to the window's size %v; for more, use ops.Pad", padding, size)
		case length == 0 || length < size[i]-2*padding[i]:
			return nil, invalid.Argument("a window of %v does not fit images of shape %v with padding %v; the channels must come last", size, images.Shape(), padding)
		}
		shape[1+i] = (length+2*padding[i]-size[i])/stride[i] + 1
	}
	return shape, nil
}

func convolvedShape(attrs Attrs, images, filters Type) (Type, error) {
	f := filters.Shape()
	if len(f) != 4 {
		return Type{}, invalid.Argument("the filters have shape %v; they must be [outputs, channels, height, width]", f)
	}
	shape, err := slidShape(attrs, images, f[2:])
	if err != nil {
		return Type{}, err
	}
	if shape[3] != f[1] {
		return Type{}, invalid.Argument("filters of shape %v take %d channels, but images of shape %v have %d; the channels must come last",
			f, f[1], images.Shape(), shape[3])
	}
	shape[3] = f[0]
	return ir.NewType(images.DType, shape), sameDType([]Type{images, filters})
}

func pooledShape(attrs Attrs, images Type) (Type, error) {
	size, padding := attrs.Ints("size"), attrs.Ints("padding")
	shape, err := slidShape(attrs, images, size)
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
