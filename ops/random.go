package ops

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// randomness numbers the draws of a step. The step's mutex guards it.
type randomness struct {
	seeded       bool
	seed, number uint64
	draws        uint64
	parts        *uint64 // the number of every part's first draw, once there is a part
}

// A part is some consecutive examples of a step's batch.
type part struct {
	start, stop int
	draws       uint64
}

// WithSeed keys the step's random values. Give every step of a job the same seed, and its own number.
func WithSeed(seed, stepNumber uint64) Option {
	return func(st *step) { st.random = randomness{seeded: true, seed: seed, number: stepNumber} }
}

// Part returns the same scope for work on the batch's examples from start up to stop, as in a micro-batch. If a
// step does the same work on each of its parts, they draw the random values that the whole batch would.
func (s *Scope) Part(start, stop int) *Scope {
	if start < 0 || stop < start {
		s.Fail("Part", invalid("a batch has no examples from %d up to %d", start, stop))
	}
	return s.derive(func(d *setting) {
		s.step.mu.Lock()
		defer s.step.mu.Unlock()
		r := &s.step.random
		if r.parts == nil {
			r.parts = new(r.draws)
		}
		d.part = &part{start, stop, *r.parts}
	})
}

// RandomUniform returns values from 0 up to 1 with the type, shape and kind of like.
//
// They depend only on the step's [WithSeed], on how many draws the step has made before, and on each element's
// position in the whole value. So a sharded batch gets the same values on any number of replicas.
func RandomUniform(s *Scope, like Handle) Handle { return random(s, "RandomUniform", like) }

// RandomNormal is [RandomUniform] for the normal distribution with mean 0 and variance 1.
func RandomNormal(s *Scope, like Handle) Handle { return random(s, "RandomNormal", like) }

func random(s *Scope, name string, like Handle) Handle {
	var offsets []int
	if t := like.Type(); t.Kind == customdevice.PerDevice && s.valid() {
		offsets = t.Offsets(like.replicas())
		for i := 0; s.part != nil && s.part.stop > s.part.start && i < len(offsets); i++ {
			examples := s.part.stop - s.part.start
			offsets[i] += s.part.start * ((like.Len() + examples - 1) / examples)
		}
	}
	return apply(s, name, attrs{"offsets": offsets}, s.nextKey(name), like)
}

// nextKey returns the key of a new draw.
func (s *Scope) nextKey(op string) Handle {
	if !s.valid() || !s.step.random.seeded {
		return s.Fail(op, tensor.Errorf(tensor.FailedPrecondition, "the step has no seed; pass ops.WithSeed to Run"))
	}
	s.step.mu.Lock()
	r := &s.step.random
	draw := r.draws
	if s.part != nil {
		draw = s.part.draws
		s.part.draws++
	}
	r.draws = max(r.draws, draw+1)
	s.step.mu.Unlock()
	return Host(s, []uint64{r.seed, r.number, draw})
}
