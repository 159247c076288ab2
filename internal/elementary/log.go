package elementary

import "math"

// Log returns the natural logarithm of x.
func Log(x float64) float64 {
	switch {
	case x == 0:
		return math.Inf(-1)
	case x < 0:
		return math.NaN()
	case x < 0x1p-1022:
		return logOfScaled(x*0x1p52, 52)
	case x <= math.MaxFloat64:
		return logOfScaled(x, 0)
	}
	return x // +∞ or NaN
}

// logOfScaled returns log(x/2ˢᶜᵃˡᵉ) for a positive x that is finite and not denormal. It writes x as 2ⁿ·(1 + f), with
// 1 + f between √½ and √2. Then log(1 + f) is 2·atanh(s) for s = f/(2 + f), and that series begins with 2s = f - s·f.
func logOfScaled(x, scale float64) float64 {
	bits := int64(math.Float64bits(x))
	n := (bits - int64(math.Float64bits(math.Sqrt2/2))) >> 52
	f := math.Float64frombits(uint64(bits-n<<52)) - 1
	s := f / (2 + f)
	square := s * s
	tail := float64(square * polynomial(square, 2.0/21, 2.0/19, 2.0/17, 2.0/15, 2.0/13, 2.0/11, 2.0/9, 2.0/7, 2.0/5, 2.0/3))
	whole := float64(n) - scale
	small := float64(whole*ln2Low) - float64(s*(f-tail))
	return float64(whole*ln2High) + f + small
}

// Log1p returns log(1 + x), with what the sum's rounding lost.
func Log1p(x float64) float64 {
	sum := 1 + x
	switch {
	case sum == 1:
		return x
	case sum == 0 || math.IsInf(sum, 0):
		return Log(sum)
	}
	return Log(sum) + (x-(sum-1))/sum
}

// Softplus returns log(1 + eˣ).
func Softplus(x float64) float64 {
	e := Exp(-math.Abs(x))
	sum := 1 + e
	lost := e - (sum - 1) // by the sum's rounding
	return max(x, 0) + (Log(sum) + lost/sum)
}
