package ops

import (
	"math"

	"github.com/lockstep/lockstep/tensor"
)

// Clip limits x to the range from low to high, like PyTorch's clamp. An infinite bound leaves its side open, also for
// integers, and if low is above high the result is high. A NaN stays. The gradient passes within the range, its ends included.
func Clip(s *Scope, x Handle, low, high float64) Handle {
	return ClipBetween(s, x, limit(s, x, low), limit(s, x, high))
}

// limit is [Scalar], but an infinity stands for the end of an integer type's range.
func limit(s *Scope, like Handle, value float64) Handle {
	if !like.DType().IsInteger() || !math.IsInf(value, 0) {
		return Scalar(s, like, value)
	}
	s = beside(s, like)
	return Cast(s, Fill(s, tensor.Float64, value), like.DType())
}
