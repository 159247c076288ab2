package elementary_test

import (
	"crypto/sha256"
	"fmt"
	"math"
	"math/big"
	"testing"

	"github.com/lockstep/lockstep/internal/elementary"
)

// The values are mpmath's, at 2,000 bits. The second angle is the float64 that lies nearest to a multiple of π/2.
func TestSineAndCosineAreRightWhereTheReductionCancels(t *testing.T) {
	for _, c := range []struct{ angle, sine, cosine float64 }{
		{0x1.0f0cf064dd592p73, -0.8522008497671888, 0.523214785395139},
		{0x1.6ac5b262ca1ffp849, 1.0, -4.687165924254628e-19},
		{0x1.fffffffffffffp1023, 0.004961954789184062, -0.9999876894265599},
		{0x1.921fb54442d18p1, 1.2246467991473532e-16, -1.0},
		{0x1.921fb54442d18p0, 1.0, 6.123233995736766e-17},
		{0x1.6300000000000p8, -3.014435335948845e-05, -0.999999999545659},
		{0x1.0000000400000p29, -0.1665503842914579, -0.9860329454396378},
		{0x1.6ac5b262ca1ffp149, -0.8352539367398361, -0.5498644025217544},
		{0x1.6c6cbc45dc8dep5, 1.0, -6.189806365883577e-19},
	} {
		if sine, cosine := elementary.Sin(c.angle), elementary.Cos(-c.angle); !within(sine, c.sine, 1) || !within(cosine, c.cosine, 1) {
			t.Errorf("got %v and %v for %+v", sine, cosine, c)
		}
	}
}

// Package math keeps only its absolute error small.
func TestSineAndCosineAgreeWithPackageMathAtEverySize(t *testing.T) {
	for _, x := range sweep() {
		for _, pair := range [][2]float64{{elementary.Sin(x), math.Sin(x)}, {elementary.Cos(x), math.Cos(x)}} {
			if got, want := pair[0], pair[1]; !within(got, want, 4) && !(math.Abs(x) > 1 && math.Abs(got-want) < 1e-15) {
				t.Fatalf("got %v at %v, want %v", got, x, want)
			}
		}
	}
}

func TestPowersThatAFloatHoldsAreExactAndTheOthersWithinOneUnit(t *testing.T) {
	for _, base := range []float64{2, 3, -5, 7, 10, 0.75, 1.1, 1 - 0x1p-9, 1.4142} {
		exact := big.NewFloat(1).SetPrec(200)
		for exponent := 1.0; exponent <= 1100; exponent++ {
			want, accuracy := exact.Mul(exact, big.NewFloat(base)).Float64()
			if got := elementary.Pow(base, exponent); !within(got, want, 1) || accuracy == big.Exact && got != want {
				t.Fatalf("%v to the power %v is %v, want %v", base, exponent, got, want)
			}
		}
	}
}

func TestPow32IsPowRoundedToWithinOneUnit(t *testing.T) {
	values := sweep()[:9000]
	for i, value := range values[1:] {
		x, y := float32(value), float32(values[i])
		got, want := elementary.Pow32(x, y), float32(elementary.Pow(float64(x), float64(y)))
		if !within(float64(got), float64(want), 0) && math.Nextafter32(got, want) != want {
			t.Fatalf("Pow32(%v, %v) = %v, want %v", x, y, got, want)
		}
	}
	for exponent, want := float32(0), float32(1); exponent <= 10; exponent, want = exponent+1, want*10 {
		if got := elementary.Pow32(10, exponent); got != want {
			t.Errorf("10 to the power %v is %v", exponent, got)
		}
	}
}

func TestPowHasTheSpecialCasesOfPackageMath(t *testing.T) {
	special := []float64{math.NaN()}
	for _, x := range []float64{0, 0.5, 1, 2, 3, 0x1p60, math.Inf(1)} {
		special = append(special, x, -x)
	}
	for _, x := range special {
		for _, y := range special {
			want := math.Pow(x, y)
			if got := elementary.Pow(x, y); !within(got, want, 1) {
				t.Errorf("Pow(%v, %v) = %v, want %v", x, y, got, want)
			}
			if got := elementary.Pow32(float32(x), float32(y)); !within(float64(got), float64(float32(want)), 0) {
				t.Errorf("Pow32(%v, %v) = %v, want %v", x, y, got, want)
			}
		}
	}
}

func TestModIsExact(t *testing.T) {
	values := sweep()[:3000]
	for i, x := range values {
		y := values[i*7%len(values)]
		if got, want := elementary.Mod(x, y), math.Mod(x, y); !within(got, want, 0) {
			t.Fatalf("Mod(%v, %v) = %v, want %v", x, y, got, want)
		}
	}
}

// A new hash needs a new arithmetic.Revision.
func TestSineCosineAndPowHaveTheSameBitsOnEveryArchitecture(t *testing.T) {
	values := sweep()[:9000]
	var text []byte
	for i, x := range values[1:] {
		text = fmt.Appendf(text, "%b %b %b %b ", elementary.Sin(x), elementary.Cos(x),
			elementary.Pow(x, values[i]), elementary.Pow32(float32(x), float32(values[i])))
	}
	if got := fmt.Sprintf("%.8x", sha256.Sum256(text)); got != "aa500833c4787389" {
		t.Errorf("they hash to %s", got)
	}
}
