package step

import (
	"context"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/shard"
	"github.com/lockstep/lockstep/tensor"
)

// A Recorder takes the calls of a traced step in place of its device. The step's mutex guards it.
type Recorder interface {
	customdevice.Device
	// Import returns the buffer that stands for something which each call supplies. One key always gives one buffer.
	// The key of a captured value is its Handle.
	Import(key any, t customdevice.Type) customdevice.Buffer
	// MarkRecomputed says that the next op recomputes a value to save memory. It may stand in only for others with the same
	// number, which is not 0.
	MarkRecomputed(recomputation int)
}

// A Setting is what a trace depends on of the scope that calls it.
type Setting struct {
	Device   customdevice.Device
	Mode     uint8 // an ops.Mode
	Examples int   // of its part, or 0
}

// Setting returns the scope's.
func (s *Scope) Setting() Setting { return Setting{s.Device(), s.mode, s.part.examples()} }

// A trace makes a step record its ops, and run none. Its handles still name the real device.
type trace struct {
	recorder Recorder
	caller   *step // until the recording ends
	device   customdevice.Device
}

// Record calls body with a scope whose calls go to the recorder, and returns how many draws it made. The body may
// capture the handles of s.
func (s *Scope) Record(ctx context.Context, setting Setting, recorder Recorder, body func(*Scope)) (draws uint64, err error) {
	st := &step{trace: &trace{recorder, s.step, setting.Device}}
	st.random.inPart = setting.Examples > 0
	err = st.run(ctx, setting.Device, func(s *Scope) error {
		s.mode = setting.Mode
		if setting.Examples > 0 {
			s.part = &part{stop: setting.Examples, supplied: true}
		}
		body(s)
		return nil
	})
	st.trace.caller = nil
	return st.random.draws, err
}

// Traced reports whether the step is being traced.
func (s *Scope) Traced() bool { return s.Valid() && s.step.trace != nil }

// Import returns a handle for something that each call of a trace supplies.
func (s *Scope) Import(key any, t customdevice.Type) Handle {
	s = s.On(s.step.trace.device)
	s.region = nil
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	return s.adopt(s.step.trace.recorder.Import(key, t), t, "")
}

// ImportSharded is Import for a sharded value, whose parts the calls supply.
func (s *Scope) ImportSharded(key any, t customdevice.Type) Handle {
	var shapes []tensor.Shape
	for _, rows := range shard.Rows(t.Shape(), customdevice.Replicas(s.step.trace.device)) {
		shapes = append(shapes, slices.Concat([]int{rows}, t.Shape()[1:]))
	}
	return s.Import(key, customdevice.PerDeviceType(t.DType, shapes)).MarkSharded(t)
}

// Recorded returns the recorder's buffer for a handle of a trace that is kept.
func (h Handle) Recorded() customdevice.Buffer { return h.value.buffer }

// ErrUntraceable marks what a step can do only eagerly.
var ErrUntraceable = tensor.Errorf(tensor.FailedPrecondition, "the function cannot be traced")

// Untraceable returns an ErrUntraceable with its reason.
func Untraceable(reason string) error { return fmt.Errorf("%w: %s", ErrUntraceable, reason) }

// ErrTracedMove says why data cannot be placed in a trace.
var ErrTracedMove = Untraceable("it moves data onto or off its device, and a trace would keep the first call's for good; do that outside, and pass the handle as an argument")

var (
	errTracedRead    = Untraceable("it reads a traced value, which has no elements until the function is called; return the handle, and read it outside")
	errTracedOutside = tensor.Errorf(tensor.FailedPrecondition, "the handle is a traced value, used outside its trace; return it from the function instead")
	errOtherDevice   = Untraceable("it uses another device than the one that it is called on; do that work outside")
)

func (v *value) isTraced() bool { return v.step != nil && v.step.trace != nil }

// bufferOf returns what the step's device takes for a handle: in a trace, any from outside is captured.
func (st *step) bufferOf(h Handle) customdevice.Buffer {
	if st.trace != nil && h.value.step != st {
		return st.trace.recorder.Import(h, h.value.bufferType())
	}
	return h.value.buffer
}
