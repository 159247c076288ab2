package step

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/callsite"
)

// An Event is an op that has been issued. An observer may keep the slices, and must change nothing.
type Event struct {
	Op                string
	Attrs             customdevice.Attrs
	Operands, Results []Handle
	Line              string
	Segment           *Segment // the innermost that it is in, or nil
	Drawing           bool     // it is a random draw, or helps make the key of one
}

type observer struct {
	notify func(Event)
	region *region // with which it ends
}

// Observe has notify called after each later op of the step, as a gradient tape needs. The result tells the handles
// that are older.
func (s *Scope) Observe(notify func(Event)) (missed func(Handle) bool) {
	if !s.Valid() {
		return nil
	}
	st := s.step
	st.mu.Lock()
	defer st.mu.Unlock()
	st.observers = append(st.observers, observer{notify, s.region})
	start := st.calls
	return func(h Handle) bool { return h.value.step != st || h.value.made <= start }
}

// Observed reports whether anything observes the step.
func (s *Scope) Observed() bool { return len(s.step.currentObservers()) > 0 }

func (st *step) currentObservers() []observer {
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.observers
}

// notify is called without the mutex. It copies the slices, which may be on the caller's stack.
func (s *Scope) notify(observers []observer, op string, attrs customdevice.Attrs, operands, results []Handle, line string) {
	if s.seesParts || len(observers) == 0 {
		return
	}
	e := Event{op, attrs, slices.Concat(operands), slices.Concat(results), line, s.segment, s.drawing}
	for _, o := range observers {
		o.notify(e)
	}
}

// StraightThrough returns value, and tells observers that it is x, which has its type. So a value can be computed in one way,
// and have the gradient of another.
func (s *Scope) StraightThrough(x, value Handle) Handle {
	result := s.apply("StopGradient", nil, value)
	if result.Err() == nil {
		s.notify(s.step.currentObservers(), customdevice.OpAlias, nil, []Handle{x}, []Handle{result}, callsite.User())
	}
	return result
}
