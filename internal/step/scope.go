package step

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/invalid"
)

// A Scope is an ops.Scope, whose documentation covers the methods that the two share. It never changes once it has
// been handed out, and its methods are safe on a nil or zero one unless they are for traces.
type Scope struct {
	step   *step
	target *target // nil if ops run where their operands are

	mode    uint8
	part    *part
	region  *region
	segment *Segment
	note    string // follows the caller's line
	drawing bool   // its ops are those of one random draw

	seesParts bool // its ops stand in for one on sharded values
}

var errNoScope = invalid.Argument("the scope is nil or zero; use the one that ops.Run passes")

// Valid reports whether the scope has a step.
func (s *Scope) Valid() bool { return s != nil && s.step != nil }

// Context returns the step's context.
func (s *Scope) Context() context.Context {
	if !s.Valid() {
		return context.Background()
	}
	return s.step.ctx
}

// Device returns the scope's device, or nil.
func (s *Scope) Device() customdevice.Device {
	if !s.Valid() || s.target == nil {
		return nil
	}
	return s.target.device
}

// On returns the scope on another device.
func (s *Scope) On(device customdevice.Device) *Scope {
	if !s.Valid() {
		return s
	}
	derived := new(*s)
	derived.target = nil
	if device == nil {
		return derived
	}
	if err := derived.aim(device); err != nil {
		derived.Fail("Scope", err)
	}
	return derived
}

// aim sets the scope's target. It calls the device, which may panic, and must not then keep the mutex.
func (s *Scope) aim(device customdevice.Device) (err error) {
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	s.target, err = s.step.targetFor(device)
	return err
}

// Err returns why the step has failed, if it has so far.
func (s *Scope) Err() error {
	if !s.Valid() {
		return errNoScope
	}
	return s.step.usable()
}

// Fail fails the step, and returns a failed handle.
func (s *Scope) Fail(name string, cause error) Handle {
	if !s.Valid() {
		return s.failed(errNoScope)
	}
	if cause == nil {
		cause = invalid.Argument("the step was failed with a nil error")
	}
	return s.failed(s.step.reject(s.target, name, s.line(), cause))
}

// Keep lets h outlive the step.
func (s *Scope) Keep(h Handle) Handle {
	if !s.Valid() || h.value == nil {
		return h
	}
	s.step.mu.Lock()
	defer s.step.mu.Unlock()
	if h.value.step == s.step {
		s.step.pin(h.value)
		h.value.keep = true
	}
	return h
}

// In returns the scope in another mode.
func (s *Scope) In(mode uint8) *Scope {
	if !s.Valid() {
		return s
	}
	derived := *s
	derived.mode = mode
	return &derived
}

// Within returns the scope for the ops of some part of a model that is no Go code, which errors name beside the line.
func (s *Scope) Within(part string) *Scope {
	if !s.Valid() {
		return s
	}
	derived := *s
	derived.note += ", in " + part
	return &derived
}

// line says where an op comes from.
func (s *Scope) line() string { return callsite.User() + s.note }

// Mode returns the scope's mode, or 0.
func (s *Scope) Mode() uint8 {
	if !s.Valid() {
		return 0
	}
	return s.mode
}
