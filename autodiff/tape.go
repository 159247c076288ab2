// Package autodiff computes gradients by running a step's ops backward.
//
// A gradient has the kind of its value. That of a mirrored value is summed over the replicas exactly once, so many
// replicas give the gradient that one gives on the whole batch, and no collective has to be written. For each
// replica's own gradient, differentiate with respect to parallel.Vary of the value.
package autodiff

import (
	"github.com/lockstep/lockstep/internal/backprop"
	"github.com/lockstep/lockstep/ops"
)

// A Tape remembers a step's ops. It can give any number of gradients, and since it also records the ops that
// compute them, gradients of gradients. The handles that they need must not have been released.
type Tape backprop.Tape

// Record starts a tape of all later ops of the step, on any device.
func Record(s *ops.Scope) *Tape { return (*Tape)(backprop.Record(s)) }

// Gradient returns the gradient of the sum of target's elements with respect to source: a handle or a variable.
// If target does not depend on source there is none, and the result is the zero Handle.
//
// A per-device target has no gradient with respect to a mirrored source: say how the replicas' parts combine, with
// parallel.Mean or parallel.Sum.
func (t *Tape) Gradient(target ops.Handle, source ops.Source) ops.Handle {
	return backprop.Gradients((*backprop.Tape)(t), target, source)[0]
}

// Gradients is [Tape.Gradient] for several sources, in one pass and with one collective for them all.
func Gradients[S ops.Source](t *Tape, target ops.Handle, sources ...S) []ops.Handle {
	return backprop.Gradients((*backprop.Tape)(t), target, sources...)
}

// Accumulate returns the sum of several targets, such as the losses of micro-batches, and its gradients. It calls
// target for each part in turn, with a scope whose handles it releases before the next, so a step needs the memory
// of one part. The replicas add up their own gradients, and one collective at the end sums them all.
func Accumulate[S ops.Source](s *ops.Scope, parts int, target func(s *ops.Scope, part int) ops.Handle, sources ...S) (total ops.Handle, gradients []ops.Handle) {
	return backprop.Accumulate(s, parts, target, sources...)
}
