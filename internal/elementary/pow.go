package elementary

import "math"

// Pow returns x to the power y, with the special cases of [math.Pow]. A power that a float64 can hold is exact.
func Pow(x, y float64) float64 {
	return signedPow(x, y, func(a, y float64) float64 {
		logarithm := logPair(a)
		if rough := y * logarithm.high; math.Abs(rough) > 746 {
			return Exp(rough) // 0 or infinite
		}
		return expOfPair(logarithm.times(pair{high: y}))
	})
}

// Pow32 is Pow for float32, to which a float64's logarithm is precise enough.
func Pow32(x, y float32) float32 {
	return float32(signedPow(float64(x), float64(y), func(a, y float64) float64 { return Exp(y * Log(a)) }))
}

// signedPow extends a power of the positive numbers other than 1, to finite exponents, to all arguments.
func signedPow(x, y float64, ofPositive func(a, y float64) float64) float64 {
	a := math.Abs(x)
	var power float64
	switch {
	case y == 0 || x == 1:
		return 1
	case math.IsNaN(x) || math.IsNaN(y) || x < 0 && !math.IsInf(x, 0) && y != math.Trunc(y):
		return math.NaN()
	case a == 1:
		power = 1
	case a != 0 && !math.IsInf(a, 0) && !math.IsInf(y, 0):
		power = ofPositive(a, y)
	case (a > 1) == (y > 0):
		power = math.Inf(1)
	}
	if math.Signbit(x) && y == math.Trunc(y) && math.Abs(y) < 0x1p53 && int64(y)%2 != 0 {
		return -power
	}
	return power
}

// logPair takes the steps of logOfScaled in pairs. An exponent may magnify its error by 2¹⁰.
func logPair(a float64) pair {
	fraction, n := math.Frexp(a)
	if fraction < math.Sqrt2/2 {
		fraction, n = fraction+fraction, n-1
	}
	s := quotient(fraction-1, exactSum(fraction, 1))
	square := s.times(s)
	tail := float64(square.high * polynomial(square.high,
		2.0/27, 2.0/25, 2.0/23, 2.0/21, 2.0/19, 2.0/17, 2.0/15, 2.0/13, 2.0/11, 2.0/9, 2.0/7, 2.0/5))
	twoThirds := pair{0x15555555555555p-53, 2.0/3 - 0x15555555555555p-53}
	series := twoThirds.plus(pair{high: tail}).times(square).plus(pair{high: 2})
	return series.times(s).plus(timesLn2(float64(n)))
}

func timesLn2(whole float64) pair { return exactSum(float64(whole*ln2High), float64(whole*ln2Low)) }

// expOfPair takes the steps of Exp, with the leading terms in pairs.
func expOfPair(x pair) float64 {
	whole := math.RoundToEven(x.high * math.Log2E)
	r := x.plus(timesLn2(-whole))
	tail := float64(r.high * polynomial(r.high, 1.0/87178291200, 1.0/6227020800, 1.0/479001600, 1.0/39916800, 1.0/3628800,
		1.0/362880, 1.0/40320, 1.0/5040, 1.0/720, 1.0/120, 1.0/24, 1.0/6))
	series := exactSum(0.5, tail).times(r).plus(pair{high: 1}).times(r).plus(pair{high: 1})
	return math.Ldexp(series.high, int(whole))
}
