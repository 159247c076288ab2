package nn

import (
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// Embedding looks up a vector for each integer of its input. An index out of range is an error.
type Embedding struct {
	Weight *variable.Variable // [count, features]
	// Padding, if set, is an index whose vector gets no gradient from being looked up, as with PyTorch's padding_idx.
	Padding *int
}

// NewEmbedding makes the parameter name.weight, and like PyTorch draws it from the standard normal distribution.
func NewEmbedding(b *Builder, name string, count, features int) *Embedding {
	return &Embedding{Weight: b.Parameter(name+".weight", Normal(1), count, features)}
}

// Forward implements [Layer].
func (e *Embedding) Forward(s *ops.Scope, indices ops.Handle) ops.Handle {
	vectors := lookUp(s, e.Weight, indices)
	if e.Padding == nil {
		return vectors
	}
	indices = ops.Cast(s, indices, tensor.Int64)
	padded := ops.Equal(s, indices, ops.Scalar(s, indices, float64(*e.Padding)))
	return ops.Where(s, ops.ExpandDims(s, padded, -1), ops.StopGradient(s, vectors), vectors)
}
