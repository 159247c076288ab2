package elementary

import "math"

// CosPi returns the cosine of π·x. In that unit, an angle is brought within π/4 of an axis with no rounding.
func CosPi(x float64) float64 {
	turns := math.RoundToEven(x / 2)
	r := math.Abs(x - float64(2*turns))
	switch {
	case r <= 0.25:
		return cosNearZero(math.Pi * r)
	case r < 0.75:
		return sinNearZero(float64(math.Pi * (0.5 - r)))
	}
	return -cosNearZero(math.Pi * (1 - r))
}

// cosNearZero sums the Taylor series, up to π/4.
func cosNearZero(x float64) float64 {
	return polynomial(x*x, 1.0/20922789888000, -1.0/87178291200, 1.0/479001600, -1.0/3628800, 1.0/40320, -1.0/720, 1.0/24, -1.0/2, 1)
}

// sinNearZero sums the Taylor series, up to π/4.
func sinNearZero(x float64) float64 {
	square := x * x
	series := polynomial(square, 1.0/355687428096000, -1.0/1307674368000, 1.0/6227020800, -1.0/39916800, 1.0/362880, -1.0/5040, 1.0/120, -1.0/6)
	return x + float64(x*square*series)
}
