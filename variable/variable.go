// Package variable holds the state that lasts from step to step.
//
// A step is a transaction over all variables. It reads one snapshot of them, and sees its own assignments. Those
// take effect together, on every replica, when [ops.Run] succeeds, and not at all if it fails. A step that assigns
// fails with [tensor.Aborted] if a variable that it read has changed since; run it again. A step that only reads
// never aborts, and waits for no other step: at most for a CPU device to finish writing a value that is committed.
package variable

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/internal/sharded"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/internal/txn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A Variable is a value on a device that steps can replace. Its type, shape and kind never change.
// It is safe for concurrent use.
type Variable struct {
	name        string
	attrs       customdevice.Attrs // of its ops
	device      customdevice.Device
	typ         customdevice.Type
	untrainable bool
	versions
}

type versions = txn.Ref

// An Option configures a Variable.
type Option func(*settings)

type settings Variable // so that no option can be applied to one that is in use

// WithValuePerDevice lets each replica hold a value of its own. Without it a variable is mirrored, and accepts only
// mirrored values, so that the replicas cannot drift apart.
func WithValuePerDevice() Option { return func(v *settings) { v.typ.Kind = customdevice.PerDevice } }

// WithoutTraining marks state that is no parameter, such as a running mean. Optimizers leave it alone.
func WithoutTraining() Option { return func(v *settings) { v.untrainable = true } }

