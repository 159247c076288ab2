package ops

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/callsite"
)

// A Scope says which step an op belongs to, and on which device it runs. It is safe for concurrent use, but only
// until its [Run] returns, and not from inside a call to one of its devices.
type Scope struct {
	step   *step
	target *target // nil if ops run where their operands are
	setting
}

var errNoScope = invalid("the scope is nil or zero; use the one that ops.Run passes")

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
		cause = invalid("the step was failed with a nil error")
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

// A Record describes an op that has been issued. Its contents must not be changed.
type Record struct {
	Name              string
	Attrs             customdevice.Attrs
	Operands, Results []Handle
	Line              string
}

type observer struct {
	notify func(Record)
	region *region
}

// Observe has notify called after each later op of the step is issued, as a gradient tape needs.
func (s *Scope) Observe(notify func(Record)) {
	if !s.valid() || notify == nil {
		return
	}
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	s.step.observers = append(s.step.observers, observer{notify, s.region})
}

// A Participant holds state for the length of a step, as variables do for their pending assignments.
type Participant interface {
	// Finish is called once, when the devices are done, with the step's error. Kept handles are ready for use.
	// An error from Finish fails the step, for the participants that were attached later too.
	Finish(err error) error
}

// Attach returns the step's participant of type *P, which starts as a zero P, or nil if the step is over.
func Attach[P any, PP interface {
	*P
	Participant
}](s *Scope) *P {
	if !s.valid() {
		return nil
	}
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	if s.step.ended.Load() {
		return nil
	}
	for _, participant := range s.step.attached {
		if p, ok := participant.(PP); ok {
			return p
		}
	}
	p := new(P)
	s.step.attached = append(s.step.attached, PP(p))
	return p
}
