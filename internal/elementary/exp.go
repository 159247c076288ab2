package elementary

import "math"

// Exp returns eˣ.
func Exp(x float64) float64 {
	if math.IsNaN(x) {
		return x
	}
	n, excess := splitExp(min(max(x, -746), 710)) // past these, the result is 0 or infinite
	// 2ⁿ itself may be out of range, but its two halves are not.
	half := n >> 1
	return float64(float64((1+excess)*powerOfTwo(half)) * powerOfTwo(n-half))
}

// Expm1 returns eˣ - 1, which near 0 is more precise than the difference.
func Expm1(x float64) float64 {
	if math.IsNaN(x) || math.Abs(x) < 0x1p-54 {
		return x
	}
	n, excess := splitExp(min(max(x, -40), 710)) // past these, the result is -1 or infinite
	half := powerOfTwo(n - 1)                    // 2ⁿ itself may be out of range
	return float64(2 * (float64(half*excess) + (half - 0.5)))
}

// splitExp writes eˣ as 2ⁿ·(1 + excess), by the Taylor series of the small x - n·ln 2.
func splitExp(x float64) (n int, excess float64) {
	whole := math.RoundToEven(x * math.Log2E)
	r := x - float64(whole*ln2High)
	r -= float64(whole * ln2Low)
	series := polynomial(r, 1.0/6227020800, 1.0/479001600, 1.0/39916800, 1.0/3628800, 1.0/362880, 1.0/40320,
		1.0/5040, 1.0/720, 1.0/120, 1.0/24, 1.0/6, 1.0/2)
	return int(whole), r + float64(r*r*series)
}

func powerOfTwo(n int) float64 { return math.Float64frombits(uint64(n+1023) << 52) }

// Tanh returns the hyperbolic tangent of x.
func Tanh(x float64) float64 {
	if math.IsNaN(x) {
		return x
	}
	a := min(math.Abs(x), 20) // past this, the result rounds to 1
	n, excess := splitExp(a + a)
	scale := powerOfTwo(n)
	grown := float64(scale*excess) + (scale - 1) // e²ᵃ - 1, in an order that does not cancel near 0
	return math.Copysign(grown/(grown+2), x)
}

// Erf returns the error function of x. Its coefficients are least-squares fits: of erf(x)/x - 1 below 1, and from there
// on of the logarithm of 1 - erf(x).
func Erf(x float64) float64 {
	a := min(math.Abs(x), 6) // past this, the result rounds to 1
	if a < 1 {
		return x + float64(x*polynomial(x*x,
			-7.783072047256754e-10, 1.3712628814674872e-08, -1.6206608356867929e-07, 1.6447154868122808e-06,
			-1.4924712509522804e-05, 0.0001205529346521502, -0.000854832591965114, 0.005223977605729029,
			-0.026866170643026575, 0.11283791670943219, -0.3761263890318347, 0.12837916709551256))
	}
	rest := Exp(polynomial(a-1,
		-4.777868207634251e-12, 1.1752487508682114e-10, -1.3025178793586553e-09, 8.428841004726806e-09,
		-3.3071660431991294e-08, 5.7227819030923896e-08, 2.061713408877293e-07, -2.133619017981493e-06,
		9.672840880467775e-06, -2.7199846221685276e-05, 2.629665732347278e-05, 0.0002373163738623397,
		-0.0019779012210870256, 0.010033825184679004, -0.04156109802630228, -0.8431072563592932,
		-2.6389675142347806, -1.8496055099332482))
	return math.Copysign(1-rest, x)
}
