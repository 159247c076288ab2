package elementary

import (
	"math"
	"math/bits"
)

// Mod is [math.Mod], which is exact too, but takes a step for every bit of the quotient. This takes one for every 63.
func Mod(x, y float64) float64 {
	switch {
	case y == 0 || math.IsNaN(x) || math.IsNaN(y) || math.IsInf(x, 0):
		return math.NaN()
	case math.Abs(x) < math.Abs(y):
		return x
	}
	rest, exponent := integerParts(math.Abs(x))
	divisor, unit := integerParts(math.Abs(y))
	for {
		shift := min(exponent-unit, 63)
		rest = bits.Rem64(rest>>(64-shift), rest<<shift, divisor)
		exponent -= shift
		if exponent == unit {
			return math.Copysign(math.Ldexp(float64(rest), unit), x)
		}
	}
}
