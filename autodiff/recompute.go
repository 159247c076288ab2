package autodiff

import (
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
)

// Recompute calls body and returns its results, but frees the intermediate values that body makes through its scope. The
// backward pass computes those that it needs again, and frees them as soon as it has passed body. Like PyTorch's
// activation checkpointing, this trades up to one more forward pass for memory. It changes no bit of a result.
//
// Only the ops run again; the Go function body runs once. So random values are the same, and assignments, reports and
// collectives happen once. A handle that body has made can still be used, and is then computed again. The handles that
// body takes from outside must not be released before the gradients have been taken.
//
// Calls may be nested. Without a tape, Recompute only calls body.
func Recompute(s *ops.Scope, body func(s *ops.Scope) []ops.Handle) []ops.Handle {
	var inner func(*step.Scope) []step.Handle
	if body != nil {
		inner = func(s *step.Scope) []step.Handle { return step.Handles(body((*ops.Scope)(s))) }
	}
	return step.As[ops.Handle]((*step.Scope)(s).Recompute(inner))
}