// New returns a variable on the device. Its first value, the same on every replica, is whatever [ops.Const] takes,
// or a kept handle. The name shows in errors, logs and files. A device with [parallel.WithSharding] shards it if it is large.
func New(ctx context.Context, device customdevice.Device, name string, initial any, options ...Option) (*Variable, error) {
	if name == "" {
		return nil, invalid.Argument("a variable needs a name")
	}
	v := &Variable{name: name, attrs: customdevice.Attrs{"name": name}}
	option.Apply((*settings)(v), options)
	var first ops.Handle
	err := ops.Run(ctx, device, func(s *ops.Scope) error {
		x := place(s, initial, v.typ.Kind)
		if v.typ.Kind == customdevice.PerDevice {
			x = parallel.Vary(s, x)
		} else if x.Type().Kind == customdevice.PerDevice {
			return invalid.Argument("the first value is per-device; reduce it, or pass variable.WithValuePerDevice")
		}
		x = laidOut(s, x, (*step.Scope)(s).Shards(x.Type()))
		first = s.Keep(ops.Apply(s, "CreateVariable", v.attrs, x))
		v.versions = txn.RefTo(txn.NewCell((*step.Scope)(s), name, step.Handle(first)))
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("creating variable %q: %w", name, err)
	}
	v.device, v.typ = first.Device(), first.Type()
	return v, nil
}

// place is [parallel.Replicate], but uploads only this process's rows of host data that is to be sharded.
func place(s *ops.Scope, initial any, kind customdevice.Kind) ops.Handle {
	switch initial := initial.(type) {
	case ops.Handle:
		return parallel.Replicate(s, initial)
	case sharded.First:
		return sharded.Place(s, initial.Whole, initial.Own)
	}
	t, err := tensor.From(initial)
	if err != nil {
		return parallel.Replicate(s, initial) // which says why
	}
	whole := customdevice.TypeOf(t)
	if kind == customdevice.PerDevice || !(*step.Scope)(s).Shards(whole) {
		return parallel.Replicate(s, t)
	}
	own, _ := t.Rows(sharded.OwnRows(s.Device(), t.Shape())) // which lie within it
	return sharded.Place(s, whole, own)
}

// laidOut returns a value as a sharded one, or as one that is not.
func laidOut(s *ops.Scope, x ops.Handle, sharded bool) ops.Handle {
	if sharded {
		return ops.Handle((*step.Scope)(s).Split(step.Handle(x)))
	}
	return ops.Handle((*step.Scope)(s).Whole(step.Handle(x)))
}

// Name returns the variable's name.
func (v *Variable) Name() string { return v.name }

// String describes the variable, without its value. To get that, use ops.Eval(ctx, nil, v.Read).
func (v *Variable) String() string {
	if v == nil || v.device == nil {
		return "<no variable>"
	}
	return fmt.Sprintf("%s variable %q, %v on %v", v.layout(), v.name, v.typ, v.device.Name().Short())
}

func (v *Variable) layout() string {
	if v.Sharded() {
		return "sharded"
	}
	return v.typ.Kind.String()
}

// Device returns the device that holds the variable, on which its ops run.
func (v *Variable) Device() customdevice.Device { return v.device }

// Type returns the variable's element type, kind and shape.
func (v *Variable) Type() customdevice.Type { return v.typ }

// Trainable reports whether the variable was made without [WithoutTraining].
func (v *Variable) Trainable() bool { return !v.untrainable }

// Sharded reports whether each replica holds only some of the variable's rows, as [parallel.WithSharding] has them do.
func (v *Variable) Sharded() bool { return v != nil && v.device != nil && txn.CellOf(v).Sharded }

// Read returns the variable's value as the step sees it. Later assignments do not change the handle.
func (v *Variable) Read(s *ops.Scope) ops.Handle {
	return v.use(s, "ReadVariable", func(s *ops.Scope, u *txn.Use) ops.Handle {
		return ops.Handle(u.Read(func(current step.Handle) step.Handle {
			return step.Handle(ops.Apply(s, "ReadVariable", v.attrs, ops.Handle(current)))
		}))
	})
}

// Reads implements [ops.Source]: the gradient of a variable is the sum over all of the step's reads of it.
func (v *Variable) Reads(s *ops.Scope) (reads []ops.Handle) {
	failed := v.use(s, "ReadVariable", func(_ *ops.Scope, u *txn.Use) ops.Handle {
		reads = step.As[ops.Handle](u.Reads())
		return ops.Handle{}
	})
	if !failed.IsZero() {
		return []ops.Handle{failed}
	}
	return reads
}

// Assign replaces the variable's value with x, which has its type and shape.
func (v *Variable) Assign(s *ops.Scope, x ops.Handle) { v.assign(s, "AssignVariable", x, false) }

// AssignAdd adds x, which has the variable's type and shape.
func (v *Variable) AssignAdd(s *ops.Scope, x ops.Handle) { v.assign(s, "AssignAddVariable", x, true) }

// AssignSub subtracts x, which has the variable's type and shape.
func (v *Variable) AssignSub(s *ops.Scope, x ops.Handle) { v.assign(s, "AssignSubVariable", x, true) }

func (v *Variable) assign(s *ops.Scope, op string, x ops.Handle, fromOld bool) {
	v.use(s, op, func(s *ops.Scope, u *txn.Use) ops.Handle {
		if err := v.checkAssignable(x); err != nil {
			return s.Fail(op, err)
		}
		if x.Type().Kind != v.typ.Kind {
			x = parallel.Vary(s, x)
		}
		x = laidOut(s, x, v.Sharded())
		operands := []ops.Handle{x}
		if fromOld {
			operands = []ops.Handle{ops.Handle(u.Current()), x}
		}
		next := s.Keep(ops.Apply(s, op, v.attrs, operands...))
		u.Assign(step.Handle(next))
		return next
	})
}

func (v *Variable) checkAssignable(x ops.Handle) error {
	switch t := x.Type(); {
	case x.Err() != nil:
		return fmt.Errorf("variable %q: %w", v.name, x.Err())
	case t.Kind == customdevice.PerDevice && v.typ.Kind == customdevice.Mirrored:
		return invalid.Argument("variable %q is mirrored and the value is per-device, so the replicas would drift apart; reduce it first, as with parallel.AllReduce", v.name)
	case !t.Fits(v.typ):
		return invalid.Argument("variable %q is %v and the value is %v; cast or reshape it", v.name, v.typ, t)
	}
	return nil
}

// Destroy frees the variable's value, once the steps that are reading it have ended. Later use is
// FailedPrecondition. It works even if ctx has ended or the device is closed, and destroying again does nothing.
// A variable whose device is being closed needs no Destroy. Each process destroys its own, and waits for no other.
func (v *Variable) Destroy(ctx context.Context) {
	if v == nil || v.device == nil || ctx == nil {
		return
	}
	// The op is only a notice to the device, so its failure changes nothing. A process may be cleaning up after a failure of its
	// own, so the step must not meet the others' next.
	_ = step.RunAlone(context.WithoutCancel(ctx), v.device, func(alone *step.Scope) error {
		s := (*ops.Scope)(alone)
		return txn.With(alone, txn.CellOf(v), func(u *txn.Use) {
			last := ops.Handle(u.Current())
			if v.Sharded() {
				last = sharded.Parts(s, last)
			}
			ops.ApplyN(s, 0, "DestroyVariable", v.attrs, last)
		})
	})
	txn.CellOf(v).Destroy()
}

// use calls f with the step's view of the variable, and a scope on its device.
func (v *Variable) use(s *ops.Scope, op string, f func(*ops.Scope, *txn.Use) ops.Handle) (result ops.Handle) {
	if v == nil || v.device == nil {
		return s.Fail(op, errNoVariable)
	}
	if s.Device() != v.device {
		s = s.On(v.device)
	}
	err := txn.With((*step.Scope)(s), txn.CellOf(v), func(u *txn.Use) { result = f(s, u) })
	if err != nil {
		return s.Fail(op, err)
	}
	return result
}

var errNoVariable = invalid.Argument("the variable is nil or zero; make one with variable.New")
