package train

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/txn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// What follows a variable's name in that of its copy. These are part of the checkpoint format.
const (
	averageSuffix = ".average"
	wideSuffix    = ".average_float32"
	bestSuffix    = ".best"
)

// A copyOf is a variable that a run keeps beside one of the model's.
type copyOf struct {
	original, copy *variable.Variable
	// wide is nil except in the average of a 16-bit variable. It is that average in float32, since most updates are too small to
	// change 16 bits. The copy is its rounded value.
	wide *variable.Variable
}

// copies are the best weights, or the average. A run makes and destroys them, and its checkpoints hold them.
type copies []copyOf

func (c copies) replaceOriginals(s *ops.Scope) {
	for _, pair := range c {
		pair.original.Assign(s, pair.copy.Read(s))
	}
}

// changing returns the model's variables that training changes: the parameters, and state such as running statistics.
func (job *Job) changing() (variables []*variable.Variable) {
	seen := map[*variable.Variable]bool{nil: true}
	for _, v := range slices.Concat(job.Optimizer.State(), job.reducerState()) {
		seen[v] = true
	}
	parameters := job.Optimizer.Parameters()
	for i, v := range slices.Concat(parameters, job.Variables) {
		if !seen[v] && (i < len(parameters) || !v.Trainable() && !txn.CellOf(v).Frozen) {
			variables = append(variables, v)
		}
		seen[v] = true
	}
	return variables
}

// suffixes names the copies that the job may have.
func (job *Job) suffixes() (suffixes []string) {
	if job.Average != (Average{}) {
		suffixes = append(suffixes, averageSuffix, wideSuffix)
	}
	if job.Validation.KeepBest {
		suffixes = append(suffixes, bestSuffix)
	}
	return suffixes
}

// makeCopies leaves those that it has made for destroyCopies, also if it fails.
func (r *run) makeCopies(ctx context.Context) (err error) {
	beside := func(v *variable.Variable, suffix string, first func(*ops.Scope) ops.Handle) (made *variable.Variable) {
		if err != nil {
			return nil
		}
		err = r.retry(ctx, func() (err error) {
			made, err = newBeside(ctx, v, suffix, first)
			return err
		})
		if err == nil {
			r.saved = append(r.saved, made)
		}
		return made
	}
	changing := r.job.changing()
	for _, v := range changing {
		dtype := v.Type().DType
		if r.job.Average == (Average{}) || !dtype.IsFloat() {
			continue
		}
		average := copyOf{original: v, copy: beside(v, averageSuffix, v.Read)}
		if dtype.Size() < tensor.Float32.Size() {
			average.wide = beside(v, wideSuffix, func(s *ops.Scope) ops.Handle { return widened(s, v) })
		}
		r.average = append(r.average, average)
	}
	if r.job.Validation.KeepBest {
		for _, v := range changing {
			r.best = append(r.best, copyOf{original: v, copy: beside(v, bestSuffix, v.Read)})
		}
	}
	return err
}

func (r *run) destroyCopies(ctx context.Context) {
	for _, pair := range slices.Concat(r.average, r.best) {
		pair.copy.Destroy(ctx)
		pair.wide.Destroy(ctx)
	}
}

// keepBest copies the weights that have just been validated.
func (r *run) keepBest(ctx context.Context) error {
	if r.best == nil {
		return nil
	}
	averages := map[*variable.Variable]*variable.Variable{}
	for _, pair := range r.average {
		averages[pair.original] = pair.copy
	}
	return r.change(ctx, func(s *ops.Scope) {
		for _, pair := range r.best {
			source := pair.original
			if r.averaged > 0 && averages[source] != nil {
				source = averages[source]
			}
			pair.copy.Assign(s, source.Read(s))
		}
	})
}

// change runs a step that only moves values between variables. That is short, so it is never interrupted.
func (r *run) change(ctx context.Context, assign func(*ops.Scope)) error {
	ctx = context.WithoutCancel(ctx)
	return r.retry(ctx, func() error {
		return ops.Run(ctx, r.job.Device, func(s *ops.Scope) error {
			assign(s)
			return nil
		})
	})
}

// resultSuffix names the copies that the job would end with, or none.
func (r *run) resultSuffix() string {
	switch {
	case r.best != nil && r.Best.Step > 0 && !r.lastIsBest:
		return bestSuffix
	case r.averaged > 0:
		return averageSuffix
	}
	return ""
}
