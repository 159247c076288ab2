package elementary_test

import (
	"crypto/sha256"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/internal/elementary"
)

var functions = map[string]struct {
	ours, reference func(float64) float64
	hash            string
}{
	"Exp":      {elementary.Exp, exp, "855427ef9c4c2ad3"},
	"Log":      {elementary.Log, log, "fc84f8e7d9155cfb"},
	"Softplus": {elementary.Softplus, func(x float64) float64 { return max(x, math.Log1p(exp(min(x, 700)))) }, "d71e896624e84e58"},
	"Log1p":    {elementary.Log1p, math.Log1p, "ddaaf000efcd51a3"},
	"Expm1":    {elementary.Expm1, math.Expm1, "252782d5e096bac1"},
	"Tanh":     {elementary.Tanh, math.Tanh, "805d7044419c28ee"},
	"Erf":      {elementary.Erf, math.Erf, "259e7e7c42066155"},
	"CosPi":    {elementary.CosPi, cosPi, "030b62548e548870"},
}

// exp avoids the ends of the range, where math.Exp overflows too early on amd64 and underflows too early on arm64.
func exp(x float64) float64 {
	switch {
	case x > 700:
		return math.Exp(x-1) * math.E
	case x < -700:
		return math.Exp(x+64) * math.Exp(-64)
	}
	return math.Exp(x)
}

// log avoids denormals, which math.Log gets wrong on amd64.
func log(x float64) float64 {
	if x < 0x1p-1022 {
		return math.Log(x*0x1p60) - 60*math.Ln2
	}
	return math.Log(x)
}

// cosPi keeps the rounding of π·x small beside the result.
func cosPi(x float64) float64 {
	r := math.Abs(math.Remainder(x, 2))
	if r < 0.25 {
		return math.Cos(math.Pi * r)
	}
	return math.Sin(math.Pi * (0.5 - r))
}

// sweep gives the same numbers on every architecture: the ends of the ranges, any bits, and many of moderate size.
func sweep() []float64 {
	var values []float64
	for _, x := range []float64{
		0, 5e-324, 0x1p-1022, 0.25, 0.5, math.Sqrt2 / 2, 0.75, 1, math.Sqrt2, 2, 6, 20,
		708.4, 709.78, 709.79, 745.1, 745.2, math.MaxFloat64, math.Inf(1), math.NaN(),
	} {
		for _, near := range []float64{math.Nextafter(x, 0), x, math.Nextafter(x, math.Inf(1))} {
			values = append(values, near, -near)
		}
	}
	source := rand.NewPCG(1, 2)
	for i := range 30000 {
		values = append(values, math.Float64frombits(source.Uint64()))
		values = append(values, math.Ldexp(float64(int64(source.Uint64())), i%16-68))
		values = append(values, 1+math.Ldexp(float64(int64(source.Uint64())), -64-i%50))
	}
	return values
}

// within reports whether two numbers are so many units in the last place apart at most. Zeros, infinities and NaNs must agree.
func within(got, want float64, units uint64) bool {
	a, b := math.Float64bits(got), math.Float64bits(want)
	switch {
	case math.IsNaN(got) || math.IsNaN(want):
		return math.IsNaN(got) && math.IsNaN(want)
	case want == 0 || math.IsInf(want, 0):
		return a == b
	}
	return max(a, b)-min(a, b) <= units
}

func TestFunctionsAreWithinFourUnitsInTheLastPlaceOfPackageMath(t *testing.T) {
	values := sweep()
	for name, f := range functions {
		for _, x := range values {
			if got, want := f.ours(x), f.reference(x); !within(got, want, 4) {
				t.Errorf("%s(%v) = %v, want %v", name, x, got, want)
				break
			}
		}
	}
}

// A new hash needs a new arithmetic.Revision.
func TestFunctionsHaveTheSameBitsOnEveryArchitecture(t *testing.T) {
	values := sweep()
	for name, f := range functions {
		var text []byte
		for _, x := range values {
			text = fmt.Appendf(text, "%b ", f.ours(x)) // exact, and the same for all NaNs
		}
		if got := fmt.Sprintf("%.8x", sha256.Sum256(text)); got != f.hash {
			t.Errorf("%s hashes to %s", name, got)
		}
	}
}
