package train

import (
	"context"
	"errors"

	"github.com/lockstep/lockstep/internal/invalid"
	jobs "github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/internal/txn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// save checks the weights, and writes a checkpoint if the job has any.
func (r *run) save(ctx context.Context, inBackground bool) error {
	if r.job.SaveInBackground { // the last may have failed in only some processes
		if err := jobs.Agree(ctx, jobs.Processes(r.job.Device), jobs.Saved, "", r.awaitSave(ctx)); err != nil {
			return err
		}
	}
	stepped := r.Steps != r.savedAt
	if stepped {
		if err := r.checkOverflow(ctx); err != nil {
			return err
		}
	}
	if r.job.Checkpoints == nil || !stepped && !r.unsaved && r.savedResult == r.resultSuffix() {
		return nil
	}
	r.notify(ctx, Saving)
	if inBackground {
		return r.startSave(ctx)
	}
	return r.write(ctx)
}

// checkWritable asks a store that refuses the test file for a checkpoint, since it may take nothing else.
func (r *run) checkWritable(ctx context.Context) error {
	if r.job.Checkpoints == nil {
		return nil
	}
	err := r.job.Checkpoints.CheckWritable(ctx, r.saved)
	if errors.Is(err, tensor.DeadlineExceeded) { // which is no refusal, and may not have struck the other processes
		return err
	}
	if err == nil || r.write(ctx) == nil {
		return nil
	}
	return err
}

func (r *run) write(ctx context.Context) error {
	metadata, err := r.metadata(ctx)
	if err == nil {
		err = r.retry(ctx, func() error { return r.job.Checkpoints.Save(ctx, r.Steps, r.saved, metadata) })
	}
	if err == nil {
		r.savedAt, r.savedResult, r.unsaved = r.Steps, r.resultSuffix(), false
	}
	return err
}

// checkAllSaved refuses a step that changes a variable which a resumed job would have lost.
func (r *run) checkAllSaved(s *ops.Scope) error {
	if r.job.Checkpoints == nil {
		return nil
	}
	if r.isSaved == nil {
		r.isSaved = map[*txn.Cell]bool{}
		for _, v := range r.saved {
			r.isSaved[txn.CellOf(v)] = true
		}
	}
	assigned, _ := txn.Assignments((*step.Scope)(s))
	for _, cell := range assigned {
		if !r.isSaved[cell] {
			return invalid.Argument("the step changes variable %q, which checkpoints would lack; add it to the job's Variables", cell.Name)
		}
	}
	return nil
}
