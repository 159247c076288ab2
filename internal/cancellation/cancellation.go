// Package cancellation tells a failure from its echoes: the errors of the calls that ended only because it ended their
// context.
package cancellation

import (
	"context"
	"errors"

	"github.com/lockstep/lockstep/tensor"
)

// Only reports whether err says no more than that ctx has ended. An echo from another process has only its code to
// show that.
func Only(ctx context.Context, err error) bool {
	if err == nil || ctx.Err() == nil {
		return false
	}
	return errors.Is(err, ctx.Err()) || errors.Is(err, context.Cause(ctx)) || tensor.CodeOf(err) == tensor.Canceled
}

// Error returns why ctx has ended, with the code of a cancellation or of a deadline.
func Error(ctx context.Context) error {
	return tensor.Errorf(tensor.CodeOf(ctx.Err()), "%w", context.Cause(ctx))
}

// Saved wraps the error of an interrupted job whose last finished step is in a checkpoint.
type Saved struct{ Err error }

func (s Saved) Error() string { return s.Err.Error() }
func (s Saved) Unwrap() error { return s.Err }
