package kernel

import (
	"math"

	"github.com/lockstep/lockstep/tensor"
)

// portable returns the plain Go loops. Products are converted before they are added, which keeps the compiler
// from fusing the two on some architectures and not on others.
func portable() *instructionSet {
	set := &instructionSet{name: "go", uint8ToFloat32: unary(func(a uint8) float32 { return float32(a) })}
	for _, add := range []func(*instructionSet){
		addInteger[int8], addInteger[int16], addInteger[int32], addInteger[int64],
		addInteger[uint8], addInteger[uint16], addInteger[uint32], addInteger[uint64],
		addFloat[float32], addFloat[float64],
	} {
		add(set)
	}
	set.add(tensor.Float32, map[Op]loop{
		Exp: unary(exp32), Sigmoid: unary(sigmoid(exp32)), Tanh: unary(odd(tanhOfMagnitude)), Erf: unary(odd(erfOfMagnitude)),
		FlushDenormals: flushBelow[float32](0x1p-126),
	})
	set.loops[FlushDenormals][tensor.Float64] = flushBelow[float64](0x1p-1022)
	set.add(tensor.Bool, map[Op]loop{
		Equal:    binary(func(a, b bool) bool { return a == b }),
		NotEqual: binary(func(a, b bool) bool { return a != b }),
		And:      binary(func(a, b bool) bool { return a && b }),
		Or:       binary(func(a, b bool) bool { return a || b }),
		Not:      unary(func(a bool) bool { return !a }),
	})
	bySize := map[int]loop{1: where[uint8], 2: where[uint16], 4: where[uint32], 8: where[uint64]}
	for dtype := range dtypeCount {
		set.loops[Where][dtype] = bySize[dtype.Size()]
	}
	return set
}

func (set *instructionSet) add(dtype tensor.DType, loops map[Op]loop) {
	for op, l := range loops {
		set.loops[op][dtype] = l
	}
}

func addNumber[T number](set *instructionSet) {
	dtype := tensor.DTypeOf[T]()
	set.add(dtype, map[Op]loop{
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
	})
	set.tilers[dtype] = portableTiler[T]()
}

func relu[T number](a T) T {
	if a < 0 {
		return 0
	}
	return a
}

func addInteger[T integer](set *instructionSet) {
	addNumber[T](set)
	set.loops[Abs][tensor.DTypeOf[T]()] = unary(func(a T) T {
		if a < 0 {
			return -a
		}
		return a
	})
}

func addFloat[T float](set *instructionSet) {
	addNumber[T](set)
	for op, f := range map[Op]func(float64) float64{
		Abs: math.Abs, Exp: math.Exp, Log: math.Log, Sqrt: math.Sqrt, Tanh: math.Tanh, Erf: math.Erf, Sigmoid: sigmoid(math.Exp), Softplus: softplus,
	} {
		set.loops[op][tensor.DTypeOf[T]()] = unary(func(a T) T { return T(f(float64(a))) })
	}
}

// operand returns the elements of a loop's operand, and a mask that maps the loop's index to one of them.
func operand[T any](p *byte, n, repeated int) (values []T, mask int) {
	if repeated&1 != 0 {
		return sliceAt[T](p, 1), 0
	}
	return sliceAt[T](p, n), -1
}

func unary[T, R any](f func(T) R) loop {
	return func(dst, a, _, _ *byte, n, repeated int) {
		out := sliceAt[R](dst, n)
		x, xMask := operand[T](a, n, repeated)
		for i := range out {
			out[i] = f(x[i&xMask])
		}
	}
}

func binary[T, R any](f func(T, T) R) loop {
	return func(dst, a, b, _ *byte, n, repeated int) {
		out := sliceAt[R](dst, n)
		x, xMask := operand[T](a, n, repeated)
		y, yMask := operand[T](b, n, repeated>>1)
		for i := range out {
			out[i] = f(x[i&xMask], y[i&yMask])
		}
	}
}

// add is spelled out because sums and all-reduces cannot afford a call for each element.
func add[T number](dst, a, b, _ *byte, n, repeated int) {
	out := sliceAt[T](dst, n)
	x, xMask := operand[T](a, n, repeated)
	y, yMask := operand[T](b, n, repeated>>1)
	for i := range out {
		out[i] = x[i&xMask] + y[i&yMask]
	}
}

func mulAdd[T number](dst, a, b, c *byte, n, repeated int) {
	out := sliceAt[T](dst, n)
	x, xMask := operand[T](a, n, repeated)
	y, yMask := operand[T](b, n, repeated>>1)
	z, zMask := operand[T](c, n, repeated>>2)
	for i := range out {
		out[i] = T(x[i&xMask]*y[i&yMask]) + z[i&zMask]
	}
}

func where[T any](dst, a, b, c *byte, n, repeated int) {
	out := sliceAt[T](dst, n)
	condition, conditionMask := operand[bool](a, n, repeated)
	x, xMask := operand[T](b, n, repeated>>1)
	y, yMask := operand[T](c, n, repeated>>2)
	for i := range out {
		if condition[i&conditionMask] {
			out[i] = x[i&xMask]
		} else {
			out[i] = y[i&yMask]
		}
	}
}
