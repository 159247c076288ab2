package nn

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/weighted"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// Weighted is a loss or a metric with a weight for each value. Its mean is the sum of its terms divided by the sum of its
// weights, both over the whole batch. It is a type of its own so that nobody takes a plain mean of it by mistake. Return it
// from a train.Job's WeightedLoss, or call [Weighted.Mean].
type Weighted struct{ terms, weights ops.Handle }

// Weigh gives each value a weight. Values and weights may be of any type, with true as 1 and false as 0.
//
// The weights' axes line up with the values' first axes, so weights of shape [examples] apply to all the tokens of each
// example. An axis of length 1 is repeated. Weights must not be negative, and get no gradient.
//
// A value whose weight is 0 does not count, even if it is not finite. The ops that computed such a value may still give a
// gradient that is not finite; [Masked] prevents that.
func Weigh(s *ops.Scope, values, weights ops.Handle) Weighted {
	values = widened(s, values)
	weights = weightsFor(s, values, weights)
	return Weighted{weighed(s, values, weights), weights}
}

// Masked is [Weigh] for loss(s, predictions, targets). Where a weight is 0, it replaces the predictions and the targets with
// zeros before it calls loss. An ignored label or a NaN in those positions then does no harm, and their gradient is 0.
func Masked(s *ops.Scope, loss func(s *ops.Scope, predictions, targets ops.Handle) ops.Handle, predictions, targets, weights ops.Handle) Weighted {
	if loss == nil {
		return failedWeighted(s, "Masked", invalid.Argument("the loss is nil; give one such as nn.SquaredError"))
	}
	return Weigh(s, loss(s, masked(s, predictions, weights), masked(s, targets, weights)), weights)
}

// Terms returns what each position adds to the mean's numerator: its value times its weight.
func (w Weighted) Terms() ops.Handle { return w.terms }

// Weights returns what each position adds to the mean's denominator, in the terms' type and shape.
func (w Weighted) Weights() ops.Handle { return w.weights }

// Add returns the loss with other values added under the same weights. They are one for each position, or a scalar such as a
// penalty, which then raises the mean by its value.
func (w Weighted) Add(s *ops.Scope, values ops.Handle) Weighted {
	values = spread(s, "values", ops.Cast(s, values, w.terms.DType()), w.terms)
	return Weighted{ops.Add(s, w.terms, weighed(s, values, w.weights)), w.weights}
}

// Mean returns the mean over all replicas, as a mirrored scalar. If there is no weight at all it is 0, as is its gradient.
func (w Weighted) Mean(s *ops.Scope) ops.Handle {
	mean, _ := weighted.Mean(s, w.terms, w.weights)
	return mean
}

func failedWeighted(s *ops.Scope, name string, cause error) Weighted {
	failed := s.Fail(name, cause)
	return Weighted{failed, failed}
}

// widened returns x in a type that can hold its weights and its sum.
func widened(s *ops.Scope, x ops.Handle) ops.Handle {
	switch dtype := x.DType(); {
	case dtype == tensor.Float32 || dtype == tensor.Float64:
		return x
	case dtype.IsInteger():
		return ops.Cast(s, x, tensor.Float64)
	}
	return ops.Cast(s, x, tensor.Float32)
}

// weightsFor returns the user's weights in the type and shape of the values.
func weightsFor(s *ops.Scope, values, weights ops.Handle) ops.Handle {
	return spread(s, "weights", checkedWeights(s, weights, values.DType()), values)
}

func checkedWeights(s *ops.Scope, weights ops.Handle, dtype tensor.DType) ops.Handle {
	cast := ops.StopGradient(s, ops.Cast(s, weights, dtype))
	if weights.DType() != tensor.Bool {
		ops.Assert(s, ops.GreaterEqual(s, cast, ops.Scalar(s, cast, 0)),
			"no weight is negative or NaN; the mean is over the weights, so multiply the values by any other factor")
	}
	return cast
}

// spread repeats x, whose axes are the first ones of like, to that shape.
func spread(s *ops.Scope, what string, x, like ops.Handle) ops.Handle {
	return ops.BroadcastLike(s, alongFirstAxes(s, what, x, like), like)
}

// alongFirstAxes gives x the rank of like, by adding axes at its end.
func alongFirstAxes(s *ops.Scope, what string, x, like ops.Handle) ops.Handle {
	shape, want := x.Type().Shape(), like.Type().Shape()
	fits := len(shape) <= len(want)
	var added []int
	for axis, length := range want {
		if axis >= len(shape) {
			added = append(added, axis)
		} else if shape[axis] != length && shape[axis] != 1 {
			fits = false
		}
	}
	if !fits && s.Err() == nil {
		return s.Fail("Weigh", invalid.Argument("the %s are %v, which are not the first axes of %v; reshape them, or shard them with the batch", what, x.Type(), like.Type()))
	}
	if added == nil {
		return x
	}
	return ops.ExpandDims(s, x, added...)
}

// masked returns x with zeros wherever the weights along its first axes are 0.
func masked(s *ops.Scope, x, weights ops.Handle) ops.Handle {
	return ops.Where(s, alongFirstAxes(s, "weights", isNotZero(s, weights), x), x, ops.Scalar(s, x, 0))
}

func weighed(s *ops.Scope, values, weights ops.Handle) ops.Handle {
	return ops.Mul(s, masked(s, values, weights), weights)
}

func isNotZero(s *ops.Scope, x ops.Handle) ops.Handle {
	if x.DType() == tensor.Bool {
		return x
	}
	return ops.NotEqual(s, x, ops.Scalar(s, x, 0))
}
