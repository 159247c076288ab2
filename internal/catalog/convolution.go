package catalog

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

func convolutionOps() []Op {
	sliding := attrKinds{"stride": ir.Ints, "padding": ir.Ints}
	gained := []Optional{{"groups", 1}, {"dilation", undilated}}
	return []Op{
		// A convolution and its two gradients are each linear in both operands, so they are each other's gradients.
		product(conv2D, Op{
			Name: "Conv2D", Operands: 2, Attrs: sliding, Optional: gained, DTypes: takes(floats), Window: FilterWindow,
			Doc: "The images a, padded with zeros and correlated with the filters b of shape [outputs, channels, height, width]. " +
				"With groups, the channels and the outputs are cut into so many runs, and b takes only those of its output's run. " +
				"With dilation, the taps lie so many pixels apart.",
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
			Name: "Conv2DInputGradient", Operands: 3, FirstLike: 3, Attrs: sliding, Optional: gained, DTypes: takes(floats),
			Doc: "The gradient of images like c, given the gradient a of their Conv2D with b.",
			Shape: single(func(attrs Attrs, in []Type) (Type, error) {
				return imageGradientShape(in[0], in[2], func(images Type) (Type, error) { return convolvedShape(attrs, images, in[1]) })
			}),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.Conv2DInputGradient(ctx, out[0], in[0], in[1], FilterWindow(attrs, in[1].Shape()))
			},
			Gradient: byOperand(
				func(b builder, c Backward, g Value) Value { return b.with("Conv2D", c.Attrs, g, c.Operands[1]) },
				func(b builder, c Backward, g Value) Value {
					return b.ofFilters(c.Attrs, c.Operands[0], g, c.Operands[1])
				}),
		},
		{
			Name: "Conv2DFilterGradient", Operands: 3, FirstLike: 3, Attrs: sliding, Optional: gained, DTypes: takes(floats),
			Doc: "The gradient of filters like c, given the gradient a of their Conv2D of b.",
			Shape: single(func(attrs Attrs, in []Type) (Type, error) {
				result, err := convolvedShape(attrs, in[1], in[2])
				return in[2], cmp.Or(err, checkGradient(in[0], result))
			}),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.Conv2DFilterGradient(ctx, out[0], in[0], in[1], FilterWindow(attrs, in[2].Shape()))
			},
			Gradient: byOperand(
				func(b builder, c Backward, g Value) Value { return b.with("Conv2D", c.Attrs, c.Operands[1], g) },
				func(b builder, c Backward, g Value) Value {
					return b.ofImages(c.Attrs, c.Operands[0], g, c.Operands[1])
				}),
		},
		{
			Name: "ConvTranspose2D", Operands: 2, DTypes: takes(floats),
			Attrs: attrKinds{"stride": ir.Ints, "padding": ir.Ints, "groups": ir.Int, "dilation": ir.Ints, "output_padding": ir.Ints},
			Doc: "Conv2DInputGradient of a and b, for the smallest images that it allows, with output_padding more rows and columns. " +
				"That is less than the stride.",
			Shape: single(transposedConvolutionShape),
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				return kernel.Conv2DInputGradient(ctx, out[0], in[0], in[1], FilterWindow(attrs, in[1].Shape()))
			},
			Decompose: func(b builder, c Call) []Value {
				like := b.fill(c.Results[0].DType, replaceAxis(c.Results[0], 0, 0).Shape(), 0)
				return []Value{b.with("Conv2DInputGradient", untransposed(c.Attrs), c.Operands[0], c.Operands[1], like)}
			},
			Gradient: byOperand(
				func(b builder, c Backward, g Value) Value {
					return b.with("Conv2D", untransposed(c.Attrs), g, c.Operands[1])
				},
				func(b builder, c Backward, g Value) Value {
					return b.ofFilters(untransposed(c.Attrs), c.Operands[0], g, c.Operands[1])
				}),
		},
	}
}

func conv2D(ctx context.Context, attrs Attrs, out, images, filters *tensor.Tensor, epilogue kernel.Epilogue) error {
	return kernel.Conv2D(ctx, out, images, filters, FilterWindow(attrs, filters.Shape()), epilogue)
}

