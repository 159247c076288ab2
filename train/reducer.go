package train

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/backprop"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// A Reducer adds up the replicas' gradients for [Fit], in place of its all-reduce, and may compress them on the way. It is
// traced like the loss, so it keeps all that changes in variables. A step that fails or is skipped then leaves it as it was.
type Reducer interface {
	// State returns the variables that it made for itself, always the same. Fit saves, restores and checks them as it does
	// the optimizer's. They are the caller's to destroy.
	State() []*variable.Variable
	// Reduce returns the sum of each gradient over the replicas, or an estimate of it: a mirrored value of its parameter's
	// type and shape. It is called once a step, after all micro-batches and before clipping, and may change the slices.
	//
	// Each gradient is per-device: that of the replica's own terms of the loss, over the whole batch's count or weight. So
	// their plain sum is the gradient of the batch's mean loss, whatever the sizes of the shards.
	//
	// The parameters are in the optimizer's order. They leave out those for which there is no dense gradient to add up:
	// sparse tables, per-device parameters, those that the loss does not reach, and those whose gradient had to be summed
	// on the way back: at a registered op, at a copy from another device, or at what follows from a collective.
	Reduce(s *ops.Scope, parameters []*variable.Variable, gradients []ops.Handle) []ops.Handle
}

func (job *Job) reducerState() []*variable.Variable {
	if job.Reducer == nil {
		return nil
	}
	return job.Reducer.State()
}

// chooseReducer has the next step use the job's reducer if that is due. The traces so far are checked before they are dropped.
func (r *run) chooseReducer(ctx context.Context) error {
	reduces := r.job.Reducer != nil && r.Steps >= r.job.PlainSteps
	if reduces == r.work.reduces {
		return nil
	}
	if err := r.verify(ctx); err != nil {
		return err
	}
	r.work.reduces = reduces
	r.work.resetStages()
	return nil
}

// total returns the loss and the dense gradients. Those that the reducer is to add up are still each replica's own.
func (w *work) total(s *ops.Scope, partial backprop.Partial) (loss ops.Handle, gradients []ops.Handle) {
	if w.reduces {
		return partial.Own(s)
	}
	return partial.Total(s)
}

// reduce replaces each replica's own gradients with the reducer's sums. Those could hide a NaN, so it returns a mirrored
// bool that says whether all own gradients were finite, or a zero Handle if there were none.
func (w *work) reduce(s *ops.Scope, gradients []autodiff.Rows) (finite ops.Handle) {
	if !w.reduces || s.Err() != nil {
		return ops.Handle{}
	}
	var places []int
	var parameters []*variable.Variable
	var own []ops.Handle
	for i, p := range w.job.Optimizer.Parameters() {
		if g := gradients[i]; !isSparse(g) && g.Values.Type().Kind == customdevice.PerDevice && p.Type().Kind == customdevice.Mirrored {
			places = append(places, i)
			parameters = append(parameters, p)
			own = append(own, g.Values)
		}
	}
	if len(own) == 0 {
		return ops.Handle{}
	}
	flawed := ops.Cast(s, ops.Not(s, ops.AllFinite(s, own...)), tensor.Float64)
	flawed = parallel.AllReduce(s, flawed, collective.Sum) // a sum, so that it can join the reducer's all-reduce
	sums := w.job.Reducer.Reduce(s, slices.Clone(parameters), own)
	if err := checkSums(parameters, sums); err != nil {
		return s.Fail("Reduce", err)
	}
	for i, sum := range sums {
		if parameters[i].Sharded() { // so that each replica updates only its own rows
			sum = ops.Handle((*step.Scope)(s).Split(step.Handle(sum)))
		}
		gradients[places[i]].Values = sum
	}
	return ops.Equal(s, flawed, ops.Scalar(s, flawed, 0))
}

func checkSums(parameters []*variable.Variable, sums []ops.Handle) error {
	if len(sums) != len(parameters) {
		return invalid.Argument("the Reducer returned %d sums for the gradients of %q; return one for each", len(sums), namesOf(parameters))
	}
	for i, p := range parameters {
		switch sum := sums[i]; {
		case sum.IsZero():
			return invalid.Argument("the Reducer returned no sum for parameter %q; return one for each gradient", p.Name())
		case sum.Err() != nil:
			return invalid.Argument("the Reducer's sum for parameter %q cannot be used: %w", p.Name(), sum.Err())
		case sum.Type().Kind != customdevice.Mirrored:
			return invalid.Argument("the Reducer's sum for parameter %q is per-device; add it up, as with parallel.AllReduceAll", p.Name())
		case !sum.Type().Fits(p.Type()):
			return invalid.Argument("parameter %q is %v, but the Reducer's sum for it is %v; cast or reshape it", p.Name(), p.Type(), sum.Type())
		}
	}
	return nil
}

func namesOf(variables []*variable.Variable) (names []string) {
	for _, v := range variables {
		names = append(names, v.Name())
	}
	return names
}
