package kernel

import (
	"math"

	"github.com/lockstep/lockstep/internal/elementary"
	"github.com/lockstep/lockstep/tensor"
)

// The elementwise operations of C's math library. boundingLoops and integerMathLoops give them their other loops.
var (
	Pow   = define(loopsByType{tensor.Float32: power(elementary.Pow32), tensor.Float64: power(elementary.Pow)})
	Rsqrt = define(loopsByType{tensor.Float32: unary(rsqrt[float32]), tensor.Float64: unary(rsqrt[float64])})
	Log1p = define(loopsByType{tensor.Float32: unary(log1p32), tensor.Float64: unary(elementary.Log1p)})
	Expm1 = define(loopsByType{tensor.Float32: unary(expm1of32), tensor.Float64: unary(elementary.Expm1)})
	Sin   = define(loopsByType{tensor.Float32: periodic(nearSin, nearSin32, elementary.Sin), tensor.Float64: unary(elementary.Sin)})
	Cos   = define(loopsByType{tensor.Float32: periodic(nearCos, nearCos32, elementary.Cos), tensor.Float64: unary(elementary.Cos)})

	nearSin = define(loopsByType{tensor.Float32: unary(nearSin32)}) // only in Sin
	nearCos = define(loopsByType{tensor.Float32: unary(nearCos32)}) // only in Cos

	Round     = define(onFloats(math.RoundToEven))
	Floor     = define(onFloats(math.Floor))
	Ceil      = define(onFloats(math.Ceil))
	Trunc     = define(onFloats(math.Trunc))
	Fmod      = define(loopsByType{tensor.Float32: binary(fmod[float32]), tensor.Float64: binary(fmod[float64])})
	Remainder = define(loopsByType{tensor.Float32: floored(fmod[float32]), tensor.Float64: floored(fmod[float64])})
	Sign      = define(nil)
	Clip      = define(nil)
)

func boundingLoops[T number]() map[Op]loop { return map[Op]loop{Sign: unary(sign[T]), Clip: clip[T]} }

func integerMathLoops[T integer]() map[Op]loop {
	same := unary(func(a T) T { return a })
	truncated := func(a, b T) T { return a % b }
	return map[Op]loop{
		Round: same, Floor: same, Ceil: same, Trunc: same,
		Fmod: binary(truncated), Remainder: floored(truncated), Pow: binary(integerPower[T]),
	}
}

func rsqrt[T float](a T) T { return 1 / T(math.Sqrt(float64(a))) }

func sign[T number](a T) (s T) {
	switch {
	case a > 0:
		s++
	case a < 0:
		s--
	}
	return s
}

func clip[T number](dst, a, b, c *byte, n, repeated int) {
	out := sliceAt[T](dst, n)
	x, xMask := operand[T](a, n, repeated)
	low, lowMask := operand[T](b, n, repeated>>1)
	high, highMask := operand[T](c, n, repeated>>2)
	for i := range out {
		out[i] = min(max(x[i&xMask], low[i&lowMask]), high[i&highMask])
	}
}

func fmod[T float](a, b T) T { return T(elementary.Mod(float64(a), float64(b))) }

// floored turns a remainder that has the sign of the dividend into one that has the divisor's.
func floored[T number](truncated func(a, b T) T) loop {
	return binary(func(a, b T) T {
		rest := truncated(a, b)
		if rest != 0 && (rest < 0) != (b < 0) {
			return rest + b
		}
		return rest
	})
}

// power takes the common exponents by plain arithmetic. One that is repeated may have a faster loop, for the same bits.
func power[T float](general func(a, b T) T) loop {
	each := binary(func(a, b T) T {
		switch {
		case b == 1:
			return a
		case b == 2:
			return a * a
		case b == 3:
			return a * a * a
		case b == -1:
			return 1 / a
		case b == 0.5 && a > 0:
			return T(math.Sqrt(float64(a)))
		case b == -0.5 && a > 0:
			return rsqrt(a)
		}
		return general(a, b)
	})
	dtype := tensor.DTypeOf[T]()
	return func(dst, a, b, _ *byte, n, repeated int) {
		switch exponent := sliceAt[T](b, 1)[0]; {
		case repeated&0b11 == 0b10 && exponent == 1: // as in the gradient of a square
			copy(sliceAt[T](dst, n), sliceAt[T](a, n))
		case repeated&0b11 == 0b10 && exponent == 2:
			active.loops[Mul][dtype](dst, a, a, nil, n, 0)
		case repeated&0b11 == 0b10 && exponent == 3:
			cubes := sliceAt[T](dst, n)
			for i, x := range sliceAt[T](a, n) {
				cubes[i] = x * x * x
			}
		default:
			each(dst, a, b, nil, n, repeated)
		}
	}
}

