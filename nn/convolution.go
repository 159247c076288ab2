package nn

import (
	"cmp"
	"slices"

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
	return convolution{name: "Conv2D", op: ops.Conv2D}.forward(s, c, images)
}

// Conv1D is a convolution of sequences whose channels come last: [examples, length, channels].
type Conv1D struct {
	Weight *variable.Variable // [outputs, inputs/groups, size]
	Bias   *variable.Variable // [outputs], or nil for none
	Window []ops.WindowOption
}

// NewConv1D is [NewConv2D] for PyTorch's Conv1d.
func NewConv1D(b *Builder, name string, inputs, outputs, size int, options ...ops.WindowOption) *Conv1D {
	weight, bias := b.filters(name, tensor.Shape{outputs, inputs, size}, outputs, options)
	return &Conv1D{weight, bias, slices.Clone(options)}
}

// Forward implements [Layer].
func (c *Conv1D) Forward(s *ops.Scope, sequences ops.Handle) ops.Handle {
	return convolution{name: "Conv1D", op: ops.Conv1D}.forward(s, (*Conv2D)(c), sequences)
}

// ConvTranspose2D is the layer of [ops.ConvTranspose2D], which with a stride enlarges images.
type ConvTranspose2D struct {
	Weight *variable.Variable // [inputs, outputs/groups, height, width]
	Bias   *variable.Variable // [outputs], or nil for none
	Window []ops.WindowOption
}

// NewConvTranspose2D is [NewConv2D] for PyTorch's ConvTranspose2d. It also takes [ops.WithOutputPadding].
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
	return convolution{name: "ConvTranspose2D", op: ops.ConvTranspose2D}.forward(s, (*Conv2D)(c), images)
}

// ConvTranspose1D is the layer of [ops.ConvTranspose1D].
type ConvTranspose1D struct {
	Weight *variable.Variable // [inputs, outputs/groups, size]
	Bias   *variable.Variable // [outputs], or nil for none
	Window []ops.WindowOption
}

// NewConvTranspose1D is [NewConvTranspose2D] for PyTorch's ConvTranspose1d.
func NewConvTranspose1D(b *Builder, name string, inputs, outputs, size int, options ...ops.WindowOption) *ConvTranspose1D {
	weight, bias := b.filters(name, tensor.Shape{inputs, outputs, size}, outputs, options)
	return &ConvTranspose1D{weight, bias, slices.Clone(options)}
}

// Forward implements [Layer].
func (c *ConvTranspose1D) Forward(s *ops.Scope, sequences ops.Handle) ops.Handle {
	return convolution{name: "ConvTranspose1D", op: ops.ConvTranspose1D}.forward(s, (*Conv2D)(c), sequences)
}

// A convolution is what tells the four layers apart, whose fields are the same.
type convolution struct {
	name string
	op   func(s *ops.Scope, x, filters ops.Handle, window ...ops.WindowOption) ops.Handle
}

func (c convolution) forward(s *ops.Scope, layer *Conv2D, x ops.Handle) ops.Handle {
	if err := c.check(layer); err != nil {
		return s.Fail(c.name, err)
	}
	y := withWeight(s, layer.Weight, x, func(s *ops.Scope, filters ops.Handle) []ops.Handle {
		return []ops.Handle{c.op(s, x, filters, layer.Window...)}
	})
	return biased(s, y[0], layer.Bias)
}

func (c convolution) check(layer *Conv2D) error {
	if layer == nil {
		return errNilLayer
	}
	return checkMade(layer.Weight)
}

// filters makes the parameters of a convolution, given the shape that its weight would have with one group. Like PyTorch,
// it takes all axes but the first for the fan-in, even if the convolution is transposed.
func (b *Builder) filters(name string, shape tensor.Shape, outputs int, options []ops.WindowOption) (weight, bias *variable.Variable) {
	window := customdevice.Attrs{"groups": 1}
	option.Apply(window, options)
	groups := window.Int("groups")
	if groups < 1 || shape[0]%groups != 0 || shape[1]%groups != 0 {
		b.err = cmp.Or(b.err, invalid.Argument("layer %q has %d groups, which must divide both its %d and its %d channels", name, groups, shape[0], shape[1]))
		return nil, nil
	}
	shape[1] /= groups
	initialize := withinFanIn(shape[1:].Len())
	return b.Parameter(name+".weight", initialize, shape...), b.bias(name+".bias", initialize, outputs)
}
