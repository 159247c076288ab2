package ops

import (
	"context"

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

// Record calls body with a scope whose calls go to the recorder, and returns how many draws it made. The body may
// capture the handles of the caller's step.
func (internals) Record(ctx context.Context, caller *Scope, setting staging.Setting, recorder staging.Recorder, body func(*Scope)) (draws uint64, err error) {
	var traced *step
	staged := func(st *step) {
		traced = st
		st.stage = &stage{recorder, caller.step, setting.Device}
		st.random.inPart = setting.Examples > 0
	}
	err = Run(ctx, setting.Device, func(s *Scope) error {
		s.mode = Mode(setting.Mode)
		if setting.Examples > 0 {
			s.part = &part{stop: setting.Examples, supplied: true}
		}
		body(s)
		return nil
	}, staged)
	traced.stage.caller = nil
	return traced.random.draws, err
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
