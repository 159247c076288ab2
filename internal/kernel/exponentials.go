package kernel

import "math"

// Exponentials of numbers that are at most 0, which take half the steps of exp32. A result near 2⁻¹⁰⁰ or less is 0: beside a
// softmax's largest term of 1 it counts for nothing, and its products could be denormal, and slow.

const (
	lowestPower = 100
	// A sum with rounder is rounded to a whole number, and ends in the bits of an exponent. Those are 0 for the lowest power.
	rounder = 0x1.8p23 + lowestPower
	unbias  = 1 << (127 - lowestPower) // makes up for what that exponent lacks
)

// fractionalPowers are the coefficients of 2ˣ times unbias, for x between -½ and ½.
var fractionalPowers = [...]float32{
	0.0013264727 * unbias, 0.009671513 * unbias, 0.055507336 * unbias, 0.24022242 * unbias, 0.693147 * unbias, unbias,
}

func wholePower(rounded float32) float32 {
	return math.Float32frombits(math.Float32bits(rounded) << 23)
}

// exp2Below returns 2ˣ.
func exp2Below(x float32) float32 {
	x = max(x, -lowestPower)
	rounded := x + rounder
	return float32(polynomial(x+(rounder-rounded), fractionalPowers[:]...) * wholePower(rounded))
}

// expBelow32 returns e to the power a - b. Only kernels that also multiply matrices use it, so it may fuse as they do.
func expBelow32(a, b float32) float32 {
	x := max(a-b, -lowestPower*math.Ln2)
	rounded := fusedMulAdd(x, math.Log2E, rounder)
	fraction := fusedMulAdd(x, math.Log2E, rounder-rounded)
	power := fractionalPowers[0]
	for _, coefficient := range fractionalPowers[1:] {
		power = fusedMulAdd(power, fraction, coefficient)
	}
	return power * wholePower(rounded)
}

// fusedMulAdd leaves the product exact. It rounds the sum twice, so once in a great while it differs from the instruction.
func fusedMulAdd(a, b, c float32) float32 { return float32(float64(a)*float64(b) + float64(c)) }
