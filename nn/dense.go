package nn

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

// Dense is a fully connected layer, x·Weightᵀ + Bias, on the last axis of x.
type Dense struct {
	Weight *variable.Variable // [outputs, inputs]
	Bias   *variable.Variable // [outputs], or nil for none
}

// NewDense makes the parameters name.weight and name.bias, with the layouts of PyTorch's Linear, and like it draws
// them uniformly within ±1/√inputs.
func NewDense(b *Builder, name string, inputs, outputs int) *Dense {
	initialize := withinFanIn(inputs)
	return &Dense{b.Parameter(name+".weight", initialize, outputs, inputs), b.bias(name+".bias", initialize, outputs)}
}

// Forward implements [Layer].
func (d *Dense) Forward(s *ops.Scope, x ops.Handle) ops.Handle {
	if want, shape := d.Weight.Type().Shape(), x.Type().Shape(); len(want) == 2 && len(shape) > 0 && shape[len(shape)-1] != want[1] {
		return s.Fail("Dense", invalid.Argument("%q takes %d features along the last axis, not %d; reshape the input, or resize the layer", d.Weight.Name(), want[1], shape[len(shape)-1]))
	}
	return biased(s, project(s, x, d.Weight.Read(s)), d.Bias)
}

func biased(s *ops.Scope, x ops.Handle, bias *variable.Variable) ops.Handle {
	if bias == nil {
		return x
	}
	return ops.Add(s, x, readFor(s, bias, x))
}
