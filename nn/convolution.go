package nn

import (
	"cmp"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// Conv2D is a convolution of images whose channels come last: [examples, height, width, channels].
type Conv2D struct {
	Weight *variable.Variable // [outputs, inputs/groups, height, width]
	Bias   *variable.Variable // [outputs], or nil for none
	Window []ops.WindowOption
}

// NewConv2D makes the parameters name.weight and name.bias for square filters, with the layouts and the first values
// of PyTorch's Conv2d. The options are [ops.WithStride], [ops.WithPadding], [ops.WithDilation] and [ops.WithGroups].
func NewConv2D(b *Builder, name string, inputs, outputs, size int, options ...ops.WindowOption) *Conv2D {
	return NewRectangularConv2D(b, name, inputs, outputs, size, size, options...)
}

// NewRectangularConv2D is [NewConv2D] for filters of any height and width.
func NewRectangularConv2D(b *Builder, name string, inputs, outputs, height, width int, options ...ops.WindowOption) *Conv2D {
	weight, bias := b.filters(name, tensor.Shape{outputs, inputs, height, width}, outputs, options)
	return &Conv2D{weight, bias, slices.Clone(options)}
}

// Forward implements [Layer].
func (c *Conv2D) Forward(s *ops.Scope, images ops.Handle) ops.Handle {
	return conv2D.forward(s, c, images)
}

// Conv1D is a convolution of sequences whose channels come last: [examples, length, channels].
type Conv1D struct {
	Weight *variable.Variable // [outputs, inputs/groups, size]
	Bias   *variable.Variable // [outputs], or nil for none
	Window []ops.WindowOption
}

// NewConv1D makes the parameters of PyTorch's Conv1d. It takes the options of [NewConv2D].
func NewConv1D(b *Builder, name string, inputs, outputs, size int, options ...ops.WindowOption) *Conv1D {
	weight, bias := b.filters(name, tensor.Shape{outputs, inputs, size}, outputs, options)
	return &Conv1D{weight, bias, slices.Clone(options)}
}

// Forward implements [Layer].
func (c *Conv1D) Forward(s *ops.Scope, sequences ops.Handle) ops.Handle {
	return conv1D.forward(s, (*Conv2D)(c), sequences)
}

// ConvTranspose2D is the layer of [ops.ConvTranspose2D], which with a stride enlarges images.
type ConvTranspose2D struct {
	Weight *variable.Variable // [inputs, outputs/groups, height, width]
	Bias   *variable.Variable // [outputs], or nil for none
	Window []ops.WindowOption
}

// NewConvTranspose2D makes the parameters of PyTorch's ConvTranspose2d, for square filters. It takes the options of
// [NewConv2D], and [ops.WithOutputPadding].
func NewConvTranspose2D(b *Builder, name string, inputs, outputs, size int, options ...ops.WindowOption) *ConvTranspose2D {
	return NewRectangularConvTranspose2D(b, name, inputs, outputs, size, size, options...)
}

// NewRectangularConvTranspose2D is [NewConvTranspose2D] for filters of any height and width.
func NewRectangularConvTranspose2D(b *Builder, name string, inputs, outputs, height, width int, options ...ops.WindowOption) *ConvTranspose2D {
	weight, bias := b.filters(name, tensor.Shape{inputs, outputs, height, width}, outputs, options)
	return &ConvTranspose2D{weight, bias, slices.Clone(options)}
}

// Forward implements [Layer].
func (c *ConvTranspose2D) Forward(s *ops.Scope, images ops.Handle) ops.Handle {
	return convTranspose2D.forward(s, (*Conv2D)(c), images)
}

// ConvTranspose1D is the layer of [ops.ConvTranspose1D].
type ConvTranspose1D struct {
	Weight *variable.Variable // [inputs, outputs/groups, size]
	Bias   *variable.Variable // [outputs], or nil for none
	Window []ops.WindowOption
}

// NewConvTranspose1D makes the parameters of PyTorch's ConvTranspose1d. It takes the options of [NewConvTranspose2D].
func NewConvTranspose1D(b *Builder, name string, inputs, outputs, size int, options ...ops.WindowOption) *ConvTranspose1D {
	weight, bias := b.filters(name, tensor.Shape{inputs, outputs, size}, outputs, options)
	return &ConvTranspose1D{weight, bias, slices.Clone(options)}
}

// Forward implements [Layer].
func (c *ConvTranspose1D) Forward(s *ops.Scope, sequences ops.Handle) ops.Handle {
	return convTranspose1D.forward(s, (*Conv2D)(c), sequences)
}

// A convolution is what tells the four layers apart, whose fields are the same.
type convolution struct {
	name       string
	op         func(s *ops.Scope, x, filters ops.Handle, window ...ops.WindowOption) ops.Handle
	axes       []string // along which the window slides
	transposed bool
}

var (
	conv1D          = convolution{"Conv1D", ops.Conv1D, []string{"length"}, false}
	conv2D          = convolution{"Conv2D", ops.Conv2D, []string{"height", "width"}, false}
	convTranspose1D = convolution{"ConvTranspose1D", ops.ConvTranspose1D, conv1D.axes, true}
	convTranspose2D = convolution{"ConvTranspose2D", ops.ConvTranspose2D, conv2D.axes, true}
)

func (c convolution) forward(s *ops.Scope, layer *Conv2D, x ops.Handle) ops.Handle {
	if err := c.check(layer, x); err != nil {
		return s.Fail(c.name, err)
	}
	y := withWeight(s, layer.Weight, x, func(s *ops.Scope, filters ops.Handle) []ops.Handle {
		return []ops.Handle{c.op(s, x, filters, layer.Window...)}
	})
	return biased(s, y[0], layer.Bias)
}

func (c convolution) check(layer *Conv2D, x ops.Handle) error {
	if layer == nil {
		return errNilLayer
	}
	if err := cmp.Or(checkMade(layer.Weight), x.Err()); err != nil {
		return err
	}
	if len(x.Type().Shape()) != 2+len(c.axes) {
		return invalid.Argument("the input is %v; reshape it to [examples, %s, channels]", x.Type(), strings.Join(c.axes, ", "))
	}
	shape, groups := layer.Weight.Type().Shape(), groupsOf(layer.Window)
	switch {
	case len(shape) != 2+len(c.axes) || groups < 1: // only a layer that was put together by hand, which the op refuses
		return nil
	case c.transposed:
		return checkInput(x, layer.Weight, shape[0], "channels")
	}
	return checkInput(x, layer.Weight, shape[1]*groups, "channels")
}

func groupsOf(options []ops.WindowOption) int {
	window := customdevice.Attrs{"groups": 1}
	option.Apply(window, options)
	return window.Int("groups")
}

// filters makes the parameters of a convolution, given the shape that its weight would have with one group. Like PyTorch,
// it takes all axes but the first for the fan-in, even if the convolution is transposed.
func (b *Builder) filters(name string, shape tensor.Shape, outputs int, options []ops.WindowOption) (weight, bias *variable.Variable) {
	groups := groupsOf(options)
	if groups < 1 || shape[0]%groups != 0 || shape[1]%groups != 0 {
		b.err = cmp.Or(b.err, invalid.Argument("the %d groups of %q do not divide both its %d inputs and its %d outputs; choose a number that does",
			groups, name, shape[0]+shape[1]-outputs, outputs))
		return nil, nil
	}
	shape[1] /= groups
	initialize := withinFanIn(shape[1:].Len())
	return b.Parameter(name+".weight", initialize, shape...), b.bias(name+".bias", initialize, outputs)
}
