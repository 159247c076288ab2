package train

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// measure refuses a value that has been reduced already, which would weigh replicas and not examples.
func measure(s *ops.Scope, m Measure, fields []ops.Handle) ops.Handle {
	if s.Err() != nil {
		return s.Fail("Measure", s.Err())
	}
	return unreduced(s, "Measure", m(s, slices.Clone(fields)), fields[0])
}

// measureLoss returns the losses and a zero Handle, or the terms and the weights of a weighted loss.
func (job *Job) measureLoss(s *ops.Scope, fields []ops.Handle) (losses, weights ops.Handle) {
	if job.WeightedLoss == nil {
		return measure(s, job.Loss, fields), ops.Handle{}
	}
	var loss nn.Weighted
	if s.Err() == nil {
		loss = job.WeightedLoss(s, slices.Clone(fields))
		unreduced(s, "Measure", loss.Terms(), fields[0])
	}
	return loss.Terms(), loss.Weights()
}

// ownTotal returns each replica's sum of x, in a type that counts exactly.
func ownTotal(s *ops.Scope, x ops.Handle) ops.Handle {
	return ops.Sum(s, ops.Cast(s, x, tensor.Float64))
}

// unreduced checks that each replica has the same number of values for each of its rows of the field.
func unreduced(s *ops.Scope, name string, values, field ops.Handle) ops.Handle {
	t := values.Type()
	fits, each := len(t.Shape()) > 0 && t.Kind == customdevice.PerDevice, values.Len()/rowsOf(field)
	for replica := range customdevice.Replicas(field.Device()) {
		fits = fits && t.ShapeOn(replica).Len() == each*field.Type().ShapeOn(replica)[0]
	}
	if values.Err() == nil && !fits {
		return s.Fail(name, invalid.Argument("the values are a %v %v for %d examples; give the same number for each example, without reducing them", t.Kind, t, rowsOf(field)))
	}
	return values
}

// rowsOf is parallel.Rows of a field. That would count as the loss's own use of the batch's size.
func rowsOf(field ops.Handle) (rows int) {
	for replica := range customdevice.Replicas(field.Device()) {
		if shape := field.Type().ShapeOn(replica); len(shape) > 0 {
			rows += shape[0]
		}
	}
	return rows
}
