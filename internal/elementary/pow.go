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

// Pow32 is Pow for float32.
func Pow32(x, y float32) float32 {
	if 0 < x && x <= math.MaxFloat32 && -math.MaxFloat32 <= y && y <= math.MaxFloat32 {
		return float32(roughPow(float64(x), float64(y)))
	}
	return float32(signedPow(float64(x), float64(y), roughPow))
}

// roughPow takes the steps of Log and Exp with series that give 32 bits, for a result within a float32's range. They are
// summed in pairs of terms, which a processor can work on at once.
func roughPow(a, y float64) float64 {
	bits := int64(math.Float64bits(a))
	n := (bits - int64(math.Float64bits(math.Sqrt2/2))) >> 52
	fraction := math.Float64frombits(uint64(bits - n<<52))
	s := (fraction - 1) / (fraction + 1)
	s2 := s * s
	s4 := s2 * s2
	series := line(s4*s4, line(s4, line(s2, 2.0/15, 2.0/13), line(s2, 2.0/11, 2.0/9)), line(s4, line(s2, 2.0/7, 2.0/5), line(s2, 2.0/3, 2)))
	logarithm := float64(y * line(s, series, float64(float64(n)*math.Ln2)))
	if math.Abs(logarithm) > 110 {
		return Exp(logarithm) // 0 or infinite as a float32
	}
	const shift = 0x3p51 // a sum with this has no bits left for a fraction
	whole := line(logarithm, math.Log2E, shift) - shift
	r := line(whole, -math.Ln2, logarithm)
	r2 := r * r
	high := line(r2, line(r2, line(r, 1.0/362880, 1.0/40320), line(r, 1.0/5040, 1.0/720)), line(r, 1.0/120, 1.0/24))
	return line(r2*r2, high, line(r2, line(r, 1.0/6, 1.0/2), r+1)) * powerOfTwo(int(whole))
}

func line(x, slope, intercept float64) float64 { return float64(x*slope) + intercept }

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
