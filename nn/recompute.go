package nn

import (
	"cmp"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/ops"
)

// Recompute returns a layer that gives the same results as the given one, bit for bit, but frees its intermediate values and
// computes them again in the backward pass. Wrap each block of a deep model to save memory. For a block with several inputs
// or outputs, use [autodiff.Recompute].
func Recompute(layer Layer) Layer {
	return Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
		if layer == nil || s.Err() != nil {
			return s.Fail("Recompute", cmp.Or(s.Err(), errNilLayer))
		}
		return autodiff.Recompute(s, func(s *ops.Scope) []ops.Handle { return []ops.Handle{layer.Forward(s, x)} })[0]
	})
}
