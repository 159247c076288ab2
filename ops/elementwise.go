package ops

import "github.com/lockstep/lockstep/tensor"

// Add returns a + b.
func Add(s *Scope, a, b Handle) Handle { return apply(s, "Add", nil, a, b) }

// Sub returns a - b.
func Sub(s *Scope, a, b Handle) Handle { return apply(s, "Sub", nil, a, b) }

// Mul returns a * b, element by element.
func Mul(s *Scope, a, b Handle) Handle { return apply(s, "Mul", nil, a, b) }

// Div returns a / b. Integers round toward zero, and a zero divisor is then an error.
func Div(s *Scope, a, b Handle) Handle { return apply(s, "Div", nil, a, b) }

// MulAdd returns a*b + c in one pass over memory, with the bits of [Mul] followed by [Add].
func MulAdd(s *Scope, a, b, c Handle) Handle { return apply(s, "MulAdd", nil, a, b, c) }

// Scale returns x times a number.
func Scale(s *Scope, x Handle, factor float64) Handle { return Mul(s, x, Scalar(s, x, factor)) }

// Scalar returns a mirrored scalar that can be an operand beside like, whatever its type.
func Scalar(s *Scope, like Handle, value float64) Handle {
	if err := like.Err(); err != nil {
		return s.Fail("Fill", err)
	}
	if s.Device() == nil {
		s = s.On(like.Device())
	}
	return Fill(s, like.DType(), value)
}

// Maximum returns the larger of a and b, or NaN if either is.
func Maximum(s *Scope, a, b Handle) Handle { return apply(s, "Maximum", nil, a, b) }

// Minimum returns the smaller of a and b, or NaN if either is.
func Minimum(s *Scope, a, b Handle) Handle { return apply(s, "Minimum", nil, a, b) }

// Neg returns -x.
func Neg(s *Scope, x Handle) Handle { return apply(s, "Neg", nil, x) }

// Abs returns the magnitude of x.
func Abs(s *Scope, x Handle) Handle { return apply(s, "Abs", nil, x) }

// Exp returns e to the power x.
func Exp(s *Scope, x Handle) Handle { return apply(s, "Exp", nil, x) }

// Log returns the natural logarithm of x.
func Log(s *Scope, x Handle) Handle { return apply(s, "Log", nil, x) }

// Sqrt returns the square root of x.
func Sqrt(s *Scope, x Handle) Handle { return apply(s, "Sqrt", nil, x) }

// Tanh returns the hyperbolic tangent of x.
func Tanh(s *Scope, x Handle) Handle { return apply(s, "Tanh", nil, x) }

// Erf returns the error function of x.
func Erf(s *Scope, x Handle) Handle { return apply(s, "Erf", nil, x) }

// Sigmoid returns 1 / (1 + e⁻ˣ).
func Sigmoid(s *Scope, x Handle) Handle { return apply(s, "Sigmoid", nil, x) }

// Softplus returns log(1 + eˣ), without its overflow.
func Softplus(s *Scope, x Handle) Handle { return apply(s, "Softplus", nil, x) }

// FlushDenormals returns x with 0 in place of denormal numbers. A value that decays from step to step ends up among
// those, which many processors compute with a hundred times more slowly.
func FlushDenormals(s *Scope, x Handle) Handle { return apply(s, "FlushDenormals", nil, x) }

// ReLU returns 0 where x is negative, and x elsewhere.
func ReLU(s *Scope, x Handle) Handle { return apply(s, "Relu", nil, x) }

// Equal returns a == b, as bools.
func Equal(s *Scope, a, b Handle) Handle { return apply(s, "Equal", nil, a, b) }

// NotEqual returns a != b, as bools.
func NotEqual(s *Scope, a, b Handle) Handle { return apply(s, "NotEqual", nil, a, b) }

// Less returns a < b, as bools.
func Less(s *Scope, a, b Handle) Handle { return apply(s, "Less", nil, a, b) }

// LessEqual returns a <= b, as bools.
func LessEqual(s *Scope, a, b Handle) Handle { return apply(s, "LessEqual", nil, a, b) }

// Greater returns a > b, as bools. Devices see it as Less.
func Greater(s *Scope, a, b Handle) Handle { return Less(s, b, a) }

// GreaterEqual returns a >= b, as bools. Devices see it as LessEqual.
func GreaterEqual(s *Scope, a, b Handle) Handle { return LessEqual(s, b, a) }

// And returns a && b.
func And(s *Scope, a, b Handle) Handle { return apply(s, "And", nil, a, b) }

// Or returns a || b.
func Or(s *Scope, a, b Handle) Handle { return apply(s, "Or", nil, a, b) }

// Not returns !x.
func Not(s *Scope, x Handle) Handle { return apply(s, "Not", nil, x) }

// Where returns a where the condition is true, and b elsewhere.
func Where(s *Scope, condition, a, b Handle) Handle { return apply(s, "Where", nil, condition, a, b) }

// Cast converts x to another element type. Floats round to nearest even. A float becomes an integer by truncation,
// saturating at the type's limits, with NaN as 0. Integers wrap. Anything but zero is true.
func Cast(s *Scope, x Handle, dtype tensor.DType) Handle {
	return apply(s, "Cast", attrs{"dtype": dtype}, x)
}

// StopGradient returns x as a constant: no gradient flows back through it.
func StopGradient(s *Scope, x Handle) Handle { return apply(s, "StopGradient", nil, x) }

// Assert fails the step, as InvalidArgument and with the message, unless the condition is true in every element on
// every replica. Like any op it does not wait, and it can be traced.
func Assert(s *Scope, condition Handle, message string) {
	s.issue(nil, "Assert", attrs{"message": message}, []Handle{condition})
}
