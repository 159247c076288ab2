package nn

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

// A Layer maps a batch, whose examples lie along axis 0, to another.
type Layer interface {
	Forward(s *ops.Scope, x ops.Handle) ops.Handle
}

// errNilLayer is the failure of a layer that was never made, such as a field that a model's definition left out.
var errNilLayer = invalid.Argument("the layer is nil; make it in the function that nn.Build is given")

// checkMade refuses a layer that its constructor did not make, given variables that it cannot do without.
func checkMade(variables ...*variable.Variable) error {
	for _, v := range variables {
		if v == nil || v.Device() == nil {
			return invalid.Argument("the layer has no weight or no state; make it with its New function, such as nn.NewDense")
		}
	}
	return nil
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
