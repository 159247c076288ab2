package ops

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/staging"
	"github.com/lockstep/lockstep/tensor"
)

// A stage makes a step record its ops for package function, and run none. Its handles still name the real device.
type stage struct {
	recorder staging.Recorder
	caller   *step
	device   customdevice.Device
}

var (
	errTracedRead    = staging.Untraceable("it reads a traced value, which has no elements until the function is called; return the handle, and read it outside")
	errTracedOutside = tensor.Errorf(tensor.FailedPrecondition, "the handle is a traced value, used outside its trace; return it from the function instead")
	errOtherDevice   = staging.Untraceable("it uses another device than the one that it is called on; do that work outside")
)

func (v *value) isTraced() bool { return v.step != nil && v.step.stage != nil }

// bufferOf returns what the step's device takes for a handle: in a trace, any from outside is captured.
func (st *step) bufferOf(h Handle) customdevice.Buffer {
	if st.stage != nil && h.value.step != st {
		return st.stage.recorder.Import(h, h.value.typ)
	}
	return h.value.buffer
}

func init() { staging.Ops = stager{} }

type stager struct{}

// Trace calls body with a scope like s, in a step whose calls go to the recorder. It returns how many draws it made.
func (stager) Trace(s *Scope, recorder staging.Recorder, body func(*Scope)) (draws uint64, err error) {
	var traced *step
	err = Run(s.Context(), s.Device(), func(inner *Scope) error {
		if inner.mode = s.mode; s.part != nil {
			inner.part = &part{start: s.part.start, stop: s.part.stop}
		}
		body(inner)
		return nil
	}, func(st *step) { traced, st.stage = st, &stage{recorder, s.step, s.Device()} })
	traced.stage.caller = nil
	return traced.random.draws, err
}

// Traced reports whether s is being traced.
func (stager) Traced(s *Scope) bool { return s.valid() && s.step.stage != nil }

// Observed reports whether a tape is recording s.
func (stager) Observed(s *Scope) bool {
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	return len(s.step.observers) > 0
}

// Import returns a handle for something that each call of a trace supplies.
func (stager) Import(s *Scope, key any, t customdevice.Type) Handle {
	s = s.On(s.step.stage.device)
	s.region = nil
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	return s.adopt(s.step.stage.recorder.Import(key, t), t, "")
}

// Buffer returns the recorder's buffer for a live handle of a trace.
func (stager) Buffer(h Handle) customdevice.Buffer { return h.value.buffer }

// Key takes the step's next draws, and returns the key of the first.
func (stager) Key(s *Scope, draws uint64) Handle { return s.takeKeys(customdevice.OpCall, draws) }

// Usable reports whether the handle can be an operand in s.
func (stager) Usable(s *Scope, h Handle) bool { return s.step.checkOperands([]Handle{h}) == nil }

// Part returns the bounds that Scope.Part has set.
func (stager) Part(s *Scope) (start, stop int) {
	if s.part == nil {
		return 0, 0
	}
	return s.part.start, s.part.stop
}
