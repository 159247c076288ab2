package autodiff

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/ops"
)

// builtInRule returns the gradient in an op's record as a Rule.
func builtInRule(op *catalog.Op) Rule {
	return func(s *ops.Scope, call *Call) []ops.Handle {
		e := emitter{s}
		return handlesOf(op.Differentiate(e, catalog.Backward{
			Attrs:     ir.Attrs(call.Attrs),
			Operands:  valuesOf(call.Operands),
			Results:   valuesOf(call.Results),
			Gradients: valuesOf(call.Gradients),
			Wanted:    call.Wanted,
			Devices:   e,
		}))
	}
}

// An emitter lets a built-in gradient write to a scope. It is an [ir.Emitter] and an [ir.Devices].
type emitter struct{ scope *ops.Scope }

func (e emitter) Emit(results int, op string, attrs ir.Attrs, operands ...ir.Value) []ir.Value {
	return valuesOf(ops.ApplyN(e.scope, results, op, customdevice.Attrs(attrs), handlesOf(operands)...))
}

func (emitter) Replicas(v ir.Value) int     { return customdevice.Replicas(deviceOf(v)) }
func (emitter) Together(a, b ir.Value) bool { return deviceOf(a) == deviceOf(b) }
func (e emitter) On(v ir.Value) ir.Emitter  { return emitter{e.scope.On(deviceOf(v))} }

func (e emitter) CopyTo(x, like ir.Value) ir.Value {
	return valueOf(ops.Copy(e.scope.On(deviceOf(like)), handleOf(x)))
}

func (e emitter) PackLike(parts []ir.Value, like ir.Value) ir.Value {
	attrs := driver.PackAttrs(deviceOf(like), handleOf(like).Type())
	return e.On(like).Emit(1, customdevice.OpPack, ir.Attrs(attrs), parts...)[0]
}

func valueOf(h ops.Handle) ir.Value { return ir.Value{Type: driver.IR(h.Type()), Ref: h} }

// handleOf gives the zero Handle for the zero Value.
func handleOf(v ir.Value) ops.Handle {
	h, _ := v.Ref.(ops.Handle)
	return h
}

func deviceOf(v ir.Value) customdevice.Device { return handleOf(v).Device() }

func valuesOf(handles []ops.Handle) []ir.Value {
	values := make([]ir.Value, len(handles))
	for i, h := range handles {
		values[i] = valueOf(h)
	}
	return values
}

func handlesOf(values []ir.Value) []ops.Handle {
	handles := make([]ops.Handle, len(values))
	for i, v := range values {
		handles[i] = handleOf(v)
	}
	return handles
}
