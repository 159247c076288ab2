package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/lockstep/lockstep/internal/cancellation"
)

var errInterrupted = errors.New("interrupted")

// explainInterruption replaces the error of a run that a signal has ended with how far it had come. If only another rank was
// signalled, it goes by [cancellation.Saved] and not by the code Canceled, which that rank's real failure can give too.
func (t *trainer) explainInterruption(ctx context.Context, err error) error {
	_, saved := errors.AsType[cancellation.Saved](err)
	switch steps := t.result.Steps; {
	case !saved && !cancellation.Only(ctx, err):
		return err
	case steps == 0:
		return errInterrupted
	case t.checkpoint == "":
		return fmt.Errorf("%w after step %d; with --checkpoint, a run can go on from there", errInterrupted, steps)
	case saved || t.trained:
		return fmt.Errorf("%w after step %d, which is saved in %q; run the same command to go on", errInterrupted, steps, t.checkpoint)
	default:
		return fmt.Errorf("%w after step %d; run the same command to go on from the last checkpoint", errInterrupted, steps)
	}
}
