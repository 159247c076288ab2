package kernel

import (
	"math"

	"github.com/lockstep/lockstep/internal/elementary"
	"github.com/lockstep/lockstep/tensor"
)

// The activations x·F(x), for a distribution function F. The gradient of each takes that of the result, and then x.
var (
	Silu             = define(logisticGates.activation())
	SiluGradient     = define(logisticGates.gradient())
	GeluTanh         = define(cubicGates.activation())
	GeluTanhGradient = define(cubicGates.gradient())
	Gelu             = define(normalGates.activation())
	GeluGradient     = define(normalGates.gradient())

	// Leak gives a where b is positive, and a*c elsewhere.
	Leak = define(loopsByType{tensor.Float32: leak[float32], tensor.Float64: leak[float64]})
)

// The constants of the gates, which their decompositions share.
const (
	// GateRange is where every gate is 0 or 1, even in float64. Holding x within it keeps a zero from meeting an infinity.
	GateRange = 800
	// The tanh form of GELU has the gate σ(x·(CubicGateLinear + CubicGateCubic·x²)).
	CubicGateLinear = 2 * math.Sqrt2 / math.SqrtPi
	CubicGateCubic  = CubicGateLinear * 0.044715
)

// A gate is a distribution function, and its density given its value.
type gate[T float] struct {
	value   func(x T) T
	density func(x, value T) T
}

// gates are one in each precision.
type gates struct {
	single gate[float32]
	double gate[float64]
}

var (
	logisticGates = gates{logisticGate(exp32), logisticGate(elementary.Exp)}
	cubicGates    = gates{cubicGate(exp32), cubicGate(elementary.Exp)}
	normalGates   = gates{gate[float32]{normalGate32, normalDensity32}, gate[float64]{normalGate, normalDensity}}
)

func (g gates) activation() loopsByType {
	return loopsByType{tensor.Float32: unary(g.single.activation), tensor.Float64: unary(g.double.activation)}
}

func (g gates) gradient() loopsByType {
	return loopsByType{tensor.Float32: binary(g.single.gradient), tensor.Float64: binary(g.double.gradient)}
}

func (g gate[T]) activation(x T) T {
	x = max(x, -GateRange)
	return x * g.value(x)
}

func (g gate[T]) gradient(outer, x T) T {
	x = min(max(x, -GateRange), GateRange)
	value := g.value(x)
	return outer * (value + T(x*g.density(x, value)))
}

func logisticGate[T float](exp func(T) T) gate[T] {
	return gate[T]{sigmoid(exp), func(_, value T) T { return value * (1 - value) }}
}

func cubicGate[T float](exp func(T) T) gate[T] {
	logistic := sigmoid(exp)
	return gate[T]{
		func(x T) T { return logistic(x * (T(T(x*x)*CubicGateCubic) + CubicGateLinear)) },
		func(x, value T) T { return T(value*(1-value)) * (T(T(x*x)*(3*CubicGateCubic)) + CubicGateLinear) },
	}
}

func normalGate(x float64) float64 { return float64(elementary.Erf(x*(1/math.Sqrt2))*0.5) + 0.5 }

func normalDensity(x, _ float64) float64 {
	return elementary.Exp(float64(x*x)*-0.5) * (1 / math.Sqrt2 / math.SqrtPi)
}

// normalGate32 takes the tail from a fit of its logarithm, which keeps falling until the tail is 0. Its error is absolute,
// and below 2e-7.
func normalGate32(x float32) float32 {
	tail := exp2Below(polynomial(min(max(x, -x), 12),
		-7.09386e-07, 1.49078505e-05, -7.5637414e-05, -0.00038699072, 0.0073626735, -0.052679677, -0.4591574, -1.1511097, -1))
	if x < 0 {
		return tail
	}
	return 1 - tail
}

func normalDensity32(x, _ float32) float32 {
	return exp2Below(float32(float32(x*x)*(-math.Log2E/2))) * (1 / math.Sqrt2 / math.SqrtPi)
}

func leak[T float](dst, a, b, c *byte, n, repeated int) {
	out := sliceAt[T](dst, n)
	x, xMask := operand[T](a, n, repeated)
	sign, signMask := operand[T](b, n, repeated>>1)
	slope, slopeMask := operand[T](c, n, repeated>>2)
	for i := range out {
		if sign[i&signMask] > 0 {
			out[i] = x[i&xMask]
		} else {
			out[i] = x[i&xMask] * slope[i&slopeMask]
		}
	}
}
