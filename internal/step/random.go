package step

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// randomness numbers the draws of a step. The step's mutex guards it.
type randomness struct {
	draws uint64
	// The parts of one round through the batch all begin with the same draw.
	firstDraw uint64
	lastStop  int
	inPart    bool // the step is a trace whose calls are made in parts
}

// RandomKey is the key under which a trace imports what [Scope.CallKey] gives each call.
type RandomKey struct{}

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

// Part is ops.Scope.Part if skipped is nil. Otherwise the replicas' rows lie apart in the batch, as when each process keeps
// to its own data. Then start and stop count the examples of the parts so far, and skipped says for each replica how many
// examples of other parts come before its rows.
func (s *Scope) Part(start, stop int, skipped []int) *Scope {
	if start < 0 || stop < start {
		s.Fail("Part", invalid.Argument("a batch has no examples from %d up to %d", start, stop))
	}
	if len(skipped) > 0 && slices.Min(skipped) < 0 {
		s.Fail("Part", invalid.Argument("the replicas have skipped %v examples; no count may be negative", skipped))
	}
	if !s.Valid() {
		return s
	}
	if s.step.trace != nil && start > 0 && s.step.random.lastStop == 0 {
		s.Fail("Part", Untraceable("it goes on with a round of parts that began outside; call it through the scope of the part"))
	}
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	r := &s.step.random
	if start < r.lastStop || r.lastStop == 0 {
		r.firstDraw = r.draws
	}
	r.lastStop = stop
	derived := *s
	derived.part = &part{start: start, stop: stop, skipped: slices.Clone(skipped), draws: r.firstDraw}
	return &derived
}

// Random takes the step's next draw, for uniform or normal values with the type of like.
func (s *Scope) Random(like Handle, normal bool) Handle {
	values := s.draw(like, normal)
	if !normal && values.isHalf() {
		return s.belowOne(values)
	}
	return values
}

func (s *Scope) draw(like Handle, normal bool) Handle {
	name := "RandomUniform"
	if normal {
		name = "RandomNormal"
	}
	draw, err := s.takeDraws(1)
	if err != nil {
		return s.Fail(name, err)
	}
	derived := *s
	derived.drawing = true
	s = &derived
	var offsets []int
	if t := like.Type(); t.Kind == customdevice.PerDevice {
		offsets = driver.IR(t).Offsets(like.Replicas())
	}
	if examples := s.part.examples(); examples > 0 && offsets != nil {
		each := (like.Type().Len(like.Parts()) + examples - 1) / examples
		if s.part.supplied {
			return s.apply("RandomAt", customdevice.Attrs{"normal": normal}, s.keyAt(draw, offsets, each), like)
		}
		skipped, err := s.part.skippedOn(len(offsets))
		if err != nil {
			return s.Fail(name, err)
		}
		for i := range offsets {
			offsets[i] += skipped[i] * each
		}
	}
	return s.apply(name, customdevice.Attrs{"offsets": offsets}, s.key(draw), like)
}

// ErrNoSeed is the error of a draw in a step that cannot make one.
var ErrNoSeed = tensor.Errorf(tensor.FailedPrecondition, "the step has no seed; pass ops.WithSeed to Run")

// takeDraws numbers some new draws, and returns the number of the first.
func (s *Scope) takeDraws(draws uint64) (uint64, error) {
	if !s.Valid() || !s.step.Seeded && s.step.trace == nil {
		return 0, ErrNoSeed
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
	if s.step.trace == nil {
		return s.Host([]uint64{s.step.Seed, s.step.Number, draw})
	}
	first := s.suppliedKey()
	if r.inPart {
		first = s.apply("Slice", customdevice.Attrs{"axis": 0, "start": 0, "stop": keyLength}, first)
	}
	return s.apply("Add", nil, first, s.Host([]uint64{0, 0, draw}))
}

// keyAt returns the key of a traced draw followed by its offsets, which move on by each for every skipped example.
func (s *Scope) keyAt(draw uint64, offsets []int, each int) Handle {
	factors, terms := []uint64{1, 1, 1}, []uint64{0, 0, draw}
	for _, offset := range offsets {
		factors, terms = append(factors, uint64(each)), append(terms, uint64(offset))
	}
	return s.apply("Add", nil, s.apply("Mul", nil, s.suppliedKey(), s.Host(factors)), s.Host(terms))
}

// suppliedKey stands in a trace for what CallKey gives each call.
func (s *Scope) suppliedKey() Handle {
	length := keyLength
	if s.step.random.inPart {
		length += customdevice.Replicas(s.step.trace.device)
	}
	return s.Import(RandomKey{}, customdevice.NewType(tensor.Uint64, tensor.Shape{length}))
}

// CallKey numbers the draws of a trace's call, and returns the key of the first.
func (s *Scope) CallKey(draws uint64) Handle {
	draw, err := s.takeDraws(draws)
	if err != nil {
		return s.Fail(customdevice.OpCall, err)
	}
	key := []uint64{s.step.Seed, s.step.Number, draw}
	if s.part.examples() > 0 {
		skipped, err := s.part.skippedOn(customdevice.Replicas(s.Device()))
		if err != nil {
			return s.Fail(customdevice.OpCall, err)
		}
		for _, examples := range skipped {
			key = append(key, uint64(examples))
		}
	}
	return s.Host(key)
}
