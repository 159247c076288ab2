package train

import (
	"context"
	"math"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// A step checks its loss and gradients, but not what its update makes of them: that would be another pass over all the
// weights, and the next step's loss nearly always shows it. So the weights are checked only when they are handed on.

// nonFinite counts the elements of a variable, over all replicas, that are not finite.
type nonFinite struct{ all, nans float64 }

// checkOverflow refuses parameters and optimizer state that are less finite than the run found them. So a bias may mask
// something with an infinity of its own.
func (r *run) checkOverflow(ctx context.Context) error {
	counts, err := r.countNonFinite(ctx)
	if err != nil {
		return err
	}
	for _, v := range r.trained() {
		if is, was := counts[v], r.nonFinite[v]; is.all > was.all || is.nans > was.nans {
			return tensor.Errorf(tensor.OutOfRange,
				"after step %d, variable %q is not finite, so nothing more is saved; lower the learning rate, or set AllowNonFiniteWeights if that is meant", r.Steps, v.Name())
		}
	}
	return nil
}

// trained returns the variables that the optimizer or the reducer can overflow.
func (r *run) trained() []*variable.Variable {
	if r.job.AllowNonFiniteWeights {
		return nil
	}
	all := slices.Concat(r.job.Optimizer.Parameters(), r.job.Optimizer.State(), r.job.reducerState())
	return slices.DeleteFunc(all, func(v *variable.Variable) bool { return v == nil || !v.Type().DType.IsFloat() })
}

// countNonFinite gives the same counts in every process, and leaves out the variables that are finite.
func (r *run) countNonFinite(ctx context.Context) (map[*variable.Variable]nonFinite, error) {
	var devices []customdevice.Device
	held := map[customdevice.Device][]*variable.Variable{}
	for _, v := range r.trained() {
		if held[v.Device()] == nil {
			devices = append(devices, v.Device())
		}
		held[v.Device()] = append(held[v.Device()], v)
	}
	counts := map[*variable.Variable]nonFinite{}
	for _, device := range devices {
		err := r.retry(ctx, func() error {
			return ops.Run(ctx, device, func(s *ops.Scope) error { return countInto(s, counts, held[device]) })
		})
		if err != nil {
			return nil, err
		}
	}
	return counts, nil
}

// countInto takes one op to find that all is well, and otherwise halves the variables until it has those that are not.
func countInto(s *ops.Scope, counts map[*variable.Variable]nonFinite, variables []*variable.Variable) error {
	values := make([]ops.Handle, len(variables))
	for i, v := range variables {
		values[i] = widened(s, v)
	}
	flawed, err := countFalse(s, ops.AllFinite(s, values...))
	if err != nil || flawed == 0 {
		return err
	}
	if half := len(variables) / 2; half > 0 {
		if err := countInto(s, counts, variables[:half]); err != nil {
			return err
		}
		return countInto(s, counts, variables[half:])
	}
	x := values[0]
	all, err := countFalse(s, ops.Less(s, ops.Abs(s, x), ops.Scalar(s, x, math.Inf(1))))
	if err != nil {
		return err
	}
	nans, err := countFalse(s, ops.Equal(s, x, x))
	counts[variables[0]] = nonFinite{all, nans}
	return err
}

// widened reads a variable in a type that has arithmetic.
func widened(s *ops.Scope, v *variable.Variable) ops.Handle {
	if v.Type().DType.Size() < tensor.Float32.Size() {
		return ops.Cast(s, v.Read(s), tensor.Float32)
	}
	return v.Read(s)
}

// countFalse counts over all replicas.
func countFalse(s *ops.Scope, bools ops.Handle) (float64, error) {
	count := ops.Sum(s, ops.Cast(s, ops.Not(s, bools), tensor.Float64))
	if count.Type().Kind == customdevice.PerDevice {
		count = parallel.AllReduce(s, count, collective.Sum)
	}
	t, err := count.Read(s.Context())
	if err != nil {
		return 0, err
	}
	return tensor.Item[float64](t)
}
