// Package train has optimizers, and a data-parallel training loop.
//
// The loop is a convenience, and you can write your own. Each of its steps is, in short:
//
//	s = s.In(ops.Training) // in an ops.Run with ops.WithSeed(seed, step)
//	tape := autodiff.Record(s)
//	loss := parallel.Mean(s, losses(s, parallel.Shard(s, inputs), parallel.Shard(s, labels)))
//	optimizer.Update(s, autodiff.Gradients(tape, loss, optimizer.Parameters()...), rate)
package train

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	jobs "github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/txn"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// A Measure gives a number for each example, such as its loss, from the sharded fields of a batch. It may give
// several for each, as for the tokens of a text. It must not reduce over the examples: that is done for it.
type Measure func(s *ops.Scope, fields []ops.Handle) ops.Handle

// A WeightedMeasure is a [Measure] whose mean is over weights, as when some tokens are padding.
type WeightedMeasure func(s *ops.Scope, fields []ops.Handle) nn.Weighted

// A Job says what [Fit] is to do. Set at least one of Epochs and Steps; the job ends at whichever comes first.
type Job struct {
	Data      dataset.Source
	Loss      Measure // its mean over the whole batch is minimized
	Optimizer Optimizer
	Schedule  Schedule
	Epochs    int
	Steps     int
	Seed      uint64 // of the random values that the model draws

	// WeightedLoss takes the place of Loss, and all that is said of that holds for it. Its mean has one denominator, over
	// all replicas and micro-batches. A batch with no weight at all has a loss and a gradient of 0, which the optimizer
	// takes like any other: momentum and weight decay go on.
	WeightedLoss WeightedMeasure

	// The rest are optional.

	// Device is where the steps run. The default is that of the optimizer's first parameter.
	Device customdevice.Device

	// MicroBatch is the most examples that the replicas together work on at a time. A larger batch is done in
	// even parts, to the same result unless the model has batch normalization. Loss sees one part at a time, so it is
	// refused if its values or its metrics depend on a sum, maximum or the like over the examples, or on their
	// count by parallel.Rows. A mean that is only added to them is not refused, since it gives the same result.
	MicroBatch int
	// AllowPartStatistics says that those are meant to span only the part, as batch normalization's do.
	AllowPartStatistics bool
	// Sparse gives a row-sparse gradient to each parameter that is only looked up, as an embedding's table is. A step then
	// exchanges and changes only the rows that it has used: see [SparseOptimizer].
	Sparse bool
	// Reducer adds up the replicas' dense gradients in place of the plain all-reduce, as [BFloat16Reducer] and
	// [NewPowerSGD] do with fewer bytes. The loss and the metrics are always summed plainly.
	Reducer Reducer
	// PlainSteps is how many of the job's first steps do without the Reducer, since those may suffer most from compression.
	PlainSteps int
	// MaxGradientNorm has the whole batch's gradient clipped, by [ClipNorm].
	MaxGradientNorm float64
	// SkipNonFinite has a step whose loss or gradient is not finite change nothing, where it would end the job.
	// It still counts as a step, and so advances the schedule.
	SkipNonFinite bool
	// AllowNonFiniteWeights lets the optimizer's parameters and state be saved, and the job succeed, with more
	// infinities and NaNs than they began with. Other variables may always hold those.
	AllowNonFiniteWeights bool
	// Eager has each step call Loss and issue its ops one by one. Without it steps are traced, as in package function,
	// and give the same bits sooner. So Loss must not depend on Go values that change. The job looks for that from time
	// to time, and before it saves or ends. It turns to eager steps by itself if it finds that at once, or if Loss
	// cannot be traced.
	Eager bool
	// AfterStep is called after each step, before any checkpoint of it. An error from it ends the job: as if it had
	// finished for [ErrStop], and otherwise with nothing more saved, even if it is the context's error. A job that
	// was stopped trains on from its checkpoint when it is run again.
	AfterStep func(Progress) error

	// Digests gets a line from [variable.WriteDigests] for the state at which a run begins, and after each step and its
	// AfterStep. That reads all that a checkpoint would hold. Only the first process writes, but all must set it.
	Digests io.Writer

	// Logger is told when a lost machine is made up for, and when Sparse has no effect. The default is [slog.Default].
	Logger *slog.Logger

	// Checkpoints is where the job resumes from, if there is a checkpoint. It saves one every CheckpointEvery steps, if
	// that is set, and when it finishes or its context ends. A second job is refused while this one has them.
	Checkpoints     *variable.Checkpoints
	CheckpointEvery int
	// SaveInBackground has the steps go on while those periodic checkpoints are written, for up to twice the variables' memory.
	// A save that fails ends the job at a later step.
	SaveInBackground bool
	// Variables are saved besides the optimizer's and the reducer's. Give all that nn.Build returned.
	Variables []*variable.Variable
	// Settings are saved too, and must be the same when the job resumes, and in all its processes.
	// Give whatever would make it another job.
	Settings map[string]string
}

