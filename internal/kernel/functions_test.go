package kernel

import (
	"crypto/sha256"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/tensor"
)

// sweep gives float32 numbers that are the same on every architecture: awkward ones, any bits, and many of moderate size.
func sweep() []float64 {
	values := append([]float64{0x1p-149, -0x1p-149, 0x1p-126 - 0x1p-149, 0x1p-126, math.MaxFloat32, -math.MaxFloat32}, awkward...)
	source := rand.NewPCG(1, 2)
	for i := range 10000 {
		values = append(values, float64(math.Float32frombits(uint32(source.Uint64()))))
		values = append(values, math.Ldexp(float64(int32(source.Uint64())), i%12-35))
		values = append(values, 1+math.Ldexp(float64(int32(source.Uint64())), -32-i%22))
	}
	for i, value := range values {
		values[i] = float64(float32(value))
	}
	return values
}

func applied(t *testing.T, op Op, dtype tensor.DType, values []float64) *tensor.Tensor {
	t.Helper()
	out := guarded(t, dtype, len(values))
	if err := Elementwise(t.Context(), op, out, filled(t, dtype, values, len(values))); err != nil {
		t.Fatal(err)
	}
	return out
}

// hashOf covers every bit of the values, but takes all NaNs for one. A new hash needs a new arithmetic.Revision.
func hashOf(tensors ...*tensor.Tensor) string {
	hash := sha256.New()
	for _, x := range tensors {
		values := floats(x)
		for i, value := range values {
			if math.IsNaN(value) {
				values[i] = math.NaN()
			}
		}
		hash.Write(cast[byte](values))
	}
	return fmt.Sprintf("%.8x", hash.Sum(nil))
}

func TestFloat32LogAndSoftplusAreWithinTwoUnitsInTheLastPlace(t *testing.T) {
	values := sweep()
	forEachInstructionSet(t, func(t *testing.T) {
		for name, f := range map[string]struct {
			op    Op
			exact func(float64) float64
		}{
			"Log":      {Log, math.Log},
			"Softplus": {Softplus, func(x float64) float64 { return max(x, math.Log1p(math.Exp(min(x, 700)))) }},
		} {
			for i, got := range elements[float32](applied(t, f.op, tensor.Float32, values)) {
				want := float32(f.exact(values[i]))
				a, b := math.Float32bits(got), math.Float32bits(want)
				ordinary := want != 0 && math.Abs(float64(want)) <= math.MaxFloat32
				if !sameBits(float64(got), float64(want)) && (!ordinary || max(a, b)-min(a, b) > 2) {
					t.Fatalf("%s(%v) = %v, want %v", name, values[i], got, want)
				}
			}
		}
	})
}

func TestFloat32GELUAndItsGradientAreCloseAndTheSameInAllKernels(t *testing.T) {
	values := sweep()
	x, one := filled(t, tensor.Float32, values, len(values)), filled(t, tensor.Float32, []float64{1})
	forEachInstructionSet(t, func(t *testing.T) {
		results, slopes := applied(t, Gelu, tensor.Float32, values), guarded(t, tensor.Float32, len(values))
		if err := Elementwise(t.Context(), GeluGradient, slopes, one, x); err != nil {
			t.Fatal(err)
		}
		got, gotSlopes := floats(results), floats(slopes)
		for i, value := range values {
			near := min(max(value, -100), 100)
			gate := math.Erfc(-near/math.Sqrt2) / 2
			want, slope := max(value, -100)*gate, gate+near*math.Exp(-near*near/2)/math.Sqrt(2*math.Pi)
			tolerance := 2e-7*max(value, min(-value, 1)) + 0x1p-149
			if !sameBits(got[i], want) && !(math.Abs(got[i]-want) <= tolerance) || math.Abs(gotSlopes[i]-slope) > 3e-7 {
				t.Fatalf("GELU(%v) = %v with a slope of %v, want %v and %v", value, got[i], gotSlopes[i], want, slope)
			}
		}
		if hash := hashOf(results, slopes); hash != "1962c6b05149f4ec" {
			t.Errorf("the results hash to %s", hash)
		}
	})
}

func TestFunctionsHaveTheSameBitsInAllKernels(t *testing.T) {
	values := sweep()
	forEachInstructionSet(t, func(t *testing.T) {
		for name, f := range map[string]struct {
			op   Op
			hash string
		}{
			"Exp":      {Exp, "adb466e564e92af5"},
			"Log":      {Log, "ef74c11625a8ab68"},
			"Sigmoid":  {Sigmoid, "e46ce9edbedf20c9"},
			"Softplus": {Softplus, "21af76f380883c1c"},
			"Tanh":     {Tanh, "4068486303d649d4"},
			"Erf":      {Erf, "641964ee40a74e6a"},
		} {
			if got := hashOf(applied(t, f.op, tensor.Float32, values), applied(t, f.op, tensor.Float64, values)); got != f.hash {
				t.Errorf("%s hashes to %s", name, got)
			}
		}
	})
}

func TestLogSoftmaxAndCrossEntropyHaveTheSameBitsInAllKernels(t *testing.T) {
	const rows, width = 1000, 7
	source := rand.NewPCG(3, 4)
	values := make([]float64, rows*width)
	for i := range values {
		values[i] = math.Ldexp(float64(int32(source.Uint64())), -29)
	}
	labels := filled(t, tensor.Int32, make([]float64, rows), rows)
	forEachInstructionSet(t, func(t *testing.T) {
		var results []*tensor.Tensor
		for _, dtype := range []tensor.DType{tensor.Float32, tensor.Float64} {
			logits, logarithms, losses := filled(t, dtype, values, rows, width), guarded(t, dtype, rows, width), guarded(t, dtype, rows)
			if err := Softmax(t.Context(), logarithms, logits, true); err != nil {
				t.Fatal(err)
			}
			if err := CrossEntropy(t.Context(), losses, logits, labels); err != nil {
				t.Fatal(err)
			}
			results = append(results, logarithms, losses)
		}
		if got := hashOf(results...); got != "9cbf883e024b49b3" {
			t.Errorf("the results hash to %s", got)
		}
	})
}
