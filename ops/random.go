package ops

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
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
	inPart    bool // the step is a trace whose calls are made in parts
}

// keyLength counts the seed, the step's number and the draw. A call in a part is also given the part's skipped examples.
const keyLength = 3

// A part is some examples of a step's batch.
type part struct {
	start, stop int
	skipped     []int // by replica; nil if each has skipped start examples
	supplied    bool  // each call of the trace says what has been skipped
	draws       uint64
}

func (p *part) examples() int {
	if p == nil {
		return 0
	}
	return p.stop - p.start
}

// skippedOn returns, for each replica, how many examples outside the part come before its rows.
func (p *part) skippedOn(replicas int) ([]int, error) {
	if p.skipped == nil {
		return slices.Repeat([]int{p.start}, replicas), nil
	}
	if len(p.skipped) != replicas {
		return nil, invalid.Argument("the part says what %d replicas have skipped, and the device has %d; give a count for each", len(p.skipped), replicas)
	}
	return p.skipped, nil
}

// WithSeed keys the step's random values. Give every step of a job the same seed, and its own number.
func WithSeed(seed, stepNumber uint64) Option {
	return func(st *step) { st.random = randomness{seeded: true, seed: seed, number: stepNumber} }
}

// Part returns the same scope for work on the batch's examples from start up to stop, as in a micro-batch. If a
// step does the same work on each of its parts in order, they draw the random values that the whole batch would.
// A part that goes back begins a new round, with new values.
func (s *Scope) Part(start, stop int) *Scope { return s.ScatteredPart(start, stop, nil) }

// ScatteredPart is [Scope.Part] where the replicas' rows lie apart in the batch, as when each process keeps to its own
// data. Then start and stop count the examples of the parts so far, and skipped says for each replica how many examples
// of other parts come before its rows. Nil means start for all.
func (s *Scope) ScatteredPart(start, stop int, skipped []int) *Scope {
	if start < 0 || stop < start {
		s.Fail("Part", invalid.Argument("a batch has no examples from %d up to %d", start, stop))
	}
	if len(skipped) > 0 && slices.Min(skipped) < 0 {
		s.Fail("Part", invalid.Argument("the replicas have skipped %v examples; no count may be negative", skipped))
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
		d.part = &part{start: start, stop: stop, skipped: slices.Clone(skipped), draws: r.firstDraw}
		r.lastStop = stop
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
	draw, err := s.takeDraws(1)
	if err != nil {
		return s.Fail(name, err)
	}
	var offsets []int
	if t := like.Type(); t.Kind == customdevice.PerDevice {
		offsets = driver.IR(t).Offsets(like.replicas())
	}
	if examples := s.part.examples(); examples > 0 && offsets != nil {
		each := (like.Len() + examples - 1) / examples
		if s.part.supplied {
			return apply(s, "RandomAt", attrs{"normal": name == "RandomNormal"}, s.keyAt(draw, offsets, each), like)
		}
		skipped, err := s.part.skippedOn(len(offsets))
		if err != nil {
			return s.Fail(name, err)
		}
		for i := range offsets {
			offsets[i] += skipped[i] * each
		}
	}
	return apply(s, name, attrs{"offsets": offsets}, s.key(draw), like)
}

// takeDraws numbers some new draws, and returns the number of the first.
func (s *Scope) takeDraws(draws uint64) (uint64, error) {
	if !s.valid() || !s.step.random.seeded && s.step.stage == nil {
		return 0, tensor.Errorf(tensor.FailedPrecondition, "the step has no seed; pass ops.WithSeed to Run")
	}
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	r := &s.step.random
	draw := r.draws
	if s.part != nil {
		draw = s.part.draws
		s.part.draws += draws
	}
	r.draws = max(r.draws, draw+draws)
	return draw, nil
}

// key returns the key of a draw.
func (s *Scope) key(draw uint64) Handle {
	r := &s.step.random
	if s.step.stage == nil {
		return host(s, []uint64{r.seed, r.number, draw})
	}
	first := s.suppliedKey()
	if r.inPart {
		first = Slice(s, first, 0, 0, keyLength)
	}
	return Add(s, first, host(s, []uint64{0, 0, draw}))
}

// keyAt returns the key of a traced draw followed by its offsets, which move on by each for every skipped example.
func (s *Scope) keyAt(draw uint64, offsets []int, each int) Handle {
	factors, terms := []uint64{1, 1, 1}, []uint64{0, 0, draw}
	for _, offset := range offsets {
		factors, terms = append(factors, uint64(each)), append(terms, uint64(offset))
	}
	return Add(s, Mul(s, s.suppliedKey(), host(s, factors)), host(s, terms))
}

// suppliedKey stands in a trace for what takeKeys gives each call.
func (s *Scope) suppliedKey() Handle {
	length := keyLength
	if s.step.random.inPart {
		length += customdevice.Replicas(s.step.stage.device)
	}
	return internals{}.Import(s, staging.RandomKey{}, customdevice.NewType(tensor.Uint64, tensor.Shape{length}))
}

// takeKeys numbers the draws of a trace's call, and returns the key of the first.
func (s *Scope) takeKeys(op string, draws uint64) Handle {
	draw, err := s.takeDraws(draws)
	if err != nil {
		return s.Fail(op, err)
	}
	key := []uint64{s.step.random.seed, s.step.random.number, draw}
	if s.part.examples() > 0 {
		skipped, err := s.part.skippedOn(customdevice.Replicas(s.Device()))
		if err != nil {
			return s.Fail(op, err)
		}
		for _, examples := range skipped {
			key = append(key, uint64(examples))
		}
	}
	return host(s, key)
}
