package nn

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
)

// EmbeddingBag gives the sum or the mean of the vectors of each bag of ids. A bag is the last axis of the input. Fill up
// shorter bags with the Padding id, which is left out of both the sum and the count. An empty bag gives zeros.
type EmbeddingBag struct {
	Embedding
	Mean bool // the vectors are averaged, and not summed
}

// NewEmbeddingBag makes the parameter name.weight, as [NewEmbedding] does. The layer sums, and has no padding id, until you
// set its Mean and Padding.
func NewEmbeddingBag(b *Builder, name string, count, features int) *EmbeddingBag {
	return &EmbeddingBag{Embedding: *NewEmbedding(b, name, count, features)}
}

// Forward implements [Layer].
func (e *EmbeddingBag) Forward(s *ops.Scope, ids ops.Handle) ops.Handle {
	return e.ForwardWeighted(s, ids, ops.Handle{})
}

// ForwardWeighted is like Forward, but multiplies each id's vector by a weight. The weights have the shape of the ids, or are the
// zero Handle for ones. A mean divides by the sum of the weights.
func (e *EmbeddingBag) ForwardWeighted(s *ops.Scope, ids, weights ops.Handle) ops.Handle {
	if err := e.checkBags(ids, weights); err != nil {
		return s.Fail("EmbeddingBag", err)
	}
	vectors := lookUp(s, e.Weight, ids)
	if weights.IsZero() {
		weights = ops.FillLike(s, ops.Cast(s, ids, vectors.DType()), 1)
	} else {
		weights = ops.Cast(s, weights, vectors.DType())
		vectors = ops.Mul(s, vectors, ops.ExpandDims(s, e.withoutPadding(s, ids, weights), -1))
	}
	sums := ops.Sum(s, e.withoutPadding(s, ops.ExpandDims(s, ids, -1), vectors), -2)
	if !e.Mean {
		return sums
	}
	totals := ops.ExpandDims(s, ops.Sum(s, e.withoutPadding(s, ids, weights), -1), -1)
	isEmpty := ops.Equal(s, totals, ops.Scalar(s, totals, 0))
	return ops.Where(s, isEmpty, ops.Scalar(s, sums, 0), ops.Div(s, sums, ops.Where(s, isEmpty, ops.Scalar(s, totals, 1), totals)))
}

// withoutPadding has zeros where the ids are padding, whatever x has there.
func (e *EmbeddingBag) withoutPadding(s *ops.Scope, ids, x ops.Handle) ops.Handle {
	if e.Padding == nil {
		return x
	}
	return ops.Where(s, e.isPadding(s, ids), ops.Scalar(s, x, 0), x)
}

func (e *EmbeddingBag) checkBags(ids, weights ops.Handle) error {
	if e == nil {
		return errNilLayer
	}
	if err := e.check(ids); err != nil {
		return err
	}
	bags := ids.Type()
	bags.DType = weights.DType()
	switch {
	case len(e.Weight.Type().Shape()) != 2:
		return checkAxes(e.Weight, "count", "features")
	case len(bags.Shape()) < 2:
		return invalid.Argument("%q takes a bag of ids for each example, and the input is %v; give it an axis for the bag", e.Weight.Name(), ids.Type())
	case weights.IsZero():
		return nil
	case weights.Err() == nil && !weights.Type().Fits(bags):
		return invalid.Argument("the weights are %v, and the ids %v; give a weight for each id", weights.Type(), ids.Type())
	}
	return weights.Err()
}
