package variable

import (
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/sharded"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// ReadRows returns the variable's rows at a vector of int64 indices, with zeros for an index that is out of range, such as -1.
// It is for optimizers, and no gradient flows through it: a model looks rows up with [ops.Gather].
//
// Each replica gets only the rows that it holds of a variable that is sharded, and zeros for the others.
func (v *Variable) ReadRows(s *ops.Scope, indices ops.Handle) ops.Handle {
	table := v.Read(s)
	s, table, indices = held(s, table, indices)
	return ops.Apply(s, catalog.Own("PickRows"), nil, table, indices)
}

// AssignRows replaces the rows that [Variable.ReadRows] would give. Of several for one index, the last stays. A CPU device
// writes only those rows, once the step has succeeded, unless somebody can still see the old value.
func (v *Variable) AssignRows(s *ops.Scope, indices, rows ops.Handle) {
	whole := v.Read(s)
	s, table, indices := held(s, whole, indices)
	next := ops.Apply(s, catalog.Own("PutRows"), nil, table, indices, rows)
	if step.Handle(whole).Sharded() {
		next = ops.Handle((*step.Scope)(s).FromParts(step.Handle(next), v.typ))
	}
	v.Assign(s, next)
}

// held returns a scope on the table's device, what each replica holds of the table, and the indices into that.
func held(s *ops.Scope, table, indices ops.Handle) (_ *ops.Scope, own, within ops.Handle) {
	s = s.On(table.Device())
	if !step.Handle(table).Sharded() {
		return s, table, indices
	}
	if indices.DType() == tensor.Int64 { // or else the op says what is wrong
		indices = ops.Sub(s, indices, sharded.FirstRows(s, table.Type().Shape()))
	}
	return s, sharded.Parts(s, table), indices
}
