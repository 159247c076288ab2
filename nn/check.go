package nn

import (
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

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

// checkAxes is checkMade for a variable that must have the given axes.
func checkAxes(v *variable.Variable, axes ...string) error {
	if err := checkMade(v); err != nil {
		return err
	}
	if len(v.Type().Shape()) != len(axes) {
		return invalid.Argument("%q is %v; for this layer it must be [%s]", v.Name(), v.Type(), strings.Join(axes, ", "))
	}
	return nil
}

// checkType refuses an x whose element type does not suit a layer's weight. The ops beneath would too, but in their own terms.
func checkType(x ops.Handle, weight *variable.Variable) error {
	want := weight.Type().DType
	if catalog.IsHalf(want) && x.DType() != want {
		want = tensor.Float32
	}
	if x.Err() == nil && x.DType() != want {
		return invalid.Argument("%q takes %v values, but the input is %v; cast it with ops.Cast", weight.Name(), want, x.Type())
	}
	return x.Err()
}

// checkInput is checkType for a layer that takes so many features or channels.
func checkInput(x ops.Handle, weight *variable.Variable, count int, what string) error {
	if x.Err() == nil && !endsIn(x, count) {
		return invalid.Argument("%q takes %d %s along the last axis, but the input is %v; the %[3]s must come last, so reshape or transpose it, "+
			"or resize the layer", weight.Name(), count, what, x.Type())
	}
	return checkType(x, weight)
}

func endsIn(x ops.Handle, length int) bool {
	shape := x.Type().Shape()
	return len(shape) > 0 && shape[len(shape)-1] == length
}

// onEachReplica reports whether the shapes of a layer's input and of another value suit each other on all replicas.
func onEachReplica(x, other ops.Handle, suit func(x, other tensor.Shape) bool) bool {
	for replica := range customdevice.Replicas(x.Device()) {
		if !suit(x.Type().ShapeOn(replica), other.Type().ShapeOn(replica)) {
			return false
		}
	}
	return true
}

func assertBelow(s *ops.Scope, integers ops.Handle, limit int, message string) {
	(*step.Scope)(s).AssertBelow(step.Handle(integers), limit, message)
}
