package nn

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
)

// A Layer maps a batch, whose examples lie along axis 0, to another.
type Layer interface {
	Forward(s *ops.Scope, x ops.Handle) ops.Handle
}

// Func makes a Layer of a function that has no parameters, such as [ops.Tanh].
type Func func(s *ops.Scope, x ops.Handle) ops.Handle

// Forward calls f.
func (f Func) Forward(s *ops.Scope, x ops.Handle) ops.Handle {
	if f == nil {
		return s.Fail("Func", errNilLayer)
	}
	return f(s, x)
}

// Flatten returns the layer that turns each example into a vector.
func Flatten() Layer {
	return Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
		shape := x.Type().Shape()
		return ops.Reshape(s, x, -1, shape[min(1, len(shape)):].Len())
	})
}

// Sequential applies its layers in order.
type Sequential []Layer

// Forward implements [Layer].
func (layers Sequential) Forward(s *ops.Scope, x ops.Handle) ops.Handle {
	for i, layer := range layers {
		if layer == nil {
			return s.Fail("Sequential", invalid.Argument("layer %d is nil", i))
		}
		x = layer.Forward(s, x)
	}
	return x
}