func (b builder) ofImages(attrs Attrs, g, filters, images Value) Value {
	return b.with("Conv2DInputGradient", attrs, g, filters, b.noExamples(images))
}

func (b builder) ofFilters(attrs Attrs, g, images, filters Value) Value {
	return b.with("Conv2DFilterGradient", attrs, g, images, filters)
}

// FilterWindow returns the window of a convolution. Its kernels tell the groups from the shapes.
func FilterWindow(attrs Attrs, filters tensor.Shape) kernel.Window {
	window := windowOf(attrs, filters[2:])
	for i, dilation := range attrs.Ints("dilation") {
		if window.Size[i] > 1 {
			window.Gaps[i] = dilation - 1
		}
	}
	return window
}

// untransposed returns the attributes of the convolution that a ConvTranspose2D is the gradient of.
func untransposed(attrs Attrs) Attrs {
	attrs = maps.Clone(attrs)
	delete(attrs, "output_padding")
	return attrs
}

func convolvedShape(attrs Attrs, images, filters Type) (Type, error) {
	f, groups := filters.Shape(), attrs.Int("groups")
	if len(f) != 4 {
		return Type{}, invalid.Argument("the filters have shape %v; they must be [outputs, channels, height, width]", f)
	}
	shape, err := slidShape(attrs, images, f[2:], attrs.Ints("dilation"))
	switch {
	case err != nil:
		return Type{}, err
	case groups == 1 && shape[3] != f[1]:
		return Type{}, invalid.Argument("filters of shape %v take %d channels, but images of shape %v have %d; the channels must come last",
			f, f[1], images.Shape(), shape[3])
	case groups < 1 || shape[3]%groups != 0 || f[0]%groups != 0:
		return Type{}, invalid.Argument("%d groups do not divide the %d channels of images of shape %v, and the %d outputs; the channels must come last",
			groups, shape[3], images.Shape(), f[0])
	case shape[3]/groups != f[1]:
		return Type{}, invalid.Argument("filters of shape %v take %d channels, but each of %d groups has %d in images of shape %v; the channels must come last",
			f, f[1], groups, shape[3]/groups, images.Shape())
	}
	shape[3] = f[0]
	return ir.NewType(images.DType, shape), sameDType([]Type{images, filters})
}

func transposedConvolutionShape(attrs Attrs, in []Type) (Type, error) {
	f, groups := in[1].Shape(), attrs.Int("groups")
	if len(f) != 4 {
		return Type{}, invalid.Argument("the filters have shape %v; they must be [channels, outputs of a group, height, width]", f)
	}
	extent, err := windowExtent(attrs, in[0], f[2:], attrs.Ints("dilation"))
	if err != nil {
		return Type{}, err
	}
	shape, stride, padding, more := slices.Clone(in[0].Shape()), attrs.Ints("stride"), attrs.Ints("padding"), attrs.Ints("output_padding")
	switch {
	case shape[3] != f[0]:
		return Type{}, invalid.Argument("filters of shape %v take %d channels, but images of shape %v have %d; the channels must come last", f, f[0], shape, shape[3])
	case groups < 1 || f[0]%groups != 0 || f[1] > math.MaxInt/groups:
		return Type{}, invalid.Argument("%d groups do not divide the %d channels", groups, f[0])
	case len(more) != 2 || slices.Min(more) < 0 || more[0] >= stride[0] || more[1] >= stride[1]:
		return Type{}, invalid.Argument("output padding %v must be for the height and the width, and less than the stride %v", more, stride)
	}
	for i, length := range shape[1:3] {
		shape[1+i] = (length-1)*stride[i] + extent[i] + more[i] - 2*padding[i]
		if length == 0 || length > math.MaxInt/2/stride[i] || shape[1+i] < 1 {
			return Type{}, invalid.Argument("images of shape %v give no result with a window of %v, stride %v and padding %v", in[0].Shape(), extent, stride, padding)
		}
	}
	shape[3] = f[1] * groups
	return ir.NewType(in[0].DType, shape), sameDType(in)
}
