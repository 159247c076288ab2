package ops

import (
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/tensor"
)

// Scale returns x times a number.
func Scale(s *Scope, x Handle, factor float64) Handle { return Mul(s, x, Scalar(s, x, factor)) }

// Scalar returns a mirrored scalar that can be an operand beside like, whatever its type.
func Scalar(s *Scope, like Handle, value float64) Handle {
	if err := like.Err(); err != nil {
		return s.Fail("Fill", err)
	}
	return Fill(beside(s, like), like.DType(), value)
}

// beside returns a scope for ops that have no operands, and whose results are to be used with x.
func beside(s *Scope, x Handle) *Scope {
	if s.Device() == nil {
		return s.On(x.Device())
	}
	return s
}

// Greater returns a > b, as bools. Devices see it as Less.
func Greater(s *Scope, a, b Handle) Handle { return Less(s, b, a) }

// GreaterEqual returns a >= b, as bools. Devices see it as LessEqual.
func GreaterEqual(s *Scope, a, b Handle) Handle { return LessEqual(s, b, a) }

// Cast converts x to another element type. Floats round to nearest even. A float becomes an integer by truncation,
// saturating at the type's limits, with NaN as 0. Integers wrap. Anything but zero is true.
func Cast(s *Scope, x Handle, dtype tensor.DType) Handle {
	return apply(s, "Cast", attrs{"dtype": dtype}, x)
}

// Assert fails the step, as InvalidArgument and with the message, unless the condition is true in every element on
// every replica. Like any op it does not wait, and it can be traced.
func Assert(s *Scope, condition Handle, message string) {
	s.issue(nil, "Assert", attrs{"message": message}, []Handle{condition})
}

// LeakyReLU returns x where it is positive, and x times the slope elsewhere.
func LeakyReLU(s *Scope, x Handle, slope float64) Handle {
	return apply(s, "Leak", nil, x, x, Scalar(s, x, slope))
}

// isHalf reports whether x has a half type. Each op widens that by itself, but a function of several ops must widen it
// once for all, or it would round between them.
func isHalf(x Handle) bool { return catalog.IsHalf(x.DType()) }
