package nn

import (
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
)

// The losses are not reduced: train.Fit and parallel.Mean do that over the whole batch.

// CrossEntropy returns each example's loss, from logits of shape [..., classes] and integer labels of shape [...].
// A label that is no class is an error: [WeightedCrossEntropy] can ignore one, and takes weights and soft labels.
func CrossEntropy(s *ops.Scope, logits, labels ops.Handle) ops.Handle {
	return ops.CrossEntropy(s, logits, labels)
}

// BinaryCrossEntropy returns each element's loss, from logits and targets of one shape. A target is a probability, or
// 0 or 1 of any type. An infinite logit that agrees with its target has a loss and a gradient of 0.
func BinaryCrossEntropy(s *ops.Scope, logits, targets ops.Handle) ops.Handle {
	yes := asTargetsOf(s, "BinaryCrossEntropy", logits, targets)
	no := ops.Sub(s, ops.Scalar(s, logits, 1), yes)
	return ops.Add(s, weightedSoftplus(s, yes, ops.Neg(s, logits)), weightedSoftplus(s, no, logits))
}

// weightedSoftplus is 0 where the weight is, even at +∞. It replaces no finite x, which the weight's gradient needs.
func weightedSoftplus(s *ops.Scope, weight, x ops.Handle) ops.Handle {
	undefined := ops.And(s, ops.Equal(s, weight, ops.Scalar(s, x, 0)), ops.Equal(s, x, ops.Scalar(s, x, math.Inf(1))))
	return ops.Mul(s, weight, ops.Softplus(s, ops.Where(s, undefined, ops.Scalar(s, x, math.MaxFloat32), x)))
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
