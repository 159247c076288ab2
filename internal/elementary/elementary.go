// Package elementary computes float64 functions with the same bits on every architecture, which package math does not.
//
// The formulas use only operations that IEEE 754 rounds exactly. Each product is converted before it is added, so that
// no compiler fuses the two. Every result is within a few units in the last place.
package elementary

import "math"

// polynomial takes the coefficient of the highest power first.
func polynomial(x float64, coefficients ...float64) float64 {
	sum := coefficients[0]
	for _, coefficient := range coefficients[1:] {
		sum = float64(sum*x) + coefficient
	}
	return sum
}

const (
	ln2High = 0xb17217f7p-32 // has so few bits that its product with any exponent is exact
	ln2Low  = math.Ln2 - ln2High
)
