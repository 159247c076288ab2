package backprop

import (
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
)

// Accumulate is autodiff.Accumulate.
func Accumulate[S ops.Source](s *ops.Scope, parts int, target func(s *ops.Scope, part int) ops.Handle, sources ...S) (total ops.Handle, gradients []ops.Handle) {
	if parts < 1 || target == nil {
		s.Fail("Gradient", invalid.Argument("Accumulate needs a function, and at least one part"))
	}
	earlier, partial := newPartial(len(sources)), newPartial(len(sources))
	for part := 0; part < parts && s.Err() == nil; part++ {
		if part%partsInBlock == 0 {
			partial.moveTo(s, earlier)
		}
		s.Tidy(func(s *ops.Scope) []ops.Handle {
			tape := Record(s)
			value, reads := target(s, part), readsOf(tape, sources)
			partial.add(s, tape, value, reads, walk{})
			if part == 0 && parts > 1 { // the others share these reads, where each would leave more for the next to look at
				return slices.Concat(partial, slices.Concat(reads...))
			}
			return partial
		})
	}
	partial.moveTo(s, earlier)
	return earlier.Total(s)
}

// partsInBlock is how many parts are added in one chain, whose rounding error grows with its length.
const partsInBlock = 4096

// A Partial is an accumulation under way: a sum of targets and its gradients, before the replicas have added up
// theirs. It is only handles, some of them zero, so it can pass through traced functions. Nil is one of no parts.
type Partial []ops.Handle

// A Partial has two handles for the target and then for each source: the total, and what is still to be shared.
func newPartial(sources int) Partial { return make(Partial, 2*(1+sources)) }

// A Mode says what [AddPart] leaves for its caller to add up.
type Mode struct {
	// Sparse leaves out of the accumulation the sources that [SparseGradients] would give rows. AddPart returns their lookups.
	Sparse bool
	// Own is for an accumulation that ends with [Partial.Own]. It keeps the replicas' gradients apart also on the way through
	// ops on mirrored sources, such as a weight's transpose. They are still added up at a registered op, at a copy from
	// another device, and at what follows from a collective.
	Own bool
}

// AddPart is one round of [Accumulate], for a loop that traces each part by itself. It releases the handles of sofar
// that it replaces. A per-device target stands for its sum over the replicas, so a part needs no collective.
//
// There are Lookups for each source, whose handles are zero unless the source is a sparse table.
func AddPart[S ops.Source](s *ops.Scope, sofar Partial, mode Mode, target func(*ops.Scope) ops.Handle, sources ...S) (Partial, []Lookups) {
	how := walk{summed: true, sparse: mode.Sparse, own: mode.Own}
	partial, lookups := newPartial(len(sources)), make([]Lookups, len(sources))
	if target == nil || len(sofar) > 0 && len(sofar) != len(partial) {
		s.Fail("Gradient", invalid.Argument("AddPart needs a function, and the same sources for every part"))
	}
	if s.Err() != nil {
		return partial, lookups
	}
	copy(partial, sofar)
	s.Tidy(func(s *ops.Scope) []ops.Handle {
		tape := Record(s)
		value := target(s)
		reads := readsOf(tape, sources)
		back := partial.add(s, tape, value, reads, how)
		kept := slices.Clone(partial)
		for i := 0; how.sparse && back != nil && i < len(reads); i++ {
			lookups[i] = back.lookupsOf(reads[i])
			kept = append(kept, lookups[i].Indices, lookups[i].Values)
		}
		return kept
	})
	return partial, lookups
}

// add returns the walk that it has made, or nil if that has failed the step.
func (p Partial) add(s *ops.Scope, tape *Tape, target ops.Handle, reads [][]ops.Handle, how walk) *pass {
	back, err := tape.walkBack(target, reads, how)
	if err != nil {
		s.Fail("Gradient", err)
		return nil
	}
	if how.summed && isPerDevice(target) {
		grow(s, &p[1], target)
	} else {
		grow(s, &p[0], target)
	}
	for i, handles := range reads {
		for _, h := range handles {
			grow(s, &p[2*i+2], back.sums[h].total)
			grow(s, &p[2*i+3], back.sums[h].unshared)
		}
	}
	return back
}

// moveTo adds p to other, and leaves it empty.
func (p Partial) moveTo(s *ops.Scope, other Partial) {
	for i, term := range p {
		if other[i].IsZero() {
			other[i] = term
		} else {
			grow(s, &other[i], term)
			term.Release()
		}
	}
	clear(p)
}

// Total returns the sum of the targets and the gradient of each source, with one collective for them all.
func (p Partial) Total(s *ops.Scope) (total ops.Handle, gradients []ops.Handle) {
	if len(p) == 0 || len(p)%2 != 0 {
		return s.Fail("Gradient", invalid.Argument("the accumulation has no parts; make it with AddPart")), nil
	}
	var sums []*sum
	for pair := range slices.Chunk(p, 2) {
		sums = append(sums, &sum{total: pair[0], unshared: pair[1]})
	}
	finish(s, sums)
	if err := s.Err(); err != nil {
		total = s.Fail("Gradient", err)
		return total, slices.Repeat([]ops.Handle{total}, len(sums)-1)
	}
	for _, sum := range sums[1:] {
		gradients = append(gradients, sum.total)
	}
	return sums[0].total, gradients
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
