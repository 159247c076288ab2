package train

import (
	"slices"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/backprop"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
)

// A SparseOptimizer can also take row-sparse gradients, as all of this package's can.
type SparseOptimizer interface {
	Optimizer
	// UpdateSparse is Update for what autodiff.SparseGradients gives. A row that a gradient does not name is left alone, and so
	// is its state: momentum and weight decay act on a row only in the steps that look it up.
	//
	// The rows of a sharded table are per-device. So that sharding changes no result, work on each row by itself, take
	// the norm of all from [ClipSparseNorm], and draw no random values in their shape.
	UpdateSparse(s *ops.Scope, gradients []autodiff.Rows, rate ops.Handle)
}

// asRows takes whole gradients.
func asRows(gradients []ops.Handle) []autodiff.Rows {
	rows := make([]autodiff.Rows, len(gradients))
	for i, g := range gradients {
		rows[i].Values = g
	}
	return rows
}

func valuesOf(gradients []autodiff.Rows) []ops.Handle {
	values := make([]ops.Handle, len(gradients))
	for i, g := range gradients {
		values[i] = g.Values
	}
	return values
}

func isSparse(g autodiff.Rows) bool { return !g.Indices.IsZero() }

// applyGradients has any optimizer take whole gradients, and one that can take sparse ones.
func applyGradients(s *ops.Scope, o Optimizer, gradients []autodiff.Rows, rate ops.Handle) {
	first := slices.IndexFunc(gradients, isSparse)
	if first < 0 {
		o.Update(s, valuesOf(gradients), rate)
	} else if sparse, ok := o.(SparseOptimizer); ok {
		sparse.UpdateSparse(s, gradients, rate)
	} else {
		s.Fail("Update", invalid.Argument("parameter %q has a row-sparse gradient, and its optimizer is no train.SparseOptimizer; "+
			"give it an UpdateSparse method, or train that parameter with one of this package's", o.Parameters()[first].Name()))
	}
}

// lookups have two handles for each parameter, so that they can pass through a trace: the indices into it, and the gradients of
// those rows. Both are zero unless it is a table. A job that is not sparse has none.
type lookups []ops.Handle

func lookupsOf(rows []backprop.Lookups) (l lookups) {
	for _, r := range rows {
		l = append(l, r.Indices, r.Values)
	}
	return l
}

// splitLookups takes apart a list that begins with them.
func (w *work) splitLookups(handles []ops.Handle) (_ lookups, rest []ops.Handle) {
	length := 2 * len(w.job.Optimizer.Parameters())
	if !w.job.Sparse || len(handles) < length {
		return nil, handles
	}
	return lookups(handles[:length:length]), handles[length:]
}

// joinLookups takes over those of all parts.
func joinLookups(s *ops.Scope, parts []lookups) (joined lookups) {
	for i := 0; s.Err() == nil && i < len(parts[0]); i++ {
		var each []ops.Handle
		for _, part := range parts {
			if !part[i].IsZero() {
				each = append(each, part[i])
			}
		}
		var all ops.Handle
		if each != nil {
			all = ops.Concat(s.On(each[0].Device()), 0, each...)
		}
		for _, h := range each {
			h.Release()
		}
		joined = append(joined, all)
	}
	return joined
}

// withTables adds the gradients of the tables to the whole ones of the other parameters.
func (w *work) withTables(s *ops.Scope, whole []ops.Handle, l lookups) []autodiff.Rows {
	gradients := asRows(whole)
	for i := 0; i < len(l)/2 && s.Err() == nil; i++ {
		table, own := w.job.Optimizer.Parameters()[i], backprop.Lookups{Indices: l[2*i], Values: l[2*i+1]}
		switch {
		case own.Indices.IsZero():
		case whole[i].IsZero():
			gradients[i], w.hasTables = autodiff.Rows(backprop.SumRows(s, table.Type(), own)), true
		default:
			s.Fail("Gradient", invalid.Argument("parameter %q is only looked up in one micro-batch, and used whole in another; use it alike in all, or leave out Sparse", table.Name()))
		}
	}
	return gradients
}

// coversRowsOf reports whether a gradient has the given type or, if it is sparse, rows of that type for its indices.
func coversRowsOf(g autodiff.Rows, t customdevice.Type) bool {
	if !isSparse(g) || len(t.Shape()) == 0 {
		return g.Values.Type().Fits(t)
	}
	return g.Values.Type().Fits(customdevice.NewType(t.DType, slices.Concat(g.Indices.Type().Shape(), t.Shape()[1:])))
}