// ErrStop is what a job's AfterStep returns to end it early.
var ErrStop = errors.New("the job was stopped early")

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
	Weight       float64            // the loss's denominator, if the job has a WeightedLoss
	GradientNorm float64            // before clipping, if the job clips
	Metrics      map[string]float64 // from [Report] and [ReportWeighted]
}

// Fit trains, and returns how far it came. After an error the variables are as the last good step left them.
// A loss or gradient that is not finite is such an error, with the code OutOfRange. So is an update that overflows
// a parameter or the optimizer's state, which is looked for before each save and at the end. The variables then keep
// what overflowed, and the checkpoints are from before it.
//
// If a machine is lost, it does as [Retry] does. If state was lost with it, it goes back to the last checkpoint.
func Fit(ctx context.Context, job Job) (Progress, error) {
	if err := job.check(ctx); err != nil {
		return Progress{}, err
	}
	r := newRun(job)
	if err := job.agreeOnSettings(ctx); err != nil {
		return Progress{}, err
	}
	if job.Checkpoints != nil {
		unlock, err := job.Checkpoints.Lock(steady(ctx, job.Device), r.saved)
		if err != nil {
			return Progress{}, err
		}
		defer unlock()
		defer r.abandonSave(ctx)
	}
	_, err := r.resume(steady(ctx, job.Device))
	for err == nil {
		if err = r.finish(ctx); !errors.Is(err, ErrStateLost) {
			break
		}
		err = r.rewind(ctx, err)
	}
	return r.Progress, err
}

// finish trains until the job ends or is interrupted, and saves that.
func (r *run) finish(ctx context.Context) (err error) {
	r.interrupted = false
	for midway := r.Steps > 0; err == nil && !r.done(); midway = false {
		err = r.epoch(ctx, midway)
	}
	switch {
	case err == nil || errors.Is(err, ErrStop):
		return r.saveLast(ctx)
	case !r.interrupted || r.job.Checkpoints == nil || r.Steps == 0:
		return err
	}
	if saveErr := r.saveLast(ctx); saveErr != nil {
		return saveErr
	}
	return cancellation.Saved{Err: fmt.Errorf("%w; step %d is saved, and the job resumes from there", err, r.Steps)}
}

// saveLast saves at a step that may not have known that it was the last, and so has not checked its traces.
func (r *run) saveLast(ctx context.Context) error {
	ctx = context.WithoutCancel(ctx)
	if err := r.verify(ctx); err != nil {
		return fmt.Errorf("step %d: %w", r.Steps, err)
	}
	return r.save(ctx, false)
}

func (job *Job) check(ctx context.Context) error {
	switch {
	case ctx == nil:
		return invalid.Argument("a job needs a context")
	case job.Data == nil:
		return invalid.Argument("the job has no Data; make some with dataset.NewTable")
	case job.Loss == nil && job.WeightedLoss == nil:
		return invalid.Argument("the job has no Loss; give a function that returns each example's")
	case job.Loss != nil && job.WeightedLoss != nil:
		return invalid.Argument("the job has both a Loss and a WeightedLoss; give one")
	case job.Optimizer == nil || len(job.Optimizer.Parameters()) == 0:
		return invalid.Argument("the job has no Optimizer, or that has no parameters; make one with train.NewSGD")
	case job.Schedule == nil:
		return invalid.Argument("the job has no Schedule; give one such as train.Constant(0.01)")
	case job.Epochs < 0 || job.Steps < 0 || job.Epochs == 0 && job.Steps == 0:
		return invalid.Argument("a job needs a positive number of Epochs or of Steps, not %d and %d", job.Epochs, job.Steps)
	case job.MicroBatch < 0 || job.CheckpointEvery < 0 || !(job.MaxGradientNorm >= 0):
		return invalid.Argument("MicroBatch is %d, CheckpointEvery %d and MaxGradientNorm %v; none may be negative", job.MicroBatch, job.CheckpointEvery, job.MaxGradientNorm)
	case job.PlainSteps < 0:
		return invalid.Argument("PlainSteps is %d; it must be 0 or more", job.PlainSteps)
	case slices.Contains(job.reducerState(), nil):
		return invalid.Argument("the Reducer's State has a nil variable; list only those that it has made")
	case job.CheckpointEvery > 0 && job.Checkpoints == nil:
		return invalid.Argument("CheckpointEvery is set, but there is nowhere to save; set Checkpoints")
	}
	first := job.Optimizer.Parameters()[0]
	if job.Device = cmp.Or(job.Device, first.Device()); job.Device != first.Device() && driver.Widths(job.Device) != nil {
		return invalid.Argument("parameter %q is not on the job's Device; build the model on that very device, after wrapping it", first.Name())
	}
	return nil
}

