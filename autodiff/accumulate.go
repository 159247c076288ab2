package autodiff

import (
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
)

// Accumulate returns the sum of several targets, such as the losses of micro-batches, and its gradients. It calls
// target for each part in turn, with a scope whose handles it releases before the next, so a step needs the memory
// of one part. The replicas add up their own gradients, and one collective at the end sums them all.
func Accumulate[S ops.Source](s *ops.Scope, parts int, target func(s *ops.Scope, part int) ops.Handle, sources ...S) (total ops.Handle, gradients []ops.Handle) {
	if parts < 1 || target == nil {
		s.Fail("Gradient", invalid.Argument("Accumulate needs a function, and at least one part"))
	}
	sums := make([]sum, len(sources))
	for part := 0; part < parts && s.Err() == nil; part++ {
		s.Tidy(func(s *ops.Scope) []ops.Handle {
			tape := Record(s)
			value, reads := target(s, part), readsOf(tape, sources)
			p, err := tape.walkBack(value, reads)
			if err != nil {
				s.Fail("Gradient", err)
				return nil
			}
			grow(s, &total, value)
			alive := []ops.Handle{total}
			for i, handles := range reads {
				for _, h := range handles {
					grow(s, &sums[i].total, p.sums[h].total)
					grow(s, &sums[i].unshared, p.sums[h].unshared)
				}
				alive = append(alive, sums[i].total, sums[i].unshared)
			}
			return alive
		})
	}
	pending := make([]*sum, len(sums))
	for i := range sums {
		pending[i] = &sums[i]
	}
	share(s, pending)
	if err := s.Err(); err != nil {
		total = s.Fail("Gradient", err)
		return total, slices.Repeat([]ops.Handle{total}, len(sources))
	}
	for _, sum := range sums {
		gradients = append(gradients, sum.total)
	}
	return total, gradients
}

// grow adds a term to a running sum that nothing else refers to, and releases the old one.
func grow(s *ops.Scope, running *ops.Handle, term ops.Handle) {
	switch old := *running; {
	case term.IsZero():
	case old.IsZero():
		*running = ops.Copy(on(s, term), term)
	default:
		*running = ops.Add(on(s, term), old, term)
		old.Release()
	}
}
