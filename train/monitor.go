package train

import (
	"context"
	"fmt"
	"slices"
	"time"

	jobs "github.com/lockstep/lockstep/internal/job"
)

// A Monitor is told how a job goes, to show or record that. Packages train/progress and train/tensorboard have one each.
//
// [Fit] calls it on its own goroutine, and only in the job's first process, so it must run no steps. An error for [Started]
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
	// Started comes first, and again whenever the job goes back to a checkpoint. It takes back all that this run or an earlier one has
	// told of the steps after Steps, and of the validations after Validation.Step.
	Started EventKind = iota + 1
	// Stepped follows each step.
	Stepped
	// Validated follows each validation.
	Validated
	// Saving comes before each checkpoint. What has been told so far will not be told again after a resume, so it must be made durable.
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
	e := Event{Kind: kind, Progress: r.Progress, PlannedSteps: r.job.Steps, StepTime: r.stepTime}
	if data, ok := r.job.Data.(interface{ Batches() int }); ok {
		e.EpochSteps = data.Batches()
	}
	if e.EpochSteps > 0 && r.job.Epochs > 0 {
		if all := r.job.Epochs * e.EpochSteps; all/e.EpochSteps == r.job.Epochs && (e.PlannedSteps == 0 || all < e.PlannedSteps) {
			e.PlannedSteps = all
		}
	}
	return e
}

// startMonitors fails in all processes if it does in the first.
func (r *run) startMonitors(ctx context.Context) (err error) {
	processes := jobs.Processes(r.job.Device)
	for _, monitor := range slices.DeleteFunc(slices.Clone(r.job.Monitors), func(m Monitor) bool { return m == nil || !jobs.IsFirst(processes) }) {
		r.watchers = append(r.watchers, watcher{monitor: monitor})
		if err = monitor(r.event(Started)); err != nil {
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
