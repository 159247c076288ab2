package train

import (
	"slices"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/shard"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// ClipNorm scales the gradients so that the Euclidean norm of all of them together is at most limit, as PyTorch's
// clip_grad_norm_ does. It also returns that norm before scaling, as a float64 scalar, which is right even if the
// gradients' squares are out of range. Zero Handles stay as they are.
func ClipNorm(s *ops.Scope, gradients []ops.Handle, limit float64) (clipped []ops.Handle, norm ops.Handle) {
	rows, norm := ClipSparseNorm(s, asRows(gradients), limit)
	return valuesOf(rows), norm
}

// ClipSparseNorm is [ClipNorm] for what autodiff.SparseGradients gives.
func ClipSparseNorm(s *ops.Scope, gradients []autodiff.Rows, limit float64) (clipped []autodiff.Rows, norm ops.Handle) {
	if !(limit > 0) {
		s.Fail("ClipNorm", invalid.Argument("the limit is %v; it must be above 0", limit))
	}
	norms := []ops.Handle{ops.Fill(s, tensor.Float64, 0, 1)}
	for _, g := range gradients {
		if g.Values.IsZero() {
			continue
		}
		measure := euclideanNorm
		if isSparse(g) {
			measure = normOfRows
		}
		own := ops.Reshape(s, measure(s, g.Values), 1)
		if own.Type().Kind == customdevice.PerDevice {
			own = parallel.AllGather(s, own)
		}
		norms = append(norms, own)
	}
	norm = euclideanNorm(s, ops.Concat(s, 0, norms...))
	factor := ops.Minimum(s, ops.Div(s, ops.Scalar(s, norm, limit), ops.Add(s, norm, ops.Scalar(s, norm, 1e-6))), ops.Scalar(s, norm, 1))
	// A factor that float32 cannot hold is applied in two steps. For any other, the second is 1.
	first := ops.Maximum(s, factor, ops.Scalar(s, factor, smallestNormal(tensor.Float32)))
	second := ops.Div(s, factor, first)
	clipped = slices.Clone(gradients)
	for i, g := range valuesOf(gradients) {
		if !g.IsZero() {
			clipped[i].Values = ops.Mul(s, ops.Mul(s, g, ops.Cast(s, first, g.DType())), ops.Cast(s, second, g.DType()))
		}
	}
	return clipped, norm
}

// euclideanNorm returns a float64 scalar. It sums a mirrored value in the blocks by which that may be sharded.
func euclideanNorm(s *ops.Scope, x ops.Handle) ops.Handle {
	unit := unitFor(s, ops.Max(s, ops.Abs(s, ops.StopGradient(s, x))))
	if t := x.Type(); t.Kind == customdevice.Mirrored && shard.Divisible(t.Shape()) {
		length := shard.BlockLength(t.Shape())
		return rootOfSum(s, ops.Apply(s, catalog.Own("BlockSquares"), customdevice.Attrs{"length": length}, x, unit), unit)
	}
	scaled := ops.Div(s, x, unit)
	return rootOfSum(s, ops.Mul(s, scaled, scaled), unit)
}

// normOfRows is euclideanNorm for the values of a sparse gradient. If those are per-device, each row is zeros on all replicas but
// one. So adding up the rows' squares over the replicas rounds nothing.
func normOfRows(s *ops.Scope, rows ops.Handle) ops.Handle {
	overReplicas := func(x ops.Handle, reduction collective.Reduction) ops.Handle {
		if x.Type().Kind == customdevice.PerDevice {
			return parallel.AllReduce(s, x, reduction)
		}
		return x
	}
	unit := unitFor(s, overReplicas(ops.Max(s, ops.Abs(s, ops.StopGradient(s, rows))), collective.Max))
	shape := rows.Type().Shape()
	scaled := ops.Reshape(s, ops.Div(s, rows, unit), -1, shape[min(1, len(shape)):].Len())
	return rootOfSum(s, overReplicas(ops.Sum(s, ops.Mul(s, scaled, scaled), 1), collective.Sum), unit)
}

// unitFor returns what to measure values in, given the largest, whose square is then 1. Within its bounds, zeros give a norm
// of 0 and an infinity gives +∞.
func unitFor(s *ops.Scope, largest ops.Handle) ops.Handle {
	smallest := smallestNormal(largest.DType())
	return ops.Minimum(s, ops.Maximum(s, largest, ops.Scalar(s, largest, smallest)), ops.Scalar(s, largest, 1/smallest))
}

func rootOfSum(s *ops.Scope, squares, unit ops.Handle) ops.Handle {
	return ops.Mul(s, ops.Sqrt(s, ops.Cast(s, ops.Sum(s, squares), tensor.Float64)), ops.Cast(s, unit, tensor.Float64))
}

func smallestNormal(dtype tensor.DType) float64 {
	if dtype == tensor.Float64 {
		return 0x1p-1022
	}
	return 0x1p-126
}
