// Package train has optimizers, and a data-parallel training loop.
//
// The loop is a convenience over public parts. Each of its steps is, in short:
//
//	s = s.In(ops.Training)
//	tape := autodiff.Record(s)
//	loss := parallel.Mean(s, losses(s, parallel.Shard(s, inputs), parallel.Shard(s, labels)))
//	optimizer.Update(s, autodiff.Gradients(tape, loss, optimizer.Parameters()...), rate)
package train

import (
	"context"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

// A Measure gives a number for each example, such as its loss, from the sharded fields of a batch. It may give
// several for each, as for the tokens of a text. It must not reduce over the examples: that is done for it.
type Measure func(s *ops.Scope, fields []ops.Handle) ops.Handle

// A Job says what [Fit] is to do. Set at least one of Epochs and Steps; the job ends at whichever comes first.
type Job struct {
	Device    customdevice.Device
	Data      dataset.Source
	Loss      Measure // its mean over the whole batch is minimized
	Optimizer Optimizer
	Schedule  Schedule
	Epochs    int
	Steps     int
	Seed      uint64 // of the random values that the model draws

	// The rest are optional.

	// MicroBatch is the most examples that the replicas together work on at a time. A larger batch is done in parts,
	// to the same result unless the model has batch normalization.
	MicroBatch int
	// MaxGradientNorm has the whole batch's gradient clipped, by [ClipNorm].
	MaxGradientNorm float64
	// SkipNonFinite has a step whose loss or gradient is not finite change nothing, where it would end the job.
	SkipNonFinite bool
	// AfterStep is called after each step. An error from it ends the job, with a checkpoint.
	AfterStep func(Progress) error

	// Checkpoints is where the job resumes from, if there is a checkpoint. It saves one every CheckpointEvery steps, if
	// that is set, and when it finishes or its context ends.
	Checkpoints     *variable.Checkpoints
	CheckpointEvery int
	// Variables are saved besides the optimizer's. Give all that nn.Build returned.
	Variables []*variable.Variable
	// Settings are saved too, and must be the same when the job resumes. Give whatever would make it another job.
	Settings map[string]string
}

// Progress says how far a job has come, counting the runs that it has resumed.
type Progress struct {
	Steps     int // done so far
	Skipped   int // of those, as not finite
	ResumedAt int // of those, before this run
	Examples  int // seen so far

	// These are of the last step.
	Epoch        int // from 0
	BatchSize    int
	Loss         float64            // before the update
	GradientNorm float64            // before clipping, if the job clips
	Metrics      map[string]float64 // from [Report]
}

// Fit trains, and returns how far it came. After an error the variables are as the last good step left them.
// A loss or gradient that is not finite is such an error, with the code OutOfRange.
func Fit(ctx context.Context, job Job) (Progress, error) {
	if err := job.check(ctx); err != nil {
		return Progress{}, err
	}
	r := newRun(job)
	if err := r.resume(ctx); err != nil {
		return r.Progress, err
	}
	stopped, err := r.loop(ctx)
	if err == nil || stopped || ctx.Err() != nil {
		if saveErr := r.save(context.WithoutCancel(ctx)); saveErr != nil {
			return r.Progress, saveErr
		}
	}
	return r.Progress, err
}

func (job *Job) check(ctx context.Context) error {
	switch {
	case ctx == nil || job.Device == nil || job.Data == nil || job.Loss == nil || job.Optimizer == nil || job.Schedule == nil:
		return invalid("a job needs a context, a Device, Data, a Loss, an Optimizer and a Schedule")
	case job.Epochs < 0 || job.Steps < 0 || job.Epochs == 0 && job.Steps == 0:
		return invalid("a job needs a positive number of Epochs or of Steps, not %d and %d", job.Epochs, job.Steps)
	case job.MicroBatch < 0 || job.CheckpointEvery < 0 || !(job.MaxGradientNorm >= 0):
		return invalid("MicroBatch is %d, CheckpointEvery %d and MaxGradientNorm %v; none may be negative", job.MicroBatch, job.CheckpointEvery, job.MaxGradientNorm)
	case job.CheckpointEvery > 0 && job.Checkpoints == nil:
		return invalid("CheckpointEvery is set, but there is nowhere to save; set Checkpoints")
	}
	return nil
}

// A run is one call of Fit.
type run struct {
	Progress
	job     Job
	cursor  dataset.Cursor
	saved   []*variable.Variable // in checkpoints
	isSaved map[*variable.Variable]bool
	savedAt int
	metrics metrics
}

func newRun(job Job) *run {
	return &run{job: job, saved: slices.Concat(job.Variables, job.Optimizer.Parameters(), job.Optimizer.State())}
}

func (r *run) done() bool {
	return r.job.Steps > 0 && r.Steps >= r.job.Steps || r.job.Epochs > 0 && r.cursor.Epoch >= r.job.Epochs
}

// loop also reports whether its error came from the hook.
func (r *run) loop(ctx context.Context) (stopped bool, err error) {
	for !r.done() {
		empty := r.cursor.Examples == 0
		for batch, err := range r.job.Data.Epoch(ctx, r.cursor) {
			if empty = false; err == nil {
				err = r.step(ctx, batch)
			}
			if err != nil {
				return false, fmt.Errorf("step %d: %w", r.Steps+1, err)
			}
			if every := r.job.CheckpointEvery; every > 0 && r.Steps%every == 0 {
				if err := r.save(ctx); err != nil {
					return false, err
				}
			}
			if r.job.AfterStep != nil {
				err = r.job.AfterStep(r.Progress)
			}
			if err != nil || r.done() {
				return true, err
			}
		}
		if empty {
			return false, invalid("epoch %d has no batches; give the job some data", r.cursor.Epoch+1)
		}
		r.cursor = dataset.Cursor{Epoch: r.cursor.Epoch + 1}
	}
	return false, nil
}
