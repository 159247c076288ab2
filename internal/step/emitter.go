package step

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/ir"
)

// An Emitter lets a built-in decomposition or gradient write to a scope. It is an [ir.Emitter].
type Emitter struct{ Scope *Scope }

// Emit issues an op that has so many results.
func (e Emitter) Emit(count int, op string, attrs ir.Attrs, operands ...ir.Value) []ir.Value {
	results := make([]Handle, count)
	e.Scope.Issue(results, op, customdevice.Attrs(attrs).Clone(), HandlesOf(operands))
	return ValuesOf(results)
}

// ValueOf returns a handle as an emitter takes it.
func ValueOf(h Handle) ir.Value { return ir.Value{Type: driver.IR(h.Type()), Ref: h} }

// HandleOf undoes [ValueOf]. It gives the zero Handle for the zero Value.
func HandleOf(v ir.Value) Handle {
	h, _ := v.Ref.(Handle)
	return h
}

// ValuesOf is [ValueOf] for each handle.
func ValuesOf(handles []Handle) []ir.Value {
	values := make([]ir.Value, len(handles))
	for i, h := range handles {
		values[i] = ValueOf(h)
	}
	return values
}

// HandlesOf is [HandleOf] for each value.
func HandlesOf(values []ir.Value) []Handle {
	handles := make([]Handle, len(values))
	for i, v := range values {
		handles[i] = HandleOf(v)
	}
	return handles
}
