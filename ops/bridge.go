package ops

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/bridge"
)

func init() { bridge.Ops = internals{} }

// internals is what tracing, tapes and variables need of a step.
type internals struct{}

// Traced reports whether s is being traced.
func (internals) Traced(s *Scope) bool { return s.valid() && s.step.stage != nil }

// Observed reports whether a tape is recording s.
func (internals) Observed(s *Scope) bool {
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	return len(s.step.observers) > 0
}

// Import returns a handle for something that each call of a trace supplies.
func (internals) Import(s *Scope, key any, t customdevice.Type) Handle {
	s = s.On(s.step.stage.device)
	s.region = nil
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	return s.adopt(s.step.stage.recorder.Import(key, t), t, "")
}

// Buffer returns the recorder's buffer for a live handle of a trace.
func (internals) Buffer(h Handle) customdevice.Buffer { return h.value.buffer }

// Key takes the step's next draws, and returns the key of the first.
func (internals) Key(s *Scope, draws uint64) Handle { return s.takeKeys(customdevice.OpCall, draws) }

// Usable reports whether the handle can be an operand in s.
func (internals) Usable(s *Scope, h Handle) bool { return s.step.checkOperands([]Handle{h}) == nil }

// Part returns the bounds that Scope.Part has set.
func (internals) Part(s *Scope) (start, stop int) {
	if s.part == nil {
		return 0, 0
	}
	return s.part.start, s.part.stop
}

// Host returns a handle to a value that is on no device yet.
func (internals) Host(s *Scope, data any) Handle { return host(s, data) }

// An observer is told of each op that has been issued. It may keep the slices, and must not change the attributes.
type observer struct {
	notify func(name string, attrs attrs, operands, results []Handle, line string)
	region *region
}

// Observe has notify called after each later op of the step, as a gradient tape needs. The result tells the handles
// that are older.
func (internals) Observe(s *Scope, notify func(name string, attrs attrs, operands, results []Handle, line string)) (missed func(Handle) bool) {
	if !s.valid() {
		return nil
	}
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	s.step.observers = append(s.step.observers, observer{notify, s.region})
	st, start := s.step, s.step.calls
	return func(h Handle) bool { return h.value.step != st || h.value.made <= start }
}

type participant = interface{ Finish(error) }

// A preparer is a steps.Preparer.
type preparer = interface {
	Prepare(write func(variable string, value Handle)) error
}

// Attach is steps.Attach without its types.
func (internals) Attach(s *Scope, is func(participant) bool, create func() participant) participant {
	if !s.valid() {
		return nil
	}
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	if s.step.ended.Load() {
		return nil
	}
	if i := slices.IndexFunc(s.step.attached, is); i >= 0 {
		return s.step.attached[i]
	}
	p := create()
	s.step.attached = append(s.step.attached, p)
	return p
}
