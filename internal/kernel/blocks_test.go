package kernel

import (
	"crypto/sha256"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/tensor"
)

func convolutionOf(x tensor.Shape, outputs int, size, stride, padding [2]int) convolution {
	c := convolution{Window{Size: size, Stride: stride, Padding: padding}, x, tensor.Shape{outputs, x[3], size[0], size[1]}, tensor.Shape{x[0], 0, 0, outputs}}
	for axis := range 2 {
		c.out[1+axis] = (x[1+axis]+2*padding[axis]-size[axis])/stride[axis] + 1
	}
	return c
}

// longConvolutions each have a sum that is cut into blocks, or a result that is cut into pieces.
func longConvolutions() []convolution {
	one := [2]int{1, 1}
	return []convolution{
		convolutionOf(tensor.Shape{1, 4, 5, 130}, 19, [2]int{3, 3}, one, one),          // between segments
		convolutionOf(tensor.Shape{1, 3, 4, 700}, 3, [2]int{2, 3}, [2]int{1, 2}, one),  // within them
		convolutionOf(tensor.Shape{1, 5, 6, 3}, 530, [2]int{3, 4}, [2]int{1, 2}, one),  // in the images' gradient
		convolutionOf(tensor.Shape{2, 41, 37, 2}, 5, [2]int{3, 2}, one, one),           // in the filters'
		convolutionOf(tensor.Shape{1, 2, 2100, 1}, 2, [2]int{1, 3}, one, [2]int{0, 2}), // within a row of it
		convolutionOf(tensor.Shape{1100, 1, 2, 2}, 3, one, one, [2]int{}),              // over many images
		convolutionOf(tensor.Shape{1, 2, 2400, 3}, 1, [2]int{1, 342}, one, [2]int{}),   // by planes and rows
		convolutionOf(tensor.Shape{1, 1, 700, 512}, 35, [2]int{1, 2}, one, [2]int{}),   // by panels
	}
}

func TestLongConvolutionsAgreeWithTheirDefinition(t *testing.T) {
	if testing.Short() {
		t.Skip("-short leaves the long cases out")
	}
	rng := rand.New(rand.NewPCG(7, 8))
	for i, c := range longConvolutions() {
		dtype := []tensor.DType{tensor.Float32, tensor.Float64}[i%2]
		c.check(t, dtype, smallIntegers(rng, c.x), smallIntegers(rng, c.filters), smallIntegers(rng, c.out), smallIntegers(rng, c.out[3:]))
	}
}

func TestANaNOrAnInfinityInAConvolutionReachesOnlyWhatItMust(t *testing.T) {
	rng := rand.New(rand.NewPCG(9, 10))
	cases := longConvolutions()[:6]
	for range 30 {
		cases = append(cases, randomConvolution(rng))
	}
	for i, c := range cases {
		x, w, g := smallIntegers(rng, c.x), smallIntegers(rng, c.filters), smallIntegers(rng, c.out)
		for _, values := range [][]float64{x, w, g} {
			for _, place := range []int{0, rng.IntN(len(values))} {
				values[place] = []float64{math.NaN(), math.Inf(1), math.Inf(-1)}[rng.IntN(3)]
			}
		}
		var bias []float64
		if i%2 == 0 {
			bias = smallIntegers(rng, c.out[3:])
		}
		c.check(t, []tensor.DType{tensor.Float32, tensor.Float32, tensor.Float64}[i%3], x, w, g, bias)
	}
}

// uniform values are rounded alike on every architecture.
func uniform(t *testing.T, rng *rand.Rand, shape ...int) *tensor.Tensor {
	values := make([]float64, tensor.Shape(shape).Len())
	for i := range values {
		values[i] = float64(rng.IntN(1<<24)-1<<23) / (1 << 23)
	}
	return filled(t, tensor.Float32, values, shape...)
}

