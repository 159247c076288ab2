package ops

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/facts"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/staging"
	"github.com/lockstep/lockstep/tensor"
)

// randomness numbers the draws of a step. The step's mutex guards it.
type randomness struct {
	seeded       bool
	seed, number uint64
	draws        uint64
	// The parts of one round through the batch all begin with the same draw.
	firstDraw uint64
	lastStop  int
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
// step does the same work on each of its parts in order, they draw the random values that the whole batch would.
// A part that goes back begins a new round, with new values.
func (s *Scope) Part(start, stop int) *Scope {
	if start < 0 || stop < start {
		s.Fail("Part", invalid.Argument("a batch has no examples from %d up to %d", start, stop))
	}
	if s.valid() && s.step.stage != nil && start > 0 && s.step.random.lastStop == 0 {
		s.Fail("Part", staging.Untraceable("it goes on with a round of parts that began outside; call it through the scope of the part"))
	}
	return s.derive(func(d *setting) {
		s.step.mu.Lock()
		defer s.step.mu.Unlock()
		r := &s.step.random
		if start < r.lastStop || r.lastStop == 0 {
			r.firstDraw = r.draws
		}
		d.part, r.lastStop = &part{start, stop, r.firstDraw}, stop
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
		offsets = facts.Offsets(t, like.replicas())
		for i := 0; s.part != nil && s.part.stop > s.part.start && i < len(offsets); i++ {
			examples := s.part.stop - s.part.start
			offsets[i] += s.part.start * ((like.Len() + examples - 1) / examples)
		}
	}
	return apply(s, name, attrs{"offsets": offsets}, s.takeKeys(name, 1), like)
}

// takeKeys numbers some new draws, and returns the key of the first.
func (s *Scope) takeKeys(op string, draws uint64) Handle {
	if !s.valid() || !s.step.random.seeded && s.step.stage == nil {
		return s.Fail(op, tensor.Errorf(tensor.FailedPrecondition, "the step has no seed; pass ops.WithSeed to Run"))
	}
	s.step.mu.Lock()
	r := &s.step.random
	draw := r.draws
	if s.part != nil {
		draw = s.part.draws
		s.part.draws += draws
	}
	r.draws = max(r.draws, draw+draws)
	s.step.mu.Unlock()
	if s.step.stage != nil {
		first := internals{}.Import(s, staging.RandomKey{}, customdevice.NewType(tensor.Uint64, tensor.Shape{3}))
		return Add(s, first, host(s, []uint64{0, 0, draw}))
	}
	return host(s, []uint64{r.seed, r.number, draw})
}
