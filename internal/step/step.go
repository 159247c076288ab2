package step

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/slab"
	"github.com/lockstep/lockstep/tensor"
)

// Options are the settings of one step.
type Options struct {
	RefuseCopies bool
	Seeded       bool
	Seed, Number uint64

	alone bool // the other processes of a device that spans them take no part
}

// Run is ops.Run.
func Run(ctx context.Context, device customdevice.Device, options Options, body func(*Scope) error) error {
	st := &step{Options: options}
	return st.run(ctx, device, body)
}

// RunAlone is Run for a step in which the other processes of a device that spans them take no part.
func RunAlone(ctx context.Context, device customdevice.Device, body func(*Scope) error) error {
	return Run(ctx, device, Options{alone: true}, body)
}

func (st *step) run(ctx context.Context, device customdevice.Device, body func(*Scope) error) (err error) {
	st.ctx, st.control = customdevice.NewStep(ctx)
	bodyErr := errUnwound
	defer func() { err = st.end(bodyErr) }()
	bodyErr = body((&Scope{step: st}).On(device))
	return nil
}

var errUnwound = tensor.Errorf(tensor.Aborted, "the step's function panicked, or ended its goroutine")

// A step is what the scopes of one Run share.
type step struct {
	// These are set before the body runs.
	Options
	ctx     context.Context
	control *customdevice.Step
	trace   *trace // nil unless the step is being traced

	ended   atomic.Bool // set under mu, once the devices have finished
	failure atomic.Pointer[error]

	// mu guards the rest. It is held across each call to a device, so that the calls on a lane never overlap, and never
	// while an observer or a participant runs. Once ended is set, only end touches the joints and the participants.
	mu           sync.Mutex
	targets      []*target
	joints       []*joint // those of the targets
	values       []*value // that it has made, and that have not been released
	spare        slab.Slab[value]
	random       randomness
	calls        int
	evictions    int      // so far
	restored     []*value // since they were last evicted
	window       window
	observers    []observer // replaced or appended to, never changed, so a copy can be used without the mutex
	participants []Participant
	op           driver.Op             // scratch
	types        []customdevice.Type   // scratch
	buffers      []customdevice.Buffer // scratch
}

// err returns why the step has failed, if it has so far.
func (st *step) err() error {
	if !st.ended.Load() {
		// Ending the step cancels its context too, which is no failure.
		if err := st.control.Err(); !st.ended.Load() {
			return err
		}
	}
	if failure := st.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// usable returns why no more can be done in the step, if so.
func (st *step) usable() error {
	if st.ended.Load() {
		return tensor.Errorf(tensor.FailedPrecondition, "the scope's Run has returned; start another")
	}
	return st.err()
}

// rootCause returns a device's error, unless that only echoes the step's failure.
func (st *step) rootCause(err error) error {
	if err == nil || cancellation.Only(st.ctx, err) {
		return st.control.Err()
	}
	return err
}

// reject fails the step with an error that no device has seen, and returns the step's first failure.
func (st *step) reject(t *target, name, line string, cause error) error {
	err := &customdevice.CallError{Call: name, Line: line, Err: cause}
	if t != nil {
		err.Device = t.device.Name()
	}
	st.control.Fail(err)
	return st.usable()
}

// fail fails the step with a device's error, and returns the root cause.
func (st *step) fail(err error) error {
	err = st.rootCause(err)
	st.control.Fail(err)
	return err
}

func (s *Scope) failed(err error) Handle {
	v := &value{err: err}
	if s != nil {
		v.target = s.target
	}
	return Handle{v}
}
