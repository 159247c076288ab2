package moments

import (
	"math"

	"github.com/lockstep/lockstep/ops"
)

// Pooled are the moments of several parts together.
type Pooled struct {
	Mean      ops.Handle
	deviation ops.Handle // √(variance + ε)

	unit, variance ops.Handle // the variance is that of x/2 / unit
}

// pool combines the moments of parts that lie along an axis, which it leaves with a length of 1. Their shares of
// the elements add up to 1. It measures halves from the largest mean, in a unit that keeps every square in range, so a
// constant stays exact and nothing overflows. The results depend on neither origin nor unit, so those need no gradient.
func pool(s *ops.Scope, means, deviations, shares ops.Handle, axis int, epsilon float64) Pooled {
	average := func(x ops.Handle) ops.Handle { return ops.ExpandDims(s, ops.Sum(s, ops.Mul(s, x, shares), axis), axis) }
	largest := func(x ops.Handle) ops.Handle {
		return ops.ExpandDims(s, ops.Max(s, ops.StopGradient(s, x), axis), axis)
	}

	means, deviations = ops.Scale(s, means, 0.5), ops.Scale(s, deviations, 0.5)
	origin := largest(means)
	means = ops.Sub(s, means, origin)
	offset := average(means)
	distances := ops.Sub(s, means, offset)

	var m Pooled
	m.Mean = ops.Scale(s, ops.Add(s, origin, offset), 2)
	m.unit = ops.Maximum(s, largest(ops.Maximum(s, ops.Abs(s, distances), deviations)), ops.Scalar(s, means, math.Sqrt(math.Abs(epsilon))/2))
	distances, deviations = ops.Div(s, distances, m.unit), ops.Div(s, deviations, m.unit)
	m.variance = average(ops.MulAdd(s, distances, distances, ops.Mul(s, deviations, deviations)))
	scaledEpsilon := ops.Div(s, ops.Div(s, ops.Scalar(s, means, epsilon/4), m.unit), m.unit)
	m.deviation = ops.Scale(s, ops.Mul(s, ops.Sqrt(s, ops.Add(s, m.variance, scaledEpsilon)), m.unit), 2)
	return m
}

// VarianceTimes returns the variance of x itself, times a factor. It overflows only if that product does.
func (m Pooled) VarianceTimes(s *ops.Scope, factor float64) ops.Handle {
	return ops.Mul(s, ops.Mul(s, ops.Scale(s, m.variance, 4*factor), m.unit), m.unit)
}
