package nn

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
)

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

// GlobalAveragePool returns the layer that gives the mean of each channel of each example. It turns images, or sequences
// of shape [examples, length, channels], into [examples, channels].
func GlobalAveragePool() Layer { return globalPool("GlobalAveragePool", ops.Mean) }

// GlobalMaxPool is [GlobalAveragePool] for the largest element. Those that tie share the gradient, as in PyTorch's amax.
func GlobalMaxPool() Layer { return globalPool("GlobalMaxPool", ops.Max) }

func globalPool(name string, reduce func(*ops.Scope, ops.Handle, ...int) ops.Handle) Layer {
	return Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
		var axes []int
		for axis := 1; axis < len(x.Type().Shape())-1; axis++ {
			axes = append(axes, axis)
		}
		if axes == nil && x.Err() == nil {
			return s.Fail(name, invalid.Argument("the input is %v; it needs axes to pool between those of the examples and the channels", x.Type()))
		}
		return reduce(s, x, axes...)
	})
}

// ChannelsFirst returns the layer that moves the channels of images to axis 1, where PyTorch has them. Before
// [Flatten], it lets the next layer share its weights with a PyTorch model.
func ChannelsFirst() Layer {
	return Func(func(s *ops.Scope, images ops.Handle) ops.Handle {
		if images.Err() == nil && len(images.Type().Shape()) != 4 {
			return s.Fail("ChannelsFirst", invalid.Argument("the input is %v; it must be [examples, height, width, channels], so use ops.Transpose for any other", images.Type()))
		}
		return ops.Transpose(s, images, 0, 3, 1, 2)
	})
}