// A run is one call of Fit.
type run struct {
	Progress
	job         Job
	cursor      dataset.Cursor
	saved       []*variable.Variable // in checkpoints
	isSaved     map[*txn.Cell]bool
	interrupted bool // the context of some process has ended, and the last step and its AfterStep are whole
	begun       bool // the run has come to a step of its own
	savedAt     int
	background  *backgroundSave                  // or nil
	losses      losses                           // of state, with machines
	nonFinite   map[*variable.Variable]nonFinite // before the run's first step
	work        *work
	taken       int // steps, in this run
}

func newRun(job Job) *run {
	r := &run{job: job, saved: slices.Concat(job.Variables, job.Optimizer.Parameters(), job.Optimizer.State(), job.reducerState())}
	r.work = newWork(&r.job)
	return r
}

func (r *run) logger() *slog.Logger { return cmp.Or(r.job.Logger, slog.Default()) }

func (r *run) done() bool {
	return r.job.Steps > 0 && r.Steps >= r.job.Steps || r.job.Epochs > 0 && r.cursor.Epoch >= r.job.Epochs
}

// epoch goes on to the end of the cursor's epoch, or of the job. One that is resumed midway may have nothing left.
func (r *run) epoch(ctx context.Context, midway bool) error {
	before, stepCtx := r.Steps, steady(ctx, r.job.Device)
	// A process that ends the job interrupts the others' sources, which may have no further batch for a long time.
	sourceCtx, alarm := jobs.Of(r.job.Device).NewAlarm(ctx)
	defer alarm.Close()
	for batch, err := range epochOf(sourceCtx, r.job.Device, jobs.GoingOn, r.job.Data, r.cursor) {
		if end, ok := errors.AsType[ending](err); ok {
			return end.error
		}
		_, alone := errors.AsType[outOfTouch](err)
		code := tensor.CodeOf(err)
		r.interrupted = !alone && (code == tensor.Canceled || code == tensor.DeadlineExceeded)
		if err == nil {
			err = r.advance(stepCtx, batch)
			r.interrupted = cancellation.Only(stepCtx, err)
		}
		if err != nil {
			return fmt.Errorf("step %d: %w", r.Steps+1, err)
		}
		if err := r.afterStep(stepCtx, alarm); err != nil || r.done() {
			return err
		}
	}
	if r.Steps == before && !midway {
		return invalid.Argument("epoch %d has no batches; give the job some data", r.cursor.Epoch+1)
	}
	r.cursor = dataset.Cursor{Epoch: r.cursor.Epoch + 1}
	return nil
}

// advance takes one step. What comes before the first is left until here, so that a job that has finished needs no more
// than to read its checkpoint.
func (r *run) advance(ctx context.Context, batch batch) error {
	if !r.begun {
		if err := r.begin(ctx); err != nil {
			return err
		}
	}
	if err := r.chooseReducer(ctx); err != nil {
		return err
	}
	return r.retry(ctx, func() error { return r.step(ctx, batch) })
}

func (r *run) begin(ctx context.Context) (err error) {
	if err := r.checkWritable(ctx); err != nil {
		return err
	}
	if err := r.writeDigests(ctx); err != nil {
		return err
	}
	r.nonFinite, err = r.countNonFinite(ctx)
	r.begun = err == nil
	return err
}

// writeDigests goes on if ctx has ended, so that a step which is saved has its line.
func (r *run) writeDigests(ctx context.Context) error {
	if r.job.Digests == nil {
		return nil
	}
	ctx = context.WithoutCancel(ctx)
	return r.retry(ctx, func() error { return variable.WriteDigests(ctx, r.job.Digests, r.Steps, r.saved) })
}

// afterStep calls the hook, and saves if that is due. A hook that fails may have done half its work, so its error is
// never an interruption.
func (r *run) afterStep(ctx context.Context, alarm *jobs.Alarm) (err error) {
	if r.job.AfterStep != nil {
		err = r.retry(ctx, func() error { return r.job.AfterStep(r.Progress) })
	}
	if (err == nil || errors.Is(err, ErrStop)) && r.background.hasEnded() {
		err = cmp.Or(r.awaitSave(ctx), err)
	}
	every := r.job.CheckpointEvery
	saves := every > 0 && r.Steps%every == 0
	if err == nil && !saves && !r.done() && r.job.Digests == nil { // the next batch brings the news of the other processes
		return nil
	}
	if err != nil {
		alarm.Raise()
	}
	err = conclude(ctx, jobs.Processes(r.job.Device), err)
	if err == nil || errors.Is(err, ErrStop) {
		err = cmp.Or(r.writeDigests(ctx), err)
	}
	if err == nil && saves {
		err = r.save(ctx, r.job.SaveInBackground)
		r.interrupted = cancellation.Only(ctx, err)
	}
	return err
}
