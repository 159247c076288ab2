package autodiff

import (
	"github.com/lockstep/lockstep/internal/backprop"
	"github.com/lockstep/lockstep/ops"
)

// Rows are a gradient that may be row-sparse: it has Values in the rows that Indices name, and zeros in all others.
//
// Shapes are fixed before a step runs, so Indices has one entry for each lookup, even where lookups repeat a row. The spare
// entries have the index -1, and zeros as their values. For a sharded table both handles are per-device, and each replica has
// the gradient of the rows that it holds.
type Rows struct {
	Indices ops.Handle // a vector of int64, or the zero Handle if Values is the whole gradient
	Values  ops.Handle // the zero Handle if there is no gradient
}

// SparseGradients is like [Gradients], but gives a row-sparse gradient to each mirrored source that the target uses only
// through [ops.Gather] along axis 0, as an embedding uses its table. Other sources get their dense gradient.
//
// A sparse gradient names each row once. The replicas exchange only the rows that they have looked up, and add up the
// repeated ones in a fixed order. A sparse gradient cannot be differentiated again.
func SparseGradients[S ops.Source](t *Tape, target ops.Handle, sources ...S) []Rows {
	gradients := make([]Rows, len(sources))
	for i, g := range backprop.SparseGradients((*backprop.Tape)(t), target, sources...) {
		gradients[i] = Rows(g)
	}
	return gradients
}
