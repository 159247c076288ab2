// Package weighted takes means over weights, for a loss and for the gradients that were summed before its weight was known.
package weighted

import (
	"math"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// Mean returns the sum of the terms over that of the weights, and the latter, each over all replicas.
func Mean(s *ops.Scope, terms, weights ops.Handle) (mean, weight ops.Handle) {
	weight = parallel.Sum(s, ops.Cast(s, weights, tensor.Float64)) // a float32 would stop counting at 2²⁴
	return Divide(s, weight, parallel.Sum(s, terms))[0], weight
}

// Divide divides each sum by the float64 weight, or gives zeros if that is 0. A zero Handle stays one.
func Divide(s *ops.Scope, weight ops.Handle, sums ...ops.Handle) []ops.Handle {
	none := ops.Equal(s, weight, ops.Scalar(s, weight, 0))
	divisor := ops.Where(s, none, ops.Scalar(s, weight, math.Inf(1)), weight)
	means := make([]ops.Handle, len(sums))
	for i, sum := range sums {
		if !sum.IsZero() {
			own := s.On(sum.Device())
			means[i] = ops.Div(own, sum, ops.Cast(own, divisor, sum.DType()))
		}
	}
	return means
}
