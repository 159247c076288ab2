package ops

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/step"
)

// A Scope says which step an op belongs to, and on which device it runs. It is safe for concurrent use, but only
// until its [Run] returns, and not from inside a call to one of its devices.
type Scope step.Scope

func (s *Scope) engine() *step.Scope { return (*step.Scope)(s) }

// Context returns the step's context, which ends when the step fails or is over.
func (s *Scope) Context() context.Context { return s.engine().Context() }

// Device returns the device that the scope's ops run on, or nil if each runs where its operands are.
func (s *Scope) Device() customdevice.Device { return s.engine().Device() }

// On returns a scope of the same step on another device, which may be nil.
func (s *Scope) On(device customdevice.Device) *Scope { return (*Scope)(s.engine().On(device)) }

// Err returns why the step has failed, without waiting for queued work.
func (s *Scope) Err() error { return s.engine().Err() }

// Fail fails the step as an op of the given name would, and returns a failed handle. It lets functions that are
// built from ops report their own errors in the same way.
func (s *Scope) Fail(name string, cause error) Handle { return Handle(s.engine().Fail(name, cause)) }

// Keep lets h outlive the step, if the step succeeds, and returns it. The handle can then be read, and used in
// any steps at once, until it is released.
func (s *Scope) Keep(h Handle) Handle { return Handle(s.engine().Keep(h.engine())) }

// Tidy calls body, and then releases the handles that were made through body's scope, except those that it returns
// or keeps. Tapes that were started through that scope end. It saves memory in a step that works in stages.
// Under a tape from outside it releases nothing, since the gradient will need it.
func (s *Scope) Tidy(body func(*Scope) []Handle) []Handle {
	var inner func(*step.Scope) []step.Handle
	if body != nil {
		inner = func(s *step.Scope) []step.Handle { return step.Handles(body((*Scope)(s))) }
	}
	return step.As[Handle](s.engine().Tidy(inner))
}

// A Mode tells layers such as dropout what a step is for. A scope starts with none, which those layers refuse.
type Mode uint8

// The modes.
const (
	Training Mode = iota + 1
	Inference
)

// In returns the same scope in the given mode.
func (s *Scope) In(mode Mode) *Scope { return (*Scope)(s.engine().In(uint8(mode))) }

// Mode returns the scope's mode, or 0 if it has none.
func (s *Scope) Mode() Mode { return Mode(s.engine().Mode()) }
