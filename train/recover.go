package train

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// Retry calls attempt, which runs steps on the device. If that fails because a machine was lost, it moves the replicas
// to those that are left, logs that, gives them the mirrored variables again, and repeats the attempt. It also repeats
// it a few times if the machines only lost touch. [Fit] does the same for each step, and for AfterStep. If a variable
// cannot be repaired, the error is [ErrStateLost]. A nil logger means [slog.Default].
//
// Before the first attempt, replicas go back with all their values to any lost machine that has come back.
func Retry(ctx context.Context, device customdevice.Device, variables []*variable.Variable, logger *slog.Logger, attempt func() error) error {
	if ctx == nil || attempt == nil {
		return invalid.Argument("Retry needs a context and a function")
	}
	logger = cmp.Or(logger, slog.Default())
	moveBack(ctx, device, logger)
	err := attempt()
	for repeats, recoveries := 0, 0; mayBeALoss(err); recoveries++ {
		if recoveries == maxRecoveries {
			return fmt.Errorf("machines were lost in %d attempts in a row, so the step itself may be ending them: %w", recoveries, err)
		}
		movable, moved, recoverErr := moveLost(ctx, device, logger)
		if !moved {
			repeats++
		}
		switch {
		case recoverErr != nil:
			return recoverErr
		case !movable || repeats > maxRepeats || !moved && tensor.CodeOf(err) == tensor.Aborted:
			return err
		case !moved:
			logger.WarnContext(ctx, "will repeat the step, with all machines answering", "cause", err)
		}
		if err = variable.Resync(ctx, variables); errors.Is(err, tensor.DataLoss) {
			return fmt.Errorf("%w: %w", ErrStateLost, err)
		}
		if err == nil {
			err = attempt()
		}
	}
	return err
}

const (
	// maxRepeats bounds the attempts that follow no move.
	maxRepeats = 3
	// maxRecoveries bounds those that make no progress, since a machine that is restarted can be lost again and again.
	maxRecoveries = 16
)

// mayBeALoss includes the loss of a value that an earlier Retry was not told to repair.
func mayBeALoss(err error) bool {
	if call, ok := errors.AsType[*customdevice.CallError](err); ok && errors.Is(call, tensor.DataLoss) {
		return !errors.Is(err, ErrStateLost)
	}
	return errors.Is(err, tensor.Unavailable) || errors.Is(err, tensor.Aborted)
}

func moveLost(ctx context.Context, device customdevice.Device, logger *slog.Logger) (movable, moved bool, _ error) {
	for replica, leaf := range customdevice.Leaves(device) {
		recoverer, ok := customdevice.Find[driver.Recoverer](leaf)
		if !ok {
			continue
		}
		move, err := recoverer.Recover(ctx)
		if err != nil {
			return true, moved, err
		}
		if movable = true; move != "" {
			moved = true
			logger.WarnContext(ctx, "moved a replica, and will repeat the step", "replica", replica, "move", move)
		}
	}
	return movable, moved, nil
}

// A returner is a device that can go back to its machine once that answers again, and loses nothing by it.
type returner interface {
	Return(ctx context.Context) (move string, err error)
}

func moveBack(ctx context.Context, device customdevice.Device, logger *slog.Logger) {
	for replica, leaf := range customdevice.Leaves(device) {
		r, ok := customdevice.Find[returner](leaf)
		if !ok {
			continue
		}
		switch move, err := r.Return(ctx); {
		case move != "":
			logger.InfoContext(ctx, "a replica has gone back to its machine", "replica", replica, "move", move)
		case err != nil && ctx.Err() == nil:
			logger.WarnContext(ctx, "a replica cannot go back to its machine, and stays where it is", "replica", replica, "cause", err)
		}
	}
}

// ErrStateLost says that some variable's value was lost with a machine. Its code is DataLoss.
var ErrStateLost = tensor.Errorf(tensor.DataLoss, "state was lost with a machine")

func (r *run) retry(ctx context.Context, attempt func() error) error {
	return Retry(ctx, r.job.Device, r.saved, r.job.Logger, attempt)
}

// losses counts how often state has been lost since the job last got further.
type losses struct{ furthest, count int }

// rewind goes back to the last checkpoint.
func (r *run) rewind(ctx context.Context, cause error) error {
	if r.Steps > r.losses.furthest {
		r.losses = losses{furthest: r.Steps}
	}
	r.losses.count++
	if r.losses.count > maxRecoveries {
		return tensor.Errorf(tensor.DataLoss, "%s; that has happened %d times with no step after %d, so the next may be ending the machines",
			cause.Error(), r.losses.count, r.losses.furthest)
	}
	r.abandonSave(ctx)
	resumedAt := r.ResumedAt
	found, err := r.resume(ctx)
	switch {
	case err != nil:
		return fmt.Errorf("%s; %w", cause.Error(), err)
	case !found && r.job.CheckpointEvery > 0:
		return tensor.Errorf(tensor.DataLoss, "%s, but none had been saved yet; start the job again", cause.Error())
	case !found:
		return tensor.Errorf(tensor.DataLoss, "%s, but the job has none; set Checkpoints and CheckpointEvery", cause.Error())
	}
	r.ResumedAt = resumedAt
	r.notify(ctx, Started)
	r.logger().WarnContext(ctx, "went back to the last checkpoint", "step", r.Steps, "cause", cause)
	return nil
}
