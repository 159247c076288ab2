package variable

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/sharded"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// ReadRows returns the variable's rows at a vector of int64 indices, with zeros for an index that is out of range, such as -1.
// It is for optimizers, and no gradient flows through it: a model looks rows up with [ops.Gather].
//
// With the indices of a sparse gradient, no row travels between replicas if the variable has the table's shape.
func (v *Variable) ReadRows(s *ops.Scope, indices ops.Handle) ops.Handle {
	table := v.Read(s)
	s = s.On(table.Device())
	if sharded.Holds(table, indices) {
		table, indices = ownRows(s, table, indices)
	}
	return ops.StopGradient(s, ops.Apply(s, catalog.Own("PickRows"), nil, table, indices))
}

// AssignRows replaces the rows that [Variable.ReadRows] would give. Of several for one index, the last stays. A mirrored variable
// takes per-device indices as those of all replicas in turn. A CPU device writes only those rows, once the step has succeeded,
// unless somebody can still see the old value.
func (v *Variable) AssignRows(s *ops.Scope, indices, rows ops.Handle) {
	table := v.Read(s)
	if table.Err() != nil {
		return
	}
	s = s.On(v.device)
	switch {
	case v.typ.Kind == customdevice.PerDevice || sharded.Holds(table, indices):
	case indices.Type().Kind == customdevice.PerDevice:
		indices, rows = sharded.ToHolders(s, v.typ, indices, parallel.Vary(s, rows))
	case rows.Type().Kind == customdevice.PerDevice:
		s.Fail("AssignVariable", v.checkAssignable(rows))
	}
	if v.Sharded() {
		table, indices = ownRows(s, table, indices)
	}
	next := ops.Apply(s, catalog.Own("PutRows"), nil, table, indices, rows)
	if v.Sharded() {
		next = ops.Handle((*step.Scope)(s).FromParts(step.Handle(next), v.typ))
	}
	v.Assign(s, next)
}

// ownRows returns what each replica holds of a sharded table, and the indices into that.
func ownRows(s *ops.Scope, table, indices ops.Handle) (own, within ops.Handle) {
	if indices.DType() == tensor.Int64 { // or else the op says what is wrong
		indices = ops.Sub(s, indices, sharded.FirstRows(s, table.Type().Shape()))
	}
	return sharded.Parts(s, table), indices
}
