package ops

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/facts"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/internal/slab"
	"github.com/lockstep/lockstep/tensor"
)

// An Option configures one step.
type Option func(*step)

// WithoutCopies makes it an error to use a handle on another device than its own, where it would be copied over.
// [Copy] still works.
func WithoutCopies() Option { return func(st *step) { st.refuseCopies = true } }

func alone(st *step) { st.alone = true }

// Run calls body with a scope on the device, waits for the work that it issued, and releases its handles.
// With a nil device, each op runs where its operands are.
//
// The step fails if an op does, if body returns an error, or if ctx ends. Run then returns the root cause, and
// the step has no effect on any variable. If body panics, Run cleans up and lets the panic continue.
func Run(ctx context.Context, device customdevice.Device, body func(*Scope) error, options ...Option) (err error) {
	if ctx == nil || body == nil {
		return invalid.Argument("ops.Run needs a context and a function")
	}
	st := &step{}
	st.ctx, st.control = customdevice.NewStep(ctx)
	option.Apply(st, options)
	bodyErr := errUnwound
	defer func() { err = st.end(bodyErr) }()
	bodyErr = body((&Scope{step: st}).On(device))
	return nil
}

var errUnwound = tensor.Errorf(tensor.Aborted, "the step's function panicked, or ended its goroutine")

// Eval runs a step, and returns the value of the handle that body gives.
func Eval(ctx context.Context, device customdevice.Device, body func(*Scope) Handle, options ...Option) (t *tensor.Tensor, err error) {
	if body == nil {
		return nil, invalid.Argument("ops.Eval needs a function")
	}
	err = Run(ctx, device, func(s *Scope) (err error) {
		t, err = body(s).Read(ctx)
		return err
	}, options...)
	if err != nil {
		return nil, err
	}
	return t, nil
}

// A step is what the scopes of one Run share.
type step struct {
	ctx     context.Context
	control *customdevice.Step

	refuseCopies bool
	alone        bool   // the other processes of a device that spans them take no part
	stage        *stage // nil unless the step is being traced

	ended   atomic.Bool // set under mu, once the devices have finished
	failure atomic.Pointer[error]

	mu        sync.Mutex // held across each call to a device, so that the calls on a lane never overlap
	targets   []*target
	joints    []*joint // those of the targets
	values    []*value
	spare     slab.Slab[value]
	random    randomness
	calls     int
	observers []observer
	attached  []participant
	types     []customdevice.Type   // scratch
	buffers   []customdevice.Buffer // scratch
}

// A target is a device, with the step's lane on it.
type target struct {
	device   customdevice.Device
	whole    *customdevice.Fallback
	site     customdevice.Site
	parallel bool
	joint    *joint // nil unless the device spans processes, which all take part
}

// targetFor needs the mutex.
func (st *step) targetFor(device customdevice.Device) (*target, error) {
	whole, err := customdevice.NewFallback(device)
	if err != nil {
		return nil, err
	}
	for _, t := range st.targets {
		if t.device == device {
			return t, nil
		}
	}
	if st.stage != nil {
		if device != st.stage.device {
			return nil, errOtherDevice
		}
		whole, _ = customdevice.NewFallback(st.stage.recorder) // which is ours
	}
	t := &target{device: device, whole: whole, site: st.control.NewLane()}
	if spread, ok := customdevice.Find[facts.Spread](device); ok && !st.alone && st.stage == nil && !st.ended.Load() {
		begun, err := spread.Begin(st.control)
		if err != nil {
			return nil, err
		}
		t.joint = &joint{JointStep: begun, line: callsite.User()}
		st.joints = append(st.joints, t.joint)
	}
	t.site.Replicas = customdevice.Replicas(device)
	_, t.parallel = customdevice.Find[customdevice.Topology](device)
	st.targets = append(st.targets, t)
	return t, nil
}

// nextSite needs the mutex.
func (st *step) nextSite(t *target, line string) customdevice.Site {
	site := t.site
	site.Index, site.Line = st.calls, line
	st.calls++
	return site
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
	if ctxErr := st.ctx.Err(); ctxErr != nil && (err == nil || errors.Is(err, ctxErr)) {
		return st.control.Err()
	}
	return err
}

// end waits for the step, and then prepares, votes and commits. Nothing after the vote can fail the step, since other
// processes may have committed it by then.
func (st *step) end(bodyErr error) error {
	st.control.Fail(bodyErr)
	err := st.settle(bodyErr)
	if err == nil {
		err = st.prepare()
	}
	err = st.vote(err)
	for _, participant := range st.attached {
		participant.Finish(err)
	}
	for _, j := range st.joints {
		j.End(err == nil)
	}
	if err != nil {
		st.failure.Store(&err)
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	for i := 0; err != nil && i < len(st.values); i++ {
		st.values[i].release() // keeping takes a step that succeeds
	}
	st.values, st.targets, st.joints, st.observers, st.attached = nil, nil, nil, nil, nil
	st.control.End()
	return err
}

// prepare gives the participants their last chance to refuse the step.
func (st *step) prepare() error {
	for _, participant := range st.attached {
		if p, ok := participant.(preparer); ok {
			if err := p.Prepare(st.propose); err != nil {
				return err
			}
		}
	}
	return nil
}

// settle waits for the devices, and returns the step's root cause.
func (st *step) settle(bodyErr error) error {
	st.mu.Lock()
	defer st.mu.Unlock()
	// Releasing first lets a device that queues reuse each buffer as soon as its last op has run.
	st.values = slices.DeleteFunc(st.values, func(v *value) bool {
		if !v.keep {
			v.release()
		}
		return !v.keep
	})
	for slot, v := range st.values {
		v.slot = slot
	}
	var cause error
	for _, t := range st.targets {
		if err := t.whole.Wait(st.ctx, t.site); err != nil && cause == nil {
			cause = st.rootCause(err)
			st.control.Fail(cause)
		}
	}
	if cause == nil {
		cause = st.control.Err()
	}
	if cause != nil && errors.Is(bodyErr, cause) {
		cause = bodyErr // the same cause, in the caller's words
	}
	if cause != nil {
		st.failure.Store(&cause)
	}
	st.ended.Store(true)
	return cause
}
