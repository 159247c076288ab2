package train

import (
	"context"
	"errors"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/cancellation"
)

// A backgroundSave is a checkpoint that is being written while the steps go on.
type backgroundSave struct {
	ctx     context.Context
	step    int
	outcome <-chan error
}

func (b *backgroundSave) hasEnded() bool { return b != nil && len(b.outcome) > 0 }

func (r *run) startSave(ctx context.Context) error {
	metadata, err := r.metadata(ctx)
	if err == nil {
		r.background = &backgroundSave{ctx, r.Steps, r.job.Checkpoints.StartSave(ctx, r.Steps, r.saved, metadata)}
		r.savedResult, r.unsaved = r.resultSuffix(), false // if it fails, savedAt stays behind
	}
	return err
}

// awaitSave waits for any background save. One that was interrupted, or lost its snapshot with a machine, is no reason to end the
// job: the steps meet the same cause, and then save again.
func (r *run) awaitSave(ctx context.Context) error {
	save := r.background
	if save == nil {
		return nil
	}
	r.background = nil
	err := <-save.outcome
	_, onDevice := errors.AsType[*customdevice.CallError](err)
	switch {
	case err == nil:
		r.savedAt = save.step
	case onDevice && mayBeALoss(err):
		r.warnUnsaved(ctx, err)
	case !cancellation.Only(save.ctx, err):
		return err
	}
	return nil
}

// abandonSave is awaitSave for a job that has failed for another reason.
func (r *run) abandonSave(ctx context.Context) {
	if err := r.awaitSave(ctx); err != nil {
		r.warnUnsaved(ctx, err)
	}
}

func (r *run) warnUnsaved(ctx context.Context, cause error) {
	r.logger().WarnContext(ctx, "a checkpoint was not saved", "cause", cause)
}