func TestLongSumsHaveTheSameBitsWithEveryVectorWidth(t *testing.T) {
	if len(usable()) == 1 {
		t.Skip("this build has no SIMD kernels")
	}
	rng, hash := rand.New(rand.NewPCG(11, 12)), sha256.New()
	same := func(out *tensor.Tensor, kernel func() error) {
		t.Helper()
		fused := resultsBySet(t, func() (*tensor.Tensor, error) { return out, kernel() })[1:] // plain Go rounds each product
		if !allSame(fused) {
			t.Errorf("the results of shape %v differ", out.Shape())
		}
		hash.Write(cast[byte](fused[0]))
	}
	a, b, product := uniform(t, rng, 17, 5003), uniform(t, rng, 5003, 150), guarded(t, tensor.Float32, 17, 150)
	same(product, func() error { return matMul(t.Context(), product, a, b, false, false, Epilogue{}) })
	for _, c := range longConvolutions()[:6] {
		x, w, g := uniform(t, rng, c.x...), uniform(t, rng, c.filters...), uniform(t, rng, c.out...)
		dx, dw, y := x.Clone(), w.Clone(), g.Clone()
		same(y, func() error { return Conv2D(t.Context(), y, x, w, c.window, Epilogue{}) })
		same(dx, func() error { return Conv2DInputGradient(t.Context(), dx, g, w, c.window) })
		same(dw, func() error { return Conv2DFilterGradient(t.Context(), dw, g, x, c.window) })
	}
	image, means := uniform(t, rng, 1, 50, 51, 27), guarded(t, tensor.Float32, 1, 1, 2, 27)
	same(means, func() error {
		return AveragePool2D(t.Context(), means, image, Window{Size: [2]int{50, 50}, Stride: [2]int{1, 1}})
	})
	// The hash ties together instruction sets that no one machine has.
	if got := fmt.Sprintf("%.8x", hash.Sum(nil)); got != "926fdcc8f3a38093" {
		t.Errorf("the results hash to %s", got)
	}
}

func TestALongProductHasTheSameBitsInAnyLayoutAndWithItsEpilogue(t *testing.T) {
	const m, k, n = 9, 3100, 37
	rng := rand.New(rand.NewPCG(13, 14))
	a, b, bias := uniform(t, rng, m, k), uniform(t, rng, k, n), uniform(t, rng, n)
	aT, bT := guarded(t, tensor.Float32, k, m), guarded(t, tensor.Float32, n, k)
	Copy(t.Context(), ViewOf(aT), FactorOf(ViewOf(a), true).View)
	Copy(t.Context(), ViewOf(bT), FactorOf(ViewOf(b), true).View)
	forEachInstructionSet(t, func(t *testing.T) {
		plain := guarded(t, tensor.Float32, m, n)
		if err := matMul(t.Context(), plain, a, b, false, false, Epilogue{}); err != nil {
			t.Fatal(err)
		}
		want := floats(plain)
		for i, shift := range slices.Repeat(floats(bias), m) {
			want[i] = max(float64(float32(want[i]+shift)), 0)
		}
		for _, left := range []*tensor.Tensor{a, aT} {
			for _, right := range []*tensor.Tensor{b, bT} {
				out := guarded(t, tensor.Float32, m, n)
				check(t, "a product", matMul(t.Context(), out, left, right, left == aT, right == bT, Epilogue{bias, true}), out, want)
			}
		}
	})
}

// Whether rows are turned depends on how many a core gets, so it must change no bit.
func TestShortRowsReduceTogetherAsTheyDoAlone(t *testing.T) {
	const rows = 300
	source := rand.New(rand.NewPCG(9, 10))
	for _, length := range []int{2, 7, 32, shortReduction - 1, shortReduction} {
		values := make([]float64, rows*length)
		for i := range values {
			values[i] = 100 * source.NormFloat64()
		}
		for _, dtype := range []tensor.DType{tensor.Int8, tensor.Float32, tensor.Float64} {
			together, alone := guarded(t, dtype, rows), guarded(t, dtype, 1)
			if err := Reduce(t.Context(), Add, together, filled(t, dtype, values, rows, length), []bool{false, true}); err != nil {
				t.Fatal(err)
			}
			for row, got := range floats(together) {
				if err := Reduce(t.Context(), Add, alone, filled(t, dtype, values[row*length:][:length], length), []bool{true}); err != nil {
					t.Fatal(err)
				}
				if want := floats(alone)[0]; got != want {
					t.Fatalf("row %d of %d %v elements sums to %v, and alone to %v", row, length, dtype, got, want)
				}
			}
		}
	}
}
