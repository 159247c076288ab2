package train

import (
	"context"
	"errors"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/invalid"
	jobs "github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/tensor"
)

// Between two steps, the processes of a job meet once. One that goes on offers its next batch, and one whose AfterStep has
// stopped or failed offers that news instead.

// An ending is why a job goes no further after a step: ErrStop, or a failure.
type ending struct{ error }

func (e ending) Unwrap() error { return e.error }

// An outOfTouch is a meeting that has failed here, and perhaps not in the other processes. So none can follow it, not even to save.
type outOfTouch struct{ error }

func (o outOfTouch) Unwrap() error { return o.error }

// interrupts reports whether an error from epochOf says only that some process's context has ended, and all have heard so.
func interrupts(err error) bool {
	_, alone := errors.AsType[outOfTouch](err)
	code := tensor.CodeOf(err)
	return !alone && (code == tensor.Canceled || code == tensor.DeadlineExceeded)
}

// mayBeOutOfTouch reports whether the job's other processes may not have met with the same error.
func (r *run) mayBeOutOfTouch(err error) bool {
	lost := errors.As(err, new(outOfTouch)) || mayBeALoss(err) || errors.Is(err, tensor.DeadlineExceeded)
	return lost && jobs.Processes(r.job.Device) != nil
}

// conclude is that meeting for a process which has no batch to offer. It returns why the job ends, or nil.
func conclude(ctx context.Context, processes *collective.Comm, own error) error {
	o := offer{Stops: errors.Is(own, ErrStop), Pauses: own == nil}
	if own != nil && !o.Stops {
		o.Code, o.Failure = tensor.CodeOf(own), own.Error()
	}
	offers, err := jobs.Tally(ctx, processes, jobs.GoingOn, o, nil)
	switch {
	case o.Code != 0:
		return own
	case offers == nil:
		return err
	}
	return endOf(offers)
}

// endOf returns the first failure among the offers, or else ErrStop if one stops. Processes must pause together.
func endOf(offers []offer) error {
	for process, o := range offers {
		if o.Code != 0 {
			return tensor.Errorf(o.Code, "process %d: %s", process, o.Failure)
		}
	}
	if slices.ContainsFunc(offers, func(o offer) bool { return o.Stops }) {
		return ErrStop
	}
	pauses, goesOn := slices.IndexFunc(offers, func(o offer) bool { return o.Pauses }), slices.IndexFunc(offers, func(o offer) bool { return !o.Pauses })
	if pauses >= 0 && goesOn >= 0 {
		return invalid.Argument("process %d has come to a checkpoint or to the job's end, and process %d has not; give all the same Steps, Epochs and CheckpointEvery", pauses, goesOn)
	}
	return nil
}
