package nn

import (
	"cmp"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// Embedding looks up a vector for each integer of its input. An index out of range is an error.
type Embedding struct {
	Weight *variable.Variable // [count, features]
	// Padding, if set, is an index whose vector gets no gradient from being looked up, as with PyTorch's padding_idx.
	// A negative one counts from the end.
	Padding *int
}

// NewEmbedding makes the parameter name.weight, and like PyTorch draws it from the standard normal distribution.
func NewEmbedding(b *Builder, name string, count, features int) *Embedding {
	return &Embedding{Weight: b.Parameter(name+".weight", Normal(1), count, features)}
}

// Forward implements [Layer].
func (e *Embedding) Forward(s *ops.Scope, indices ops.Handle) ops.Handle {
	if e == nil {
		return s.Fail("Embedding", errNilLayer)
	}
	if err := e.check(indices); err != nil {
		return s.Fail("Embedding", err)
	}
	vectors := lookUp(s, e.Weight, indices)
	if e.Padding == nil || vectors.Err() != nil {
		return vectors
	}
	return ops.Where(s, ops.ExpandDims(s, e.isPadding(s, indices), -1), ops.StopGradient(s, vectors), vectors)
}

// isPadding needs a Padding.
func (e *Embedding) isPadding(s *ops.Scope, indices ops.Handle) ops.Handle {
	padding, count := *e.Padding, e.Weight.Type().Shape()[0]
	if padding < 0 {
		padding += count
	}
	if padding < 0 || padding >= count {
		return s.Fail("Embedding", invalid.Argument("the padding index is %d, but %q has %d vectors; choose one of those", *e.Padding, e.Weight.Name(), count))
	}
	indices = ops.Cast(s, indices, tensor.Int64)
	return ops.Equal(s, indices, ops.Scalar(s, indices, float64(padding)))
}

func (e *Embedding) check(indices ops.Handle) error {
	switch err := cmp.Or(checkMade(e.Weight), indices.Err()); {
	case err != nil:
		return err
	case len(e.Weight.Type().Shape()) == 0:
		return checkAxes(e.Weight, "count", "features")
	case !indices.DType().IsInteger():
		return invalid.Argument("%q takes integer indices, and the input is %v; cast it with ops.Cast", e.Weight.Name(), indices.Type())
	}
	return nil
}
