package nn

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
)

// The losses are not reduced: train.Fit and parallel.Mean do that over the whole batch.

// CrossEntropy returns each example's loss, from logits of shape [..., classes] and integer labels of shape [...].
func CrossEntropy(s *ops.Scope, logits, labels ops.Handle) ops.Handle {
	return ops.CrossEntropy(s, logits, labels)
}

// BinaryCrossEntropy returns each element's loss, from logits and targets of one shape. A target is a probability, or
// 0 or 1 of any type.
func BinaryCrossEntropy(s *ops.Scope, logits, targets ops.Handle) ops.Handle {
	yes := asTargetsOf(s, "BinaryCrossEntropy", logits, targets)
	no := ops.Sub(s, ops.Scalar(s, logits, 1), yes)
	return ops.MulAdd(s, yes, ops.Softplus(s, ops.Neg(s, logits)), ops.Mul(s, no, ops.Softplus(s, logits)))
}

// SquaredError returns each element's squared difference, for predictions and targets of one shape.
func SquaredError(s *ops.Scope, predictions, targets ops.Handle) ops.Handle {
	difference := ops.Sub(s, predictions, asTargetsOf(s, "SquaredError", predictions, targets))
	return ops.Mul(s, difference, difference)
}

// asTargetsOf refuses to broadcast, which would compare every prediction of shape [n,1] with every target of shape [n].
func asTargetsOf(s *ops.Scope, loss string, predictions, targets ops.Handle) ops.Handle {
	cast := targets
	if targets.DType() != predictions.DType() && predictions.Err() == nil {
		cast = ops.Cast(s, targets, predictions.DType())
	}
	if s.Err() == nil && !cast.Type().Fits(predictions.Type()) {
		return s.Fail(loss, invalid.Argument("the predictions are %v and the targets %v; reshape one to the other's shape", predictions.Type(), targets.Type()))
	}
	return cast
}
