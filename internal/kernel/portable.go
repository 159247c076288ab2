package kernel

import "github.com/lockstep/lockstep/tensor"

// portable returns the plain Go loops. Products are converted before they are added, which keeps the compiler
// from fusing the two on some architectures and not on others.
func portable() *instructionSet {
	set := &instructionSet{name: "go", uint8ToFloat32: unary(func(a uint8) float32 { return float32(a) })}
	set.bfloat16ToFloat32 = widenBFloat16
	for op, loops := range definitions {
		for dtype, l := range loops {
			set.loops[op][dtype] = l
		}
	}
	for _, add := range []func(*instructionSet){
		addInteger[int8], addInteger[int16], addInteger[int32], addInteger[int64],
		addInteger[uint8], addInteger[uint16], addInteger[uint32], addInteger[uint64],
		addNumber[float32], addNumber[float64],
	} {
		add(set)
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
	set.add(dtype, numberLoops[T]())
	set.add(dtype, boundingLoops[T]())
	set.tilers[dtype] = portableTiler(dtype.Size(), portableTiles[T])
}

func addInteger[T integer](set *instructionSet) {
	addNumber[T](set)
	set.add(tensor.DTypeOf[T](), integerLoops[T]())
	set.add(tensor.DTypeOf[T](), integerMathLoops[T]())
}

// onFloats gives the loops of a function that is computed in float64, and rounded once for float32. The
// function must give the same bits on every architecture, as those of package math do only if they round exactly.
func onFloats(f func(float64) float64) loopsByType {
	return loopsByType{tensor.Float32: unary(func(a float32) float32 { return float32(f(float64(a))) }), tensor.Float64: unary(f)}
}

// bySize gives the loops of an op that only moves elements, from one loop for each size in bytes.
func bySize(loops map[int]loop) loopsByType {
	all := loopsByType{}
	for dtype := range dtypeCount {
		all[dtype] = loops[dtype.Size()]
	}
	return all
}

// operand returns the elements of a loop's operand, and a mask that maps the loop's index to one of them.
func operand[T any](p *byte, n, repeated int) (values []T, mask int) {
	if repeated&1 != 0 {
		return sliceAt[T](p, 1), 0
	}
	return sliceAt[T](p, n), -1
}

// unary and binary are not inlined, since the compiler would copy the closure for each op, and still call f indirectly.
//
//go:noinline
func unary[T, R any](f func(T) R) loop {
	return func(dst, a, _, _ *byte, n, repeated int) {
		out := sliceAt[R](dst, n)
		x, xMask := operand[T](a, n, repeated)
		for i := range out {
			out[i] = f(x[i&xMask])
		}
	}
}

//go:noinline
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
