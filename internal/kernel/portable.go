package kernel

import (
	"math"
	"unsafe"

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
	set.loops[Exp][tensor.Float32] = unary(exp32)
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
		Relu: unary(func(a T) T {
			if a < 0 {
				return 0
			}
			return a
		}),
		ReluGradient: binary(func(gradient, a T) T {
			if a <= 0 {
				return 0
			}
			return gradient
		}),
	})
	for rows := 1; rows <= tileRows; rows++ {
		set.tiles[dtype][rows] = tiles[T](rows)
	}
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
	for op, f := range map[Op]func(float64) float64{Abs: math.Abs, Exp: math.Exp, Log: math.Log, Sqrt: math.Sqrt, Tanh: math.Tanh} {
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

// exp32 writes x as n·ln 2 + r, sums the Taylor series of the small r, and scales by 2ⁿ.
func exp32(x float32) float32 {
	const ln2High = 355.0 / 512 // has so few bits that its product with n is exact
	r := min(max(x, -104), 89)  // past these, the result is 0 or infinite
	n := float32(math.RoundToEven(float64(float32(r * math.Log2E))))
	r -= float32(n * ln2High)
	r -= float32(n * (math.Ln2 - ln2High))
	series := float32(1.0 / 5040)
	for _, coefficient := range [...]float32{1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 1.0 / 2, 1, 1} {
		series = float32(series*r) + coefficient
	}
	// 2ⁿ itself may be out of range, but its two halves are not.
	half := int32(n) >> 1
	return float32(series*powerOfTwo(half)) * powerOfTwo(int32(n)-half)
}

func powerOfTwo(n int32) float32 { return math.Float32frombits(uint32(n+127) << 23) }

func tiles[T number](rows int) tileLoop {
	size := int(unsafe.Sizeof(T(0)))
	width := panelBytes / size
	return func(c, a, b *byte, cStride, aStride, depth, panels int, accumulate bool) {
		packed := sliceAt[T](b, panels*depth*width)
		for row := range rows {
			left := sliceAt[T]((*byte)(unsafe.Add(unsafe.Pointer(a), row*aStride)), depth)
			out := sliceAt[T]((*byte)(unsafe.Add(unsafe.Pointer(c), row*cStride)), panels*width)
			if !accumulate {
				clear(out)
			}
			for column := 0; column < len(out); column += 8 {
				addProducts((*[8]T)(out[column:]), left, packed[column/width*depth*width+column%width:], width)
			}
		}
	}
}

// addProducts keeps its eight sums in registers.
func addProducts[T number](out *[8]T, left, right []T, stride int) {
	s0, s1, s2, s3, s4, s5, s6, s7 := out[0], out[1], out[2], out[3], out[4], out[5], out[6], out[7]
	for k, x := range left {
		y := (*[8]T)(right[k*stride:])
		s0, s1, s2, s3 = s0+T(x*y[0]), s1+T(x*y[1]), s2+T(x*y[2]), s3+T(x*y[3])
		s4, s5, s6, s7 = s4+T(x*y[4]), s5+T(x*y[5]), s6+T(x*y[6]), s7+T(x*y[7])
	}
	*out = [8]T{s0, s1, s2, s3, s4, s5, s6, s7}
}
