package kernel

import (
	"math"

	"github.com/lockstep/lockstep/internal/elementary"
	"github.com/lockstep/lockstep/tensor"
)

// The elementwise operations. One that is defined here can run by
// itself and in a [Chain], through the same loops. Assembly may replace a loop, and must give its bits.
var (
	Exp            = define(loopsByType{tensor.Float32: unary(exp32), tensor.Float64: unary(elementary.Exp)})
	Tanh           = define(loopsByType{tensor.Float32: unary(odd(tanhOfMagnitude)), tensor.Float64: unary(elementary.Tanh)})
	Erf            = define(loopsByType{tensor.Float32: unary(odd(erfOfMagnitude)), tensor.Float64: unary(elementary.Erf)})
	Sigmoid        = define(loopsByType{tensor.Float32: unary(sigmoid(exp32)), tensor.Float64: unary(sigmoid(elementary.Exp))})
	Log            = define(loopsByType{tensor.Float32: unary(log32), tensor.Float64: unary(elementary.Log)})
	Sqrt           = define(onFloats(math.Sqrt))
	Softplus       = define(loopsByType{tensor.Float32: unary(softplus32), tensor.Float64: unary(elementary.Softplus)})
	FlushDenormals = define(loopsByType{tensor.Float32: flushBelow[float32](0x1p-126), tensor.Float64: flushBelow[float64](0x1p-1022)})

	Relu6         = define(loopsByType{tensor.Float32: unary(relu6[float32]), tensor.Float64: unary(relu6[float64])})
	Relu6Gradient = define(loopsByType{tensor.Float32: binary(relu6Gradient[float32]), tensor.Float64: binary(relu6Gradient[float64])})

	And   = define(loopsByType{tensor.Bool: binary(func(a, b bool) bool { return a && b })})
	Or    = define(loopsByType{tensor.Bool: binary(func(a, b bool) bool { return a || b })})
	Not   = define(loopsByType{tensor.Bool: unary(func(a bool) bool { return !a })})
	Where = define(bySize(map[int]loop{1: where[uint8], 2: where[uint16], 4: where[uint32], 8: where[uint64]}))
	Cast  = define(nil) // only in a Chain, which calls Convert

	boxMuller = define(loopsByType{tensor.Float32: binary(normal32)}) // only in Random

	// These get their other loops from numberLoops or integerLoops, since only a generic function can write one for each type.
	Add          = define(nil)
	Sub          = define(nil)
	Mul          = define(nil)
	Div          = define(nil)
	MulAdd       = define(nil)
	Maximum      = define(nil)
	Minimum      = define(nil)
	Neg          = define(nil)
	Abs          = define(onFloats(math.Abs))
	Relu         = define(nil)
	ReluGradient = define(nil)
	Equal        = define(loopsByType{tensor.Bool: binary(func(a, b bool) bool { return a == b })})
	NotEqual     = define(loopsByType{tensor.Bool: binary(func(a, b bool) bool { return a != b })})
	Less         = define(nil)
	LessEqual    = define(nil)
)

func numberLoops[T number]() map[Op]loop {
	return map[Op]loop{
		Add:       add[T],
		MulAdd:    mulAdd[T],
		Sub:       binary(func(a, b T) T { return a - b }),
		Mul:       binary(func(a, b T) T { return a * b }),
		Div:       binary(func(a, b T) T { return a / b }),
		Maximum:   binary(func(a, b T) T { return max(a, b) }),
		Minimum:   binary(func(a, b T) T { return min(a, b) }),
		Neg:       unary(func(a T) T { return -a }),
		Equal:     binary(func(a, b T) bool { return a == b }),
		NotEqual:  binary(func(a, b T) bool { return a != b }),
		Less:      binary(func(a, b T) bool { return a < b }),
		LessEqual: binary(func(a, b T) bool { return a <= b }),
		Relu:      unary(relu[T]),
		ReluGradient: binary(func(gradient, a T) T {
			if a <= 0 {
				return 0
			}
			return gradient
		}),
	}
}

func integerLoops[T integer]() map[Op]loop {
	return map[Op]loop{
		Abs: unary(func(a T) T {
			if a < 0 {
				return -a
			}
			return a
		}),
	}
}

func relu[T number](a T) T {
	if a < 0 {
		return 0
	}
	return a
}

func relu6[T float](a T) T { return clamped(a, 0, 6) }

func relu6Gradient[T float](gradient, a T) T {
	if a <= 0 || a >= 6 {
		return 0
	}
	return gradient
}

func flushBelow[T float](smallest T) loop {
	return unary(func(a T) T {
		if -smallest < a && a < smallest {
			return 0
		}
		return a
	})
}
