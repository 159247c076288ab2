package kernel

import "math"

// The float32 functions that have assembly twins. Each product is converted before it is added, so that no compiler
// fuses the two. The odd coefficients are minimax fits, and the tests hold each function to a few units in the last place.

const (
	ln2High = 355.0 / 512 // has so few bits that its product with any exponent is exact
	ln2Low  = math.Ln2 - ln2High
)

// exp32 writes x as n·ln 2 + r, sums the Taylor series of the small r, and scales by 2ⁿ.
func exp32(x float32) float32 {
	r := min(max(x, -104), 89) // past these, the result is 0 or infinite
	n := float32(math.RoundToEven(float64(float32(r * math.Log2E))))
	r -= float32(n * ln2High)
	r -= float32(n * ln2Low)
	series := polynomial(r, 1.0/5040, 1.0/720, 1.0/120, 1.0/24, 1.0/6, 1.0/2, 1, 1)
	// 2ⁿ itself may be out of range, but its two halves are not.
	half := int32(n) >> 1
	return float32(float32(series*powerOfTwo(half)) * powerOfTwo(int32(n)-half))
}

func powerOfTwo(n int32) float32 { return math.Float32frombits(uint32(n+127) << 23) }

func polynomial(x float32, coefficients ...float32) float32 {
	sum := coefficients[0]
	for _, coefficient := range coefficients[1:] {
		sum = float32(sum*x) + coefficient
	}
	return sum
}

func log32(x float32) float32 {
	switch {
	case x == 0:
		return float32(math.Inf(-1))
	case x < 0:
		return float32(math.NaN())
	case x < 0x1p-126:
		return logOfScaled(x*0x1p23, 23)
	case x <= math.MaxFloat32:
		return logOfScaled(x, 0)
	}
	return x // +∞ or NaN
}

// logOfScaled returns log(x/2ˢᶜᵃˡᵉ) for a positive x that is finite and not denormal. It writes x as 2ⁿ·(1 + f), with
// 1 + f between √½ and √2. Then log(1 + f) is 2·atanh(s) for s = f/(2 + f), and that series begins with 2s = f - s·f.
func logOfScaled(x, scale float32) float32 {
	bits := int32(math.Float32bits(x))
	n := (bits - int32(math.Float32bits(math.Sqrt2/2))) >> 23
	f := math.Float32frombits(uint32(bits-n<<23)) - 1
	s := f / (2 + f)
	square := float32(s * s)
	tail := float32(square * polynomial(square, 2.0/9, 2.0/7, 2.0/5, 2.0/3))
	whole := float32(n) - scale
	small := float32(whole*ln2Low) - float32(s*(f-tail))
	return float32(whole*ln2High) + f + small
}

// logOfSum returns log(a + b) with what the sum's rounding lost. a is 0 or at least |b|, and the sum suits logOfScaled.
func logOfSum(a, b float32) float32 {
	sum := a + b
	lost := b - (sum - a)
	return logOfScaled(sum, 0) + lost/sum
}

// softplus32 takes the exponential of a negative number only, which cannot overflow.
func softplus32(x float32) float32 { return relu(x) + logOfSum(1, exp32(min(x, -x))) }

// sigmoid takes the exponential of a negative number only, which cannot overflow.
func sigmoid[T float](exp func(T) T) func(T) T {
	return func(x T) T {
		if x < 0 {
			e := exp(x)
			return e / (1 + e)
		}
		return 1 / (1 + exp(-x))
	}
}

// odd extends a function of magnitudes to both signs.
func odd(f func(float32) float32) func(float32) float32 {
	return func(x float32) float32 {
		sign := math.Float32bits(x) & (1 << 31)
		return math.Float32frombits(math.Float32bits(f(math.Float32frombits(math.Float32bits(x)^sign))) | sign)
	}
}

// tanhOfMagnitude uses a polynomial near 0, where the difference would cancel.
func tanhOfMagnitude(a float32) float32 {
	if a < 0.625 {
		square := float32(a * a)
		return a + float32(a*float32(square*polynomial(square, -0.005704911, 0.020639023, -0.053739697, 0.13331442, -0.3333328)))
	}
	return 1 - 2/(exp32(a+a)+1)
}

// erfOfMagnitude fits the logarithm of 1 - erf from 1 on. Past 4 the result rounds to 1.
func erfOfMagnitude(a float32) float32 {
	if a < 1 {
		return a + float32(a*polynomial(float32(a*a),
			7.8537734e-05, -0.00080101687, 0.005188325, -0.026853811, 0.112835854, -0.37612626, 0.12837917))
	}
	return 1 - exp32(polynomial(min(a, 4)-1,
		-2.1686761e-05, 0.00028952793, -0.0020119664, 0.010046452, -0.04156348, -0.8431071, -2.6389675, -1.8496056))
}
