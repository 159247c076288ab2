package backprop

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
)

// builtInRule returns the gradient in an op's record as a Rule.
func builtInRule(op *catalog.Op) Rule {
	return func(s *ops.Scope, call *Call) []ops.Handle {
		e := emitter{step.Emitter{Scope: (*step.Scope)(s)}}
		return step.As[ops.Handle](step.HandlesOf(op.Differentiate(e, catalog.Backward{
			Attrs:     ir.Attrs(call.Attrs),
			Operands:  valuesOf(call.Operands),
			Results:   valuesOf(call.Results),
			Gradients: valuesOf(call.Gradients),
			Wanted:    call.Wanted,
			Devices:   e,
		})))
	}
}

func valuesOf(handles []ops.Handle) []ir.Value { return step.ValuesOf(step.Handles(handles)) }

// An emitter is also the [ir.Devices] of the gradients that cross devices.
type emitter struct{ step.Emitter }

func (emitter) Replicas(v ir.Value) int     { return customdevice.Replicas(deviceOf(v)) }
func (emitter) Together(a, b ir.Value) bool { return deviceOf(a) == deviceOf(b) }
func (e emitter) On(v ir.Value) ir.Emitter  { return step.Emitter{Scope: e.Scope.On(deviceOf(v))} }

func (e emitter) CopyTo(x, like ir.Value) ir.Value {
	return step.ValueOf(e.Scope.On(deviceOf(like)).Copy(step.HandleOf(x)))
}

func (e emitter) PackLike(parts []ir.Value, like ir.Value) ir.Value {
	attrs := driver.PackAttrs(deviceOf(like), step.HandleOf(like).Type())
	return e.On(like).Emit(1, customdevice.OpPack, ir.Attrs(attrs), parts...)[0]
}

func deviceOf(v ir.Value) customdevice.Device { return step.HandleOf(v).Device() }
