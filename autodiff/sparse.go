package autodiff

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

// Rows are a gradient that may be row-sparse: it has Values in the rows that Indices name, and zeros in all others.
//
// Shapes are fixed before a step runs, so there is a place for each lookup, whether or not it repeats a row. Those that are
// not needed have the index -1, and zeros. For a sharded table both are per-device, and each replica has the rows that it holds.
type Rows struct {
	Indices ops.Handle // a vector of int64, or the zero Handle if Values is the whole gradient
	Values  ops.Handle // the zero Handle if there is no gradient
}

// SparseGradients is [Gradients], but gives a row-sparse gradient to each mirrored source that the target depends on only
// through ops.Gather along axis 0, as on an embedding's table. It names each row once. The replicas exchange only the rows that
// they have looked up, and add up those of one index in a fixed order. Such a gradient has no gradient of its own.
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

// AddSparsePart is [AddPart], but leaves out of the accumulation the sources that [SparseGradients] would give rows. For each of
// those it returns the part's lookups. For any other, both handles are zero.
func AddSparsePart[S ops.Source](s *ops.Scope, sofar Partial, target func(*ops.Scope) ops.Handle, sources ...S) (Partial, []Lookups) {
	return addPart(s, sofar, target, sources, walk{summed: true, sparse: true})
}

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
