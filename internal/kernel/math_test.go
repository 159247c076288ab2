package kernel

import (
	"math"
	"testing"

	"github.com/lockstep/lockstep/internal/elementary"
	"github.com/lockstep/lockstep/tensor"
)

// hardAngles lie nearest to the multiples of π/2, where the reduction cancels most, as far as float32 arithmetic takes it.
func hardAngles() (angles []float64) {
	for quarters := 1.0; quarters*math.Pi/2 < nearAngle; quarters++ {
		angles = append(angles, float64(float32(quarters*math.Pi/2)))
	}
	return angles
}

func TestFloat32MathIsWithinTwoUnitsInTheLastPlaceAndHasTheSameBitsInAllKernels(t *testing.T) {
	for name, f := range map[string]struct {
		op    Op
		exact func(float64) float64
		hash  string
	}{
		"Log1p": {Log1p, math.Log1p, "943696406c194f0c"},
		"Expm1": {Expm1, math.Expm1, "74da25b2dd2c72fc"},
		"Sin":   {Sin, elementary.Sin, "6deb1d3299390b72"},
		"Cos":   {Cos, elementary.Cos, "3cada19c74482271"},
	} {
		// Only the second has no far angle, and so reaches the assembly of Sin and Cos.
		inputs := [][]float64{sweep(), hardAngles()}
		forEachInstructionSet(t, func(t *testing.T) {
			var results []*tensor.Tensor
			for _, values := range inputs {
				result := applied(t, f.op, tensor.Float32, values)
				results = append(results, result)
				for i, got := range elements[float32](result) {
					want := float32(f.exact(values[i]))
					a, b := math.Float32bits(got), math.Float32bits(want)
					ordinary := want != 0 && math.Abs(float64(want)) <= math.MaxFloat32
					if !sameBits(float64(got), float64(want)) && (!ordinary || max(a, b)-min(a, b) > 2) {
						t.Fatalf("%s(%v) = %v, want %v", name, values[i], got, want)
					}
				}
			}
			if got := hashOf(results...); got != f.hash {
				t.Errorf("%s hashes to %s", name, got)
			}
		})
	}
}

func TestRoundingIsExactAtHalvesAndWhereFractionsEnd(t *testing.T) {
	var values []float64
	for _, x := range []float64{0, 0.5, 1, 1.5, 2.5, 0x1p23 - 0.5, 0x1p23, 0x1p23 + 1, 0x1p52 - 0.5, 0x1p52, 0x1p52 + 1} {
		values = append(values, x, -x, math.Nextafter(x, 0), -math.Nextafter(x, 0), float64(math.Nextafter32(float32(x), 0)))
	}
	forEachInstructionSet(t, func(t *testing.T) {
		for op, exact := range map[Op]func(float64) float64{Round: math.RoundToEven, Floor: math.Floor, Ceil: math.Ceil, Trunc: math.Trunc} {
			for _, dtype := range []tensor.DType{tensor.Float32, tensor.Float64} {
				stored := floats(filled(t, dtype, values, len(values)))
				for i, got := range floats(applied(t, op, dtype, values)) {
					if want := exact(stored[i]); !sameBits(got, want) {
						t.Errorf("op %d of the %v %v is %v, want %v", op, dtype, stored[i], got, want)
					}
				}
			}
		}
	})
}

func TestARepeatedExponentGivesTheBitsOfAWholeOne(t *testing.T) {
	forEachInstructionSet(t, func(t *testing.T) {
		for _, dtype := range []tensor.DType{tensor.Float32, tensor.Float64} {
			for _, exponent := range []float64{1, 2, 3, -1, 0.5, -0.5, 1.7} {
				n := len(awkward)
				bases, one := filled(t, dtype, awkward, n), filled(t, dtype, []float64{exponent})
				whole, repeated, spelled := guarded(t, dtype, n), guarded(t, dtype, n), guarded(t, dtype, n)
				Broadcast(t.Context(), whole, one)
				for out, exponents := range map[*tensor.Tensor]*tensor.Tensor{repeated: one, spelled: whole} {
					if err := Elementwise(t.Context(), Pow, out, bases, exponents); err != nil {
						t.Fatal(err)
					}
				}
				if hashOf(repeated) != hashOf(spelled) {
					t.Errorf("to the power %v: %v, and %v", exponent, repeated, spelled)
				}
			}
		}
	})
}
