package ops

import (
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// Prod is like [Sum] for the product. No elements give 1. Its gradient is right at zeros too.
func Prod(s *Scope, x Handle, axes ...int) Handle { return overAxes(s, "Prod", x, axes) }

// CumSum returns the running sums of x along an axis: each element plus those before it. Floats are added in float64.
func CumSum(s *Scope, x Handle, axis int) Handle {
	return apply(s, "CumSum", attrs{"axis": axis, "reverse": false}, x)
}

// LogSumExp is like [Sum] for the logarithm of the sum of the exponentials, without their overflow. No elements give -∞.
func LogSumExp(s *Scope, x Handle, axes ...int) Handle {
	if isHalf(x) {
		return Cast(s, LogSumExp(s, Cast(s, x, tensor.Float32), axes...), x.DType())
	}
	largest := Max(s, StopGradient(s, x), axes...)
	finite := Less(s, Abs(s, largest), limit(s, x, math.Inf(1)))
	shift := Where(s, finite, largest, Scalar(s, x, 0))
	return Add(s, Log(s, Sum(s, Exp(s, Sub(s, x, keepDims(s, shift, axes))), axes...)), shift)
}

// Variance reduces the same axes as [Mean] does. It returns the sum of the squared deviations from the mean, divided by
// max(0, n - correction) for n elements. PyTorch's default correction is 1, and that of NumPy and of norms is 0.
func Variance(s *Scope, x Handle, correction float64, axes ...int) Handle {
	if x.DType().IsInteger() {
		return s.Fail("Variance", invalid.Argument("the variance of %v values would be rounded; cast them to a float type", x.DType()))
	}
	if isHalf(x) {
		return Cast(s, Variance(s, Cast(s, x, tensor.Float32), correction, axes...), x.DType())
	}
	distance := Sub(s, x, keepDims(s, Mean(s, x, axes...), axes))
	count := overAxes(s, "Count", x, axes)
	freedom := Maximum(s, Sub(s, count, Scalar(s, x, correction)), Scalar(s, x, 0))
	return Div(s, Sum(s, Mul(s, distance, distance), axes...), freedom)
}

// keepDims makes a reduction's result broadcast against its operand.
func keepDims(s *Scope, x Handle, axes []int) Handle {
	if len(axes) == 0 {
		return x
	}
	return ExpandDims(s, x, axes...)
}
