package ops

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/invalid"
)

// A Scope says which step an op belongs to, and on which device it runs. It is safe for concurrent use, but only
// until its [Run] returns, and not from inside a call to one of its devices.
type Scope struct {
	step   *step
	target *target // nil if ops run where their operands are
	setting
}

var errNoScope = invalid.Argument("the scope is nil or zero; use the one that ops.Run passes")

func (s *Scope) valid() bool { return s != nil && s.step != nil }

// Context returns the step's context, which ends when the step fails or is over.
func (s *Scope) Context() context.Context {
	if !s.valid() {
		return context.Background()
	}
	return s.step.ctx
}

// Device returns the device that the scope's ops run on, or nil if each runs where its operands are.
func (s *Scope) Device() customdevice.Device {
	if !s.valid() || s.target == nil {
		return nil
	}
	return s.target.device
}

// On returns a scope of the same step on another device, which may be nil.
func (s *Scope) On(device customdevice.Device) *Scope {
	if !s.valid() {
		return s
	}
	derived := &Scope{step: s.step, setting: s.setting}
	if device == nil {
		return derived
	}
	var err error
	s.step.mu.Lock()
	derived.target, err = s.step.targetFor(device)
	s.step.mu.Unlock()
	if err != nil {
		derived.Fail("Scope", err)
	}
	return derived
}

// Err returns why the step has failed, without waiting for queued work.
func (s *Scope) Err() error {
	if !s.valid() {
		return errNoScope
	}
	return s.step.usable()
}

// Fail fails the step as an op of the given name would, and returns a failed handle. It lets functions that are
// built from ops report their own errors in the same way.
func (s *Scope) Fail(name string, cause error) Handle {
	if !s.valid() {
		return s.failed(errNoScope)
	}
	if cause == nil {
		cause = invalid.Argument("the step was failed with a nil error")
	}
	return s.failed(s.step.reject(s.target, name, callsite.User(), cause))
}

// Keep lets h outlive the step, if the step succeeds, and returns it. The handle can then be read, and used in
// any steps at once, until it is released.
func (s *Scope) Keep(h Handle) Handle {
	if !s.valid() || h.value == nil {
		return h
	}
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	if h.value.step == s.step {
		h.value.keep = true
	}
	return h
}

// notify tells the observers of something that is no op, such as a copy to or from the host.
func (st *step) notify(name string, attrs attrs, operands, results []Handle) {
	st.mu.Lock()
	observers := st.observers
	st.mu.Unlock()
	if len(observers) == 0 {
		return
	}
	line := callsite.User()
	for _, o := range observers {
		o.notify(name, attrs, operands, results, line)
	}
}
