package nn

import (
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

// Dense is a fully connected layer, x·Weightᵀ + Bias, on the last axis of x.
type Dense struct {
	Weight *variable.Variable // [outputs, inputs]
	Bias   *variable.Variable // [outputs], or nil for none
	LoRA   *LoRA              // or nil for none
}

// NewDense makes the parameters name.weight and name.bias, with the layouts of PyTorch's Linear, and like it draws
// them uniformly within ±1/√inputs.
func NewDense(b *Builder, name string, inputs, outputs int) *Dense {
	initialize := withinFanIn(inputs)
	return &Dense{Weight: b.Parameter(name+".weight", initialize, outputs, inputs), Bias: b.bias(name+".bias", initialize, outputs)}
}

// Forward implements [Layer].
func (d *Dense) Forward(s *ops.Scope, x ops.Handle) ops.Handle {
	return d.forwardRows(s, x, func(all ops.Handle) ops.Handle { return all })
}

// forwardRows gives only some outputs. rows picks theirs from a parameter that has a row for each.
func (d *Dense) forwardRows(s *ops.Scope, x ops.Handle, rows func(all ops.Handle) ops.Handle) ops.Handle {
	if err := d.check(x); err != nil {
		return s.Fail("Dense", err)
	}
	y := project(s, x, rows(d.Weight.Read(s)))
	if d.Bias != nil {
		y = ops.Add(s, y, rows(readFor(s, d.Bias, x)))
	}
	if d.LoRA != nil {
		y = ops.Add(s, y, project(s, d.LoRA.reduce(s, x), rows(d.LoRA.B.Read(s))))
	}
	return y
}

// CrossEntropy returns the [CrossEntropy] of the layer's outputs for x and the labels, without holding all the logits in memory.
// Use it for the head of a language model, whose logits are its largest value. It includes the bias and any adapter.
// To ignore some labels, pass this method to [Masked].
func (d *Dense) CrossEntropy(s *ops.Scope, x, labels ops.Handle) ops.Handle {
	if err := d.check(x); err != nil {
		return s.Fail("Dense", err)
	}
	// A bias and an adapter are further inputs, with further columns of the weight.
	inputs, columns := []ops.Handle{x}, []ops.Handle{readFor(s, d.Weight, x)}
	if d.Bias != nil {
		inputs = append(inputs, ops.FillLike(s, ops.Slice(s, x, -1, 0, 1), 1))
		columns = append(columns, ops.ExpandDims(s, readFor(s, d.Bias, x), 1))
	}
	if d.LoRA != nil {
		inputs = append(inputs, d.LoRA.reduce(s, x))
		columns = append(columns, readFor(s, d.LoRA.B, x))
	}
	if len(inputs) == 1 {
		return ops.LinearCrossEntropy(s, x, columns[0], labels)
	}
	return ops.LinearCrossEntropy(s, ops.Concat(s, -1, inputs...), ops.Concat(s, 1, columns...), labels)
}

func (d *Dense) check(x ops.Handle) error {
	if d == nil {
		return errNilLayer
	}
	if err := checkMade(d.Weight); err != nil {
		return err
	}
	shape := d.Weight.Type().Shape()
	if len(shape) < 2 { // further axes broadcast, as in any product
		return checkAxes(d.Weight, "outputs", "inputs")
	}
	return checkInput(x, d.Weight, shape[len(shape)-1], "features")
}

func biased(s *ops.Scope, x ops.Handle, bias *variable.Variable) ops.Handle {
	if bias == nil {
		return x
	}
	return ops.Add(s, x, readFor(s, bias, x))
}