// integerPower wraps. A negative exponent gives a fraction, which is rounded toward zero.
func integerPower[T integer](a, b T) T {
	if b < 0 {
		if a != 1 && a+1 != 0 {
			return 0
		}
		b &= 1
	}
	result := T(1)
	for ; b > 0; b >>= 1 {
		if b&1 != 0 {
			result *= a
		}
		a *= a
	}
	return result
}

// The rest have assembly twins, and keep to the rules of functions.go.

func log1p32(x float32) float32 {
	switch {
	case x == -1:
		return float32(math.Inf(-1))
	case x < -1:
		return float32(math.NaN())
	case x != 0 && x <= math.MaxFloat32:
		return logOfSum(1, x) // above 1, the loss is exact for as long as it matters
	}
	return x
}

// expm1of32 takes the steps of exp32, but leaves the 1 out of the series.
func expm1of32(x float32) float32 {
	if max(x, -x) < 0x1p-25 {
		return x
	}
	r := min(max(x, -20), 89) // past these, the result is -1 or infinite
	n := float32(math.RoundToEven(float64(float32(r * math.Log2E))))
	r -= float32(n * ln2High)
	r -= float32(n * ln2Low)
	excess := r + float32(float32(r*r)*polynomial(r, 1.0/40320, 1.0/5040, 1.0/720, 1.0/120, 1.0/24, 1.0/6, 1.0/2))
	half := powerOfTwo(int32(n) - 1) // 2ⁿ itself may be out of range
	result := float32(half*excess) + (half - 0.5)
	return result + result
}

// nearAngle bounds the angles that float32 arithmetic can reduce: they count fewer than 2¹⁴ right angles.
const nearAngle = 25000

// halfPi is π/2 in parts. All but the last have 10 bits, so that their products with a count of right angles are exact.
var halfPi = [...]float32{0x324p-9, 0x3f6p-21, 0x2a2p-31, 0x216p-43, math.Pi/2 - 0x324p-9 - 0x3f6p-21 - 0x2a2p-31 - 0x216p-43}

func nearSin32(x float32) float32 {
	sign := math.Float32bits(x) & (1 << 31)
	return math.Float32frombits(math.Float32bits(sinTurned32(x, 0)) ^ sign)
}

func nearCos32(x float32) float32 { return sinTurned32(x, 1) }

// sinTurned32 returns the sine of |x|, a near angle, plus so many right angles, by Cody and Waite's reduction.
func sinTurned32(x float32, quarters int32) float32 {
	x = min(max(x, -x), nearAngle)
	n := float32(math.RoundToEven(float64(float32(x * (2 / math.Pi)))))
	for _, part := range halfPi {
		x -= float32(n * part)
	}
	quarters += int32(n)
	square := float32(x * x)
	var result float32
	if quarters&1 == 0 {
		result = x + float32(x*float32(square*polynomial(square, 1.0/362880, -1.0/5040, 1.0/120, -1.0/6)))
	} else {
		result = polynomial(square, -1.0/3628800, 1.0/40320, -1.0/720, 1.0/24, -1.0/2, 1)
	}
	if quarters&2 != 0 {
		return -result
	}
	return result
}

// periodic gives near angles to the loop of an op, or one by one to its function if they lie among far ones. So a
// result does not depend on its neighbours.
func periodic(op Op, near func(float32) float32, far func(float64) float64) loop {
	limit := math.Float32bits(nearAngle)
	each := unary(func(x float32) float32 {
		if math.Float32bits(x)&math.MaxInt32 <= limit {
			return near(x)
		}
		return float32(far(float64(x)))
	})
	return func(dst, a, _, _ *byte, n, repeated int) {
		angles, _ := operand[uint32](a, n, repeated)
		var spare uint32 // negative once an angle is past the limit
		for _, angle := range angles {
			spare |= limit - angle&math.MaxInt32
		}
		if int32(spare) < 0 {
			each(dst, a, nil, nil, n, repeated)
			return
		}
		active.loops[op][tensor.Float32](dst, a, nil, nil, n, repeated)
	}
}
