package train

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	jobs "github.com/lockstep/lockstep/internal/job"
)

// A Monitor is told how a job goes, to show or record that. Packages train/progress and train/tensorboard have one each.
//
// [Fit] waits for each call. Only the job's first process makes them, so a monitor must run no steps. An error for the first [Started]
// refuses the job. A later one is no reason to lose the training: it is logged, and the monitor then gets only [Ended].
type Monitor func(Event) error

// An Event is something that has happened in a job, with the job's progress at that moment.
type Event struct {
	Kind EventKind
	Progress

	// PlannedSteps is the most steps that the job will take, and EpochSteps those of an epoch. Each is 0 if it is not known. The
	// length of an epoch is known if the job's Data has a method Batches() int, as a dataset.Table does.
	PlannedSteps, EpochSteps int
	// StepTime is how long the last step took, with the wait for its batch, and without AfterStep, validations and checkpoints.
	StepTime time.Duration
}

// An EventKind says what has happened. Later releases may add kinds, so a monitor passes over those that it does not know.
type EventKind int

const (
	// Started comes first, and again whenever the job goes back to a checkpoint. A monitor that keeps a record must then drop the
	// steps after Steps and the validations after Validation.Step, since the job will repeat them.
	Started EventKind = iota + 1
	// Stepped follows each step.
	Stepped
	// Validated follows each validation.
	Validated
	// Saving comes before each checkpoint. A resumed job does not repeat the events so far, so a monitor must make its record durable.
	Saving
	// Ended comes last, however the run ends.
	Ended
)

// A watcher is a monitor of a run.
type watcher struct {
	monitor Monitor
	failed  bool
}

func (r *run) event(kind EventKind) Event {
	e := Event{Kind: kind, Progress: r.clone(), PlannedSteps: r.job.Steps, EpochSteps: r.epochSteps, StepTime: r.stepTime}
	if e.EpochSteps == 0 || r.job.Epochs == 0 || r.job.Epochs > math.MaxInt/e.EpochSteps {
		return e
	}
	all := r.job.Epochs * e.EpochSteps
	e.PlannedSteps = min(all, cmp.Or(r.job.Steps, all))
	return e
}

// countEpochSteps returns 0 if they are not known. Where each process has its own data, an epoch lasts until the longest has ended.
func (job *Job) countEpochSteps(ctx context.Context) (int, error) {
	const unknown = -1
	own := unknown
	if data, ok := job.Data.(interface{ Batches() int }); ok {
		own = data.Batches()
	}
	all, err := jobs.Gather(ctx, jobs.Processes(job.Device), jobs.Monitors, own, nil)
	if err != nil || slices.Min(all) < 0 {
		return 0, err
	}
	return slices.Max(all), nil
}

// startMonitors fails in all processes if it does in the first.
func (r *run) startMonitors(ctx context.Context) (err error) {
	r.epochSteps, err = r.job.countEpochSteps(ctx)
	if err != nil {
		return err
	}
	processes := jobs.Processes(r.job.Device)
	for _, monitor := range r.job.Monitors {
		if monitor == nil || !jobs.IsFirst(processes) {
			continue
		}
		r.watchers = append(r.watchers, watcher{monitor: monitor})
		err = monitor(r.event(Started))
		if err != nil {
			err = fmt.Errorf("starting a monitor: %w", err)
			break
		}
	}
	return jobs.Agree(ctx, processes, jobs.Monitors, "", err)
}

func (r *run) notify(ctx context.Context, kind EventKind) {
	for i, w := range r.watchers {
		if w.failed && kind != Ended {
			continue
		}
		if err := w.monitor(r.event(kind)); err != nil && !w.failed {
			r.watchers[i].failed = true
			r.logger().WarnContext(ctx, "a monitor has failed, and gets no more of the job", "step", r.Steps, "cause", err)
		}
	}
}
