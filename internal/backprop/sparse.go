package backprop

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/sharded"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// Rows are autodiff.Rows.
type Rows struct{ Indices, Values ops.Handle }

// SparseGradients is autodiff.SparseGradients.
func SparseGradients[S ops.Source](t *Tape, target ops.Handle, sources ...S) []Rows {
	t = cmp.Or(t, &Tape{})
	reads, gradients := readsOf(t, sources), make([]Rows, len(sources))
	p, err := t.walkBack(target, reads, walk{sparse: true})
	if err == nil {
		for i, whole := range p.collect(reads) {
			gradients[i].Values = whole
			if lookups := p.lookupsOf(reads[i]); !lookups.Indices.IsZero() {
				gradients[i] = SumRows(t.scope, reads[i][0].Type(), lookups)
			}
		}
		err = t.scope.Err()
	}
	if err != nil {
		return slices.Repeat([]Rows{{Values: t.scope.Fail("Gradient", err)}}, len(sources))
	}
	return gradients
}

// Lookups are each replica's own indices into a table, with the gradient of each row that it got. They may repeat rows, and are
// no gradient until [SumRows] has added them up.
type Lookups struct{ Indices, Values ops.Handle }

// SumRows returns the gradient of a table of the given type, from the lookups of all parts.
func SumRows(s *ops.Scope, table customdevice.Type, parts ...Lookups) Rows {
	if len(parts) == 0 || slices.ContainsFunc(parts, func(l Lookups) bool { return l.Indices.IsZero() }) {
		failed := s.Fail("Gradient", invalid.Argument("SumRows needs at least one part, and lookups in each; a source that has none gets its gradient from Partial.Total"))
		return Rows{failed, failed}
	}
	all := joinLookups(s, parts)
	s = on(s, all.Indices)
	// Each lookup keeps its place on the way, so the sums have the same order whoever makes them.
	indices, values := sharded.ToHolders(s, table, all.Indices, all.Values)
	sums := ops.ApplyN(s, 2, catalog.Own("Coalesce"), nil, indices, values)
	sharded.MarkHeld(s, table, sums[1])
	return Rows{Indices: sums[1], Values: sums[0]}
}

func joinLookups(s *ops.Scope, parts []Lookups) Lookups {
	switch len(parts) {
	case 0:
		return Lookups{}
	case 1:
		return parts[0]
	}
	var indices, values []ops.Handle
	for _, part := range parts {
		indices, values = append(indices, part.Indices), append(values, part.Values)
	}
	s = on(s, indices[0])
	return Lookups{ops.Concat(s, 0, indices...), ops.Concat(s, 0, values...)}
}

// findTables marks the reads of the sources that are only looked up on the way to the target.
func (p *pass) findTables(path []*Call, target ops.Handle, reads [][]ops.Handle) {
	leadsToTarget, usedWhole := map[ops.Handle]bool{target: true}, map[ops.Handle]bool{target: true}
	for _, call := range slices.Backward(path) {
		if !slices.ContainsFunc(call.Results, func(h ops.Handle) bool { return leadsToTarget[h] }) {
			continue // the target does not depend on this call, which may compute a metric
		}
		axis, isPiece := pieceAxis(call)
		isLookup := isPiece && call.Name == "Gather" && axis == 0
		for i, h := range call.Operands {
			if call.Wanted[i] {
				leadsToTarget[h], usedWhole[h] = true, usedWhole[h] || !isLookup
			}
		}
		for _, h := range call.Results { // its gradient has further to go
			usedWhole[h] = true
		}
	}
	for _, handles := range reads {
		isTable := !slices.ContainsFunc(handles, func(h ops.Handle) bool { return usedWhole[h] || isPerDevice(h) })
		for _, h := range handles {
			p.sums[h].ofTable = isTable
		}
	}
}

func (p *pass) lookupsOf(reads []ops.Handle) Lookups {
	var all []Lookups
	for _, table := range reads {
		s := on(p.scope, table)
		for _, call := range p.sums[table].lookups {
			indices := ops.Reshape(s, ops.Cast(s, call.Operands[1], tensor.Int64), -1)
			values := ops.Reshape(s, call.Gradients[0], slices.Concat([]int{-1}, table.Type().Shape()[1:])...)
			switch {
			case isPerDevice(indices):
			case isPerDevice(values): // the replicas have their own gradients of the same rows
				indices = vary(s, indices)
			default: // the gradient has been summed already, and must count once
				isFirst := isFirstReplica(s)
				indices = ops.Where(s, isFirst, indices, ops.Scalar(s, indices, -1))
				values = ops.Where(s, isFirst, values, ops.Scalar(s, values, 0))
			}
			all = append(all, Lookups{indices, values})
		}
	}
	return joinLookups(p.scope, all)
}
