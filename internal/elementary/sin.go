package elementary

import (
	"math"
	"math/bits"
)

// Sin returns the sine of x, however large x is.
func Sin(x float64) float64 {
	if x == 0 {
		return x
	}
	sine := sinTurned(math.Abs(x), 0)
	if x < 0 {
		return -sine
	}
	return sine
}

// Cos returns the cosine of x, however large x is.
func Cos(x float64) float64 { return sinTurned(math.Abs(x), 1) }

// sinTurned returns the sine of a, which is not negative, plus so many right angles.
func sinTurned(a float64, quarters uint64) float64 {
	if math.IsNaN(a) || math.IsInf(a, 0) {
		return math.NaN()
	}
	if a > math.Pi/4 {
		whole, rest := rightAngles(a)
		a, quarters = rest, quarters+whole
	}
	switch quarters % 4 {
	case 0:
		return sinNearZero(a)
	case 1:
		return cosNearZero(a)
	case 2:
		return -sinNearZero(a)
	}
	return -cosNearZero(a)
}

// twoOverPi holds the bits of 2/π, with the point after the first word.
var twoOverPi = [...]uint64{
	0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
	0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484, 0xe99c7026b45f7e41,
	0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7,
	0x4f463f669e5fea2d, 0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab,
}

// rightAngles writes a finite a above π/4 as whole·π/2 + rest, where whole counts modulo 4 and |rest| is at most π/4.
//
// This is Payne and Hanek's reduction. It multiplies a by 2/π in integers, and leaves out the leading bits of 2/π, which
// give only whole turns. No float64 is nearer than 2⁻⁶² to a multiple of π/2, so 128 bits of the fraction are enough.
func rightAngles(a float64) (whole uint64, rest float64) {
	mantissa, exponent := integerParts(a)
	first := uint(exponent + 62) // the place in the table of the bit that counts two right angles
	word := func(i uint) uint64 {
		return twoOverPi[first/64+i]<<(first%64) | twoOverPi[first/64+i+1]>>(64-first%64)
	}
	carried, low := bits.Mul64(mantissa, word(2))
	high, middle := bits.Mul64(mantissa, word(1))
	middle, carry := bits.Add64(middle, carried, 0)
	high += mantissa*word(0) + carry

	whole = (high + 1<<61) >> 62 // to the nearest
	high, middle = high<<2|middle>>62, middle<<2|low>>62
	sign := 1.0
	if int64(high) < 0 {
		high, middle, sign = ^high, ^middle, -1
	}
	const quarterPi = 0xc90fdaa22168c235 // times 2⁶⁴
	zeros := bits.LeadingZeros64(high)
	radians, _ := bits.Mul64(high<<zeros|middle>>(64-zeros), quarterPi)
	return whole, float64(sign * float64(int64(radians>>1)) * powerOfTwo(-62-zeros))
}

// integerParts writes a positive, finite a as mantissa·2ᵉˣᵖᵒⁿᵉⁿᵗ, with a mantissa of 53 bits.
func integerParts(a float64) (mantissa uint64, exponent int) {
	fraction, exponent := math.Frexp(a)
	return uint64(int64(fraction * 0x1p53)), exponent - 53
}
