package testutil

import (
	"bytes"
	"fmt"
	"slices"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

const (
	// longestHold ends the hold on a call whose member learns of its end in another way than by Wait, such as a channel.
	longestHold = 10 * time.Minute

	// poison is small, since a program may take it for a length.
	poison = 101
)

// A heldCall is a started call that works on copies, and returns only once it is waited for. So a program that touches
// its buffers too soon always shows, and makes no data race.
type heldCall struct {
	*startedCall
	input, output []byte // what the program's buffers held at the start
}

// hold returns nil for a call that cannot be held.
func (s *runObserver) hold(call *startedCall) *heldCall {
	o := call.observation
	if !o.Detach() {
		return nil
	}
	held := &heldCall{startedCall: call, input: bytes.Clone(o.Input()), output: bytes.Clone(o.Output())}
	if s.poisons(call.loggedCall) {
		fillWithPoison(call.DType, o.Output())
	}
	return held
}

func (s *runObserver) poisons(call *loggedCall) bool {
	return s.poisoned != "" && s.poisoned == call.Line
}

// release waits until the result of a held call is wanted, checks its buffers, and delivers it.
func (s *runObserver) release(held *heldCall) {
	timer := time.NewTimer(longestHold)
	defer timer.Stop()
	select {
	case <-held.wanted:
	case <-timer.C:
	}
	o := held.observation
	written := min(len(o.Result()), len(held.output))
	switch {
	case s.poisons(held.loggedCall):
		copy(o.Output(), held.output)
	case !bytes.Equal(o.Input(), held.input):
		s.noteMisuse(held.loggedCall, "input")
	case !bytes.Equal(o.Output()[:written], held.output[:written]):
		s.noteMisuse(held.loggedCall, "output")
	}
	o.Deliver()
}

func (s *runObserver) noteMisuse(call *loggedCall, buffer string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.misuse != nil || s.anyFailed: // what came first says more
	case s.returned[call.Member]:
		s.misuse = fmt.Errorf("member %d returned without waiting for its started %v, whose %s was then overwritten; call Wait first", call.Member, call, buffer)
	default:
		s.misuse = fmt.Errorf("member %d wrote to the %s of its started %v before it waited for it; call Wait first, or use another buffer", call.Member, buffer, call)
	}
}

func fillWithPoison(dtype tensor.DType, buffer []byte) {
	element := []byte{1} // valid in any type
	switch dtype {
	case tensor.Float32:
		element = memory.Bytes([]float32{poison})
	case tensor.Float64:
		element = memory.Bytes([]float64{poison})
	case tensor.Int32:
		element = memory.Bytes([]int32{poison})
	case tensor.Int64:
		element = memory.Bytes([]int64{poison})
	}
	copy(buffer, bytes.Repeat(element, len(buffer)/len(element)))
}

// runHeld runs the program with its started calls held, unless it passes data from one to the next in their queue.
func (p groupProgram[Result]) runHeld(s schedule) *groupRun[Result] {
	s.holds = true
	r := p.run(s)
	if r.chained {
		s.holds = false
		return p.run(s)
	}
	return r
}

// misusedBuffer returns which started call's buffer a held run wrote or read too soon, if any. A read leaves no mark,
// so it poisons the outputs of one line at a time, and sees whether that makes a difference.
func (p groupProgram[Result]) misusedBuffer(held *groupRun[Result]) error {
	if held.misuse != nil || !held.holds {
		return held.misuse
	}
	suspects := held.log.matching(func(c *loggedCall) bool { return c.Started != nil && c.Kind != ccl.Send })
	if len(suspects) == 0 || !p.run(held.schedule).sameAs(held) {
		return nil // a program that never does the same twice would differ without any poison
	}
	tried := map[string]bool{}
	for _, call := range suspects {
		if tried[call.Line] {
			continue
		}
		tried[call.Line] = true
		poisoned := held.schedule
		poisoned.poisoned = call.Line
		if !p.run(poisoned).sameAs(held) {
			return fmt.Errorf("the output of the started %v is read before it is waited for; call Wait first", call)
		}
	}
	return nil
}

// sameAs reports whether two runs made the same calls, and had the same results.
func (r *groupRun[Result]) sameAs(other *groupRun[Result]) bool {
	for rank, calls := range r.log {
		if !slices.EqualFunc(calls, other.log[rank], func(a, b *loggedCall) bool { return a.String() == b.String() }) {
			return false
		}
		succeeded := r.errs[rank] == nil
		if succeeded != (other.errs[rank] == nil) {
			return false
		}
		if succeeded && !cmp.Equal(r.results[rank], other.results[rank], equalResults) {
			return false
		}
	}
	return true
}
