package nn

import (
	"math"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

// channelMoments returns the float64 mean and standard deviation of each channel, within each replica.
func channelMoments(s *ops.Scope, x ops.Handle, perExample bool) (mean, deviation ops.Handle) {
	both := ops.ApplyN(s, 2, catalog.Own("ChannelMoments"), customdevice.Attrs{"per_example": perExample}, x)
	return both[0], both[1]
}

// pooledMoments are those of several parts together.
type pooledMoments struct {
	mean      ops.Handle
	deviation ops.Handle // √(variance + ε)

	unit, variance ops.Handle // the variance is that of x/2 / unit
}

// poolMoments combines the moments of parts that lie along an axis, which it leaves with a length of 1. Their shares of
// the elements add up to 1. It measures halves from the largest mean, in a unit that keeps every square in range, so a
// constant stays exact and nothing overflows. The results depend on neither origin nor unit, so those need no gradient.
func poolMoments(s *ops.Scope, means, deviations, shares ops.Handle, axis int, epsilon float64) pooledMoments {
	average := func(x ops.Handle) ops.Handle { return ops.ExpandDims(s, ops.Sum(s, ops.Mul(s, x, shares), axis), axis) }
	largest := func(x ops.Handle) ops.Handle {
		return ops.ExpandDims(s, ops.Max(s, ops.StopGradient(s, x), axis), axis)
	}

	means, deviations = ops.Scale(s, means, 0.5), ops.Scale(s, deviations, 0.5)
	origin := largest(means)
	means = ops.Sub(s, means, origin)
	offset := average(means)
	distances := ops.Sub(s, means, offset)

	var m pooledMoments
	m.mean = ops.Scale(s, ops.Add(s, origin, offset), 2)
	m.unit = ops.Maximum(s, largest(ops.Maximum(s, ops.Abs(s, distances), deviations)), ops.Scalar(s, means, math.Sqrt(math.Abs(epsilon))/2))
	distances, deviations = ops.Div(s, distances, m.unit), ops.Div(s, deviations, m.unit)
	m.variance = average(ops.MulAdd(s, distances, distances, ops.Mul(s, deviations, deviations)))
	scaledEpsilon := ops.Div(s, ops.Div(s, ops.Scalar(s, means, epsilon/4), m.unit), m.unit)
	m.deviation = ops.Scale(s, ops.Mul(s, ops.Sqrt(s, ops.Add(s, m.variance, scaledEpsilon)), m.unit), 2)
	return m
}

// varianceTimes returns the variance of x itself, times a factor. It overflows only if that product does.
func (m pooledMoments) varianceTimes(s *ops.Scope, factor float64) ops.Handle {
	return ops.Mul(s, ops.Mul(s, ops.Scale(s, m.variance, 4*factor), m.unit), m.unit)
}

// channelNorm normalizes x by its own moments: those of the batch if there are 0 groups.
func channelNorm(s *ops.Scope, x, weight ops.Handle, bias *variable.Variable, mean, deviation ops.Handle, groups int) ops.Handle {
	var shift ops.Handle
	if bias == nil {
		shift = ops.FillLike(s, weight, 0)
	} else {
		shift = readFor(s, bias, x)
	}
	return ops.Apply(s, catalog.Own("ChannelNorm"), customdevice.Attrs{"groups": groups, "activation": ""}, x, weight, shift, mean, deviation)
}
