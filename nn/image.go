package nn

import (
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

// Conv2D is a convolution of images whose channels come last: [examples, height, width, channels].
type Conv2D struct {
	Weight *variable.Variable // [outputs, inputs, height, width]
	Bias   *variable.Variable // [outputs], or nil for none
	Window []ops.WindowOption
}

// NewConv2D makes the parameters name.weight and name.bias for square filters, with the layouts and the first values
// of PyTorch's Conv2d. The options are [ops.WithStride] and [ops.WithPadding].
func NewConv2D(b *Builder, name string, inputs, outputs, size int, options ...ops.WindowOption) *Conv2D {
	initialize := withinFanIn(inputs * size * size)
	return &Conv2D{
		b.Parameter(name+".weight", initialize, outputs, inputs, size, size), b.bias(name+".bias", initialize, outputs), slices.Clone(options),
	}
}

// Forward implements [Layer].
func (c *Conv2D) Forward(s *ops.Scope, images ops.Handle) ops.Handle {
	return biased(s, ops.Conv2D(s, images, c.Weight.Read(s), c.Window...), c.Bias)
}

// MaxPool2D returns the layer of [ops.MaxPool2D] with a square window.
func MaxPool2D(size int, options ...ops.WindowOption) Layer {
	return Func(func(s *ops.Scope, images ops.Handle) ops.Handle {
		return ops.MaxPool2D(s, images, size, size, options...)
	})
}

// AveragePool2D returns the layer of [ops.AveragePool2D] with a square window.
func AveragePool2D(size int, options ...ops.WindowOption) Layer {
	return Func(func(s *ops.Scope, images ops.Handle) ops.Handle {
		return ops.AveragePool2D(s, images, size, size, options...)
	})
}

// ChannelsFirst returns the layer that moves the channels of images to axis 1, where PyTorch has them. Before
// [Flatten], it lets the next layer share its weights with a PyTorch model.
func ChannelsFirst() Layer {
	return Func(func(s *ops.Scope, images ops.Handle) ops.Handle { return ops.Transpose(s, images, 0, 3, 1, 2) })
}
