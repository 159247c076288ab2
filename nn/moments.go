package nn

import (
	"math"

	"github.com/lockstep/lockstep/ops"
)

// A grouping says which elements a norm takes together. Its results broadcast against their operand.
type grouping struct {
	mean     func(x ops.Handle) ops.Handle
	extremes func(x ops.Handle) (low, high ops.Handle)
}

// moments are those of (x/2 - origin) / unit, which lies between -1 and 1 wherever x lies and however far it spreads. So
// no sum or square overflows, and a constant group is exactly 0. A normalized value depends on neither origin nor unit,
// so they need no gradient.
type moments struct {
	origin, unit   ops.Handle
	mean, variance ops.Handle
	centered       ops.Handle
	epsilon        ops.Handle // in the units of variance
}

func (g grouping) moments(s *ops.Scope, x ops.Handle, epsilon float64) moments {
	// Halves, because the difference of two floats may be twice the largest.
	half, fixed := ops.Scalar(s, x, 0.5), ops.StopGradient(s, x)
	low, high := g.extremes(fixed)
	low, high = ops.Mul(s, low, half), ops.Mul(s, high, half)
	guess := ops.Mul(s, g.mean(fixed), half) // which rounding may put outside the extremes, and overflow may make NaN

	var m moments
	m.origin = ops.Where(s, ops.Less(s, low, guess), ops.Minimum(s, guess, high), low)
	m.unit = ops.Maximum(s, ops.Sub(s, high, low), ops.Scalar(s, x, math.Sqrt(math.Abs(epsilon))/2))
	m.epsilon = ops.Div(s, ops.Div(s, ops.Scalar(s, x, epsilon/4), m.unit), m.unit)
	scaled := ops.Div(s, ops.MulAdd(s, x, half, ops.Neg(s, m.origin)), m.unit)
	m.mean = g.mean(scaled)
	m.centered = ops.Sub(s, scaled, m.mean)
	m.variance = g.mean(ops.Mul(s, m.centered, m.centered))
	return m
}

// meanOfInput returns the mean of x itself, times a factor.
func (m moments) meanOfInput(s *ops.Scope, factor float64) ops.Handle {
	return ops.Scale(s, ops.MulAdd(s, m.mean, m.unit, m.origin), 2*factor)
}

// varianceOfInput returns the variance of x itself, times a factor. It overflows only if that product does.
func (m moments) varianceOfInput(s *ops.Scope, factor float64) ops.Handle {
	return ops.Mul(s, ops.Mul(s, ops.Scale(s, m.variance, 4*factor), m.unit), m.unit)
}

func inverseDeviation(s *ops.Scope, variance, epsilon ops.Handle) ops.Handle {
	return ops.Div(s, ops.Scalar(s, variance, 1), ops.Sqrt(s, ops.Add(s, variance, epsilon)))
}
