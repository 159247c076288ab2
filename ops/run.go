package ops

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/tensor"
)

// An Option configures one step.
type Option func(*settings)

type settings = step.Options

// WithoutCopies makes it an error to use a handle on another device than its own, where it would be copied over.
// [Copy] still works.
func WithoutCopies() Option { return func(o *settings) { o.RefuseCopies = true } }

// Run calls body with a scope on the device, waits for the work that it issued, and releases its handles.
// With a nil device, each op runs where its operands are.
//
// The step fails if an op does, if body returns an error, or if ctx ends. Run then returns the root cause, and
// the step has no effect on any variable. If body panics, Run cleans up and lets the panic continue.
func Run(ctx context.Context, device customdevice.Device, body func(*Scope) error, options ...Option) (err error) {
	if ctx == nil || body == nil {
		return invalid.Argument("ops.Run needs a context and a function")
	}
	var chosen settings
	option.Apply(&chosen, options)
	return step.Run(ctx, device, chosen, func(s *step.Scope) error { return body((*Scope)(s)) })
}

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
