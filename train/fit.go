package train

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/internal/invalid"
	jobs "github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/txn"
	"github.com/lockstep/lockstep/variable"
)

// Fit trains, and returns how far it came. After an error the variables are as the last good step left them.
// A loss or gradient that is not finite is such an error, with the code OutOfRange. So is an update that overflows
// a parameter or the optimizer's state, which is looked for before each save and at the end. The variables then keep
// what overflowed, and the checkpoints are from before it.
//
// A job that has an Average or keeps its best weights gives those to the variables once it has finished and saved. Its checkpoints
// have them beside the last step's, from which it goes on if it is made longer.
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
	defer r.destroyCopies(ctx)
	if err := r.makeCopies(steady(ctx, job.Device)); err != nil {
		return Progress{}, err
	}
	r.work.averages = r.average
	if job.Checkpoints != nil {
		unlock, err := job.Checkpoints.Lock(steady(ctx, job.Device), r.saved)
		if err != nil {
			return Progress{}, err
		}
		defer unlock()
		defer r.abandonSave(ctx)
	}
	if _, err := r.resume(steady(ctx, job.Device)); err != nil {
		return r.Progress, err
	}
	defer r.notify(ctx, Ended)
	err := r.startMonitors(ctx)
	for err == nil {
		err = r.finish(ctx)
		if !errors.Is(err, ErrStateLost) {
			break
		}
		err = r.rewind(ctx, err)
	}
	return r.Progress, err
}

// finish trains until the job ends or is interrupted, and saves that.
func (r *run) finish(ctx context.Context) (err error) {
	r.interrupted, r.lastIsBest = false, false
	if r.validationIsDue() && !r.done() { // the last run ended between a step and its validation
		err = r.validate(ctx)
	}
	for midway := r.Steps > 0; err == nil && !r.done(); midway = false {
		err = r.epoch(ctx, midway)
	}
	if err == nil || errors.Is(err, ErrStop) {
		err = r.settle(ctx)
	}
	if !r.interrupted || r.job.Checkpoints == nil || r.Steps == 0 {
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

// A run is one call of Fit.
type run struct {
	Progress
	job         Job
	cursor      dataset.Cursor
	saved       []*variable.Variable // in checkpoints; the best weights come last
	isSaved     map[*txn.Cell]bool
	interrupted bool // the context of some process has ended, and the last step and its AfterStep are whole
	begun       bool // the run has come to a step of its own
	savedAt     int
	savedResult string                           // the resultSuffix of that checkpoint
	unsaved     bool                             // there has been a validation since the last save, even if no step
	background  *backgroundSave                  // or nil
	losses      losses                           // of state, with machines
	nonFinite   map[*variable.Variable]nonFinite // before the run's first step
	work        *work
	taken       int // steps, in this run

	plateau       plateau
	average, best copies // nil unless the job has them
	averaged      int    // the steps in the average
	lastIsBest    bool   // the validation at the job's end has found the last weights the best

	watchers   []watcher
	epochSteps int           // or 0 if they are not known
	stepTime   time.Duration // of the last step
}

func newRun(job Job) *run {
	r := &run{job: job, saved: slices.Concat(job.Variables, job.Optimizer.Parameters(), job.Optimizer.State(), job.reducerState())}
	r.plateau.RateFactor = 1
	r.work = newWork(&r.job)
	return r
}

func (r *run) logger() *slog.Logger { return cmp.Or(r.job.Logger, slog.Default()) }

func (r *run) done() bool {
	return r.OutOfPatience || r.job.Steps > 0 && r.Steps >= r.job.Steps || r.job.Epochs > 0 && r.cursor.Epoch >= r.job.Epochs
}

// epoch goes on to the end of the cursor's epoch, or of the job. One that is resumed midway may have nothing left.
func (r *run) epoch(ctx context.Context, midway bool) error {
	before, stepCtx := r.Steps, steady(ctx, r.job.Device)
	// A process that ends the job interrupts the others' sources, which may have no further batch for a long time.
	sourceCtx, alarm := jobs.Of(r.job.Device).NewAlarm(ctx)
	defer alarm.Close()
	began := time.Now()
	for batch, err := range epochOf(sourceCtx, r.job.Device, jobs.GoingOn, r.job.Data, r.cursor) {
		if end, ok := errors.AsType[ending](err); ok {
			return end.error
		}
		r.interrupted = interrupts(err)
		if err == nil {
			err = r.advance(ctx, batch)
			r.interrupted = cancellation.Only(stepCtx, err) || errors.As(err, new(interruption))
		}
		if err != nil {
			return fmt.Errorf("step %d: %w", r.Steps+1, err)
		}
		r.stepTime = time.Since(began)
		r.notify(ctx, Stepped)
		if err := r.afterStep(ctx, alarm); err != nil || r.done() {
			return err
		}
		began = time.Now()
	}
	if r.Steps == before && !midway {
		return invalid.Argument("epoch %d has no batches; give the job some data", r.cursor.Epoch+1)
	}
	if r.job.Validation.Every == 0 && r.isUnvalidated() {
		if err := r.validate(ctx); err != nil {
			return err
		}
	}
	r.cursor = dataset.Cursor{Epoch: r.cursor.Epoch + 1}
	return nil
}

// advance takes one step. What comes before the first is left until here, so that a job that has finished needs no more
// than to read its checkpoint.
func (r *run) advance(jobCtx context.Context, batch batch) error {
	if !r.begun {
		if err := r.begin(jobCtx); err != nil {
			return err
		}
	}
	ctx := steady(jobCtx, r.job.Device)
	if err := r.chooseReducer(ctx); err != nil {
		return err
	}
	return r.retry(ctx, func() error { return r.step(ctx, batch) })
}

func (r *run) begin(jobCtx context.Context) (err error) {
	ctx := steady(jobCtx, r.job.Device)
	if err := r.checkWritable(ctx); err != nil {
		return err
	}
	if err := r.retry(ctx, func() error { return r.tryValidation(jobCtx) }); err != nil {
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
	stepped := r.saved[:len(r.saved)-len(r.best)] // the best weights change between steps, and have had lines of their own
	return r.retry(ctx, func() error { return variable.WriteDigests(ctx, r.job.Digests, r.Steps, stepped) })
}

// afterStep calls the hook, and validates and saves if those are due. A hook that fails may have done half its work, so its error
// is never an interruption.
func (r *run) afterStep(jobCtx context.Context, alarm *jobs.Alarm) (err error) {
	ctx := steady(jobCtx, r.job.Device)
	if r.job.AfterStep != nil {
		err = r.retry(ctx, func() error { return r.job.AfterStep(r.clone()) })
	}
	if (err == nil || errors.Is(err, ErrStop)) && r.background.hasEnded() {
		err = cmp.Or(r.awaitSave(ctx), err)
	}
	every := r.job.CheckpointEvery
	saves := every > 0 && r.Steps%every == 0
	if err == nil && !saves && !r.validationIsDue() && !r.done() && r.job.Digests == nil { // the next batch brings the news of the other processes
		return nil
	}
	if err != nil {
		alarm.Raise()
	}
	err = conclude(ctx, jobs.Processes(r.job.Device), err)
	if err == nil || errors.Is(err, ErrStop) {
		err = cmp.Or(r.writeDigests(ctx), err)
	}
	if err == nil && r.validationIsDue() {
		err = r.validate(jobCtx)
	}
	savedLater := r.done() && r.best != nil // by settle, once the best weights are known
	if err == nil && saves && !savedLater {
		err = r.save(ctx, r.job.SaveInBackground)
		r.interrupted = cancellation.Only(ctx, err)
	}
	return err
}
