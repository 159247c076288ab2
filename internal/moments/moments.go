// Package moments normalizes the channels of a value, which lie along its last axis, by their mean and variance.
// The layers of package nn and the operators of package onnx share it.
package moments

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

// OfBatch returns the moments of each channel over all other axes and all replicas. That takes one collective.
func OfBatch(s *ops.Scope, x ops.Handle, epsilon float64) Pooled {
	means, deviations, shares := ofReplicas(s, x)
	return pool(s, means, deviations, shares, 0, epsilon)
}

// Normalize returns the batch norm of the x whose moments these are.
func (m Pooled) Normalize(s *ops.Scope, x, weight, bias ops.Handle) ops.Handle {
	return normalize(s, x, weight, bias, ops.Reshape(s, m.Mean, -1), ops.Reshape(s, m.deviation, -1), 0)
}

// GroupNorm normalizes so many equal runs of each example's channels. x has at least three axes.
func GroupNorm(s *ops.Scope, x, weight, bias ops.Handle, groups int, epsilon float64) ops.Handle {
	size := weight.Dim(-1) / groups
	mean, deviation := ofChannels(s, x, true)
	means, deviations := ops.Reshape(s, mean, -1, groups, size), ops.Reshape(s, deviation, -1, groups, size)
	m := pool(s, means, deviations, ops.Scalar(s, mean, 1/float64(size)), 2, epsilon)
	byChannel := func(moment ops.Handle) ops.Handle {
		return ops.ReshapeLike(s, ops.BroadcastLike(s, moment, means), mean)
	}
	return normalize(s, x, weight, bias, byChannel(m.Mean), byChannel(m.deviation), groups)
}

// normalize takes the moments of x itself: those of the batch if there are 0 groups.
func normalize(s *ops.Scope, x, weight, bias, mean, deviation ops.Handle, groups int) ops.Handle {
	return ops.Apply(s, catalog.Own("ChannelNorm"), customdevice.Attrs{"groups": groups, "activation": ""}, x, weight, bias, mean, deviation)
}

// ofChannels returns the float64 mean and standard deviation of each channel, within each replica.
func ofChannels(s *ops.Scope, x ops.Handle, perExample bool) (mean, deviation ops.Handle) {
	both := ops.ApplyN(s, 2, catalog.Own("ChannelMoments"), customdevice.Attrs{"per_example": perExample}, x)
	return both[0], both[1]
}

// ofReplicas returns, along axis 0, the moments of each replica that has a part of x, and its share of the elements.
func ofReplicas(s *ops.Scope, x ops.Handle) (means, deviations, shares ops.Handle) {
	mean, deviation := ofChannels(s, x, false)
	if x.Type().Kind == customdevice.Mirrored {
		return ops.ExpandDims(s, mean, 0), ops.ExpandDims(s, deviation, 0), ops.Scalar(s, mean, 1)
	}
	var meanRows, deviationRows []int32
	var parts [][1]float64
	for replica := range customdevice.Replicas(x.Device()) {
		if length := x.Type().ShapeOn(replica).Len(); length > 0 {
			meanRows, deviationRows = append(meanRows, int32(2*replica)), append(deviationRows, int32(2*replica+1))
			parts = append(parts, [1]float64{float64(length) / float64(x.Len())})
		}
	}
	all := parallel.AllGather(s, ops.Reshape(s, ops.Concat(s, 0, mean, deviation), 2, -1))
	return ops.Gather(s, all, 0, ops.Const(s, meanRows)), ops.Gather(s, all, 0, ops.Const(s, deviationRows)), ops.Const(s, parts)
}
