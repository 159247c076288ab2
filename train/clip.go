package train

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// ClipNorm scales the gradients so that the Euclidean norm of all of them together is at most limit, as PyTorch's
// clip_grad_norm_ does. It also returns that norm before scaling, as a float64 scalar, which is right even if the
// gradients' squares are out of range. Zero Handles stay as they are.
func ClipNorm(s *ops.Scope, gradients []ops.Handle, limit float64) (clipped []ops.Handle, norm ops.Handle) {
	if !(limit > 0) {
		s.Fail("ClipNorm", invalid.Argument("the limit is %v; it must be above 0", limit))
	}
	norms := []ops.Handle{ops.Fill(s, tensor.Float64, 0, 1)}
	for _, g := range gradients {
		if g.IsZero() {
			continue
		}
		own := ops.Reshape(s, euclideanNorm(s, g), 1)
		if g.Type().Kind == customdevice.PerDevice {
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
	for i, g := range gradients {
		if !g.IsZero() {
			clipped[i] = ops.Mul(s, ops.Mul(s, g, ops.Cast(s, first, g.DType())), ops.Cast(s, second, g.DType()))
		}
	}
	return clipped, norm
}

// euclideanNorm returns a float64 scalar. It measures x in units of its largest element, whose square is then 1.
func euclideanNorm(s *ops.Scope, x ops.Handle) ops.Handle {
	smallest := smallestNormal(x.DType())
	largest := ops.Max(s, ops.Abs(s, ops.StopGradient(s, x)))
	// Within these bounds, zeros give 0 and an infinity gives +∞.
	unit := ops.Minimum(s, ops.Maximum(s, largest, ops.Scalar(s, x, smallest)), ops.Scalar(s, x, 1/smallest))
	scaled := ops.Div(s, x, unit)
	squares := ops.Cast(s, ops.Sum(s, ops.Mul(s, scaled, scaled)), tensor.Float64)
	return ops.Mul(s, ops.Sqrt(s, squares), ops.Cast(s, unit, tensor.Float64))
}

func smallestNormal(dtype tensor.DType) float64 {
	if dtype == tensor.Float64 {
		return 0x1p-1022
	}
	return 0x1p-126
}
