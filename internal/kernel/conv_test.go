package kernel

import (
	"context"
	"crypto/sha256"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/lockstep/lockstep/tensor"
)

// A convolution holds a random case, with small integers so that every sum is exact.
type convolution struct {
	window          Window
	x, filters, out tensor.Shape
}

func randomConvolution(rng *rand.Rand) convolution {
	c := convolution{x: tensor.Shape{1 + rng.IntN(10), 0, 0, 1 + rng.IntN(28)}}
	c.out = tensor.Shape{c.x[0], 0, 0, []int{1, 8, 16, 17, 40}[rng.IntN(5)]}
	for axis := range 2 {
		size, stride := 1+rng.IntN(3), 1+rng.IntN(3)
		padding := rng.IntN(size + 1)
		c.window.Size[axis], c.window.Stride[axis], c.window.Padding[axis] = size, stride, padding
		c.x[1+axis] = size + rng.IntN(4+13*axis)
		c.out[1+axis] = (c.x[1+axis]+2*padding-size)/stride + 1
	}
	c.filters = tensor.Shape{c.out[3], c.x[3], c.window.Size[0], c.window.Size[1]}
	return c
}

// randomGroups returns a convolution with dilation, or groups, or both. Many are depthwise.
func randomGroups(rng *rand.Rand) convolution {
	groups, inputs, outputs := []int{1, 2, 3, 8, 19, 32}[rng.IntN(6)], 1, 1
	if groups < 8 || rng.IntN(4) == 0 {
		inputs, outputs = 1+rng.IntN(3), []int{1, 2, 8, 17}[rng.IntN(4)]
	}
	c := convolution{x: tensor.Shape{1 + rng.IntN(3), 0, 0, groups * inputs}}
	c.out = tensor.Shape{c.x[0], 0, 0, groups * outputs}
	for axis := range 2 {
		size, stride, gaps := 1+rng.IntN(4), 1+rng.IntN(4), rng.IntN(2)*rng.IntN(6)
		extent := size + (size-1)*gaps
		padding := rng.IntN(extent + 1)
		c.window.Size[axis], c.window.Stride[axis], c.window.Padding[axis], c.window.Gaps[axis] = size, stride, padding, gaps
		c.x[1+axis] = max(extent-2*padding, 1) + rng.IntN(4+13*axis)
		c.out[1+axis] = (c.x[1+axis]+2*padding-extent)/stride + 1
	}
	c.filters = tensor.Shape{c.out[3], inputs, c.window.Size[0], c.window.Size[1]}
	return c
}

// eachTap visits every pair of a result's pixel and an image's pixel in its window.
func (c convolution) eachTap(visit func(outPixel, pixel, tap int)) {
	for outPixel := range c.out[:3].Len() {
		for tap := range c.window.Size[0] * c.window.Size[1] {
			y := outPixel/c.out[2]%c.out[1]*c.window.Stride[0] - c.window.Padding[0] + tap/c.window.Size[1]*(c.window.Gaps[0]+1)
			x := outPixel%c.out[2]*c.window.Stride[1] - c.window.Padding[1] + tap%c.window.Size[1]*(c.window.Gaps[1]+1)
			if 0 <= y && y < c.x[1] && 0 <= x && x < c.x[2] {
				visit(outPixel, (outPixel/c.out[2]/c.out[1]*c.x[1]+y)*c.x[2]+x, tap)
			}
		}
	}
}

func smallIntegers(rng *rand.Rand, shape tensor.Shape) []float64 {
	values := make([]float64, shape.Len())
	for i := range values {
		values[i] = float64(rng.IntN(9) - 4)
	}
	return values
}

func check(t *testing.T, what any, err error, got *tensor.Tensor, want []float64) {
	t.Helper()
	if err != nil || !slices.EqualFunc(floats(got), want, func(a, b float64) bool { return a == b || isNaN(a) && isNaN(b) }) {
		t.Fatalf("%+v as %v: %v\n%s", what, got.DType(), err, cmp.Diff(want, floats(got), cmpopts.EquateNaNs()))
	}
}

// check compares a convolution and its gradients with their definition, in which padding has no part.
func (c convolution) check(t *testing.T, dtype tensor.DType, x, w, g, bias []float64) {
	t.Helper()
	y, dx, dw := make([]float64, len(g)), make([]float64, len(x)), make([]float64, len(w))
	taps, inputs := c.filters[2:].Len(), c.filters[1]
	outputs := c.out[3] / (c.x[3] / inputs) // of a group
	c.eachTap(func(outPixel, pixel, tap int) {
		for output := range c.out[3] {
			for input := range inputs {
				inY, inX, inW := outPixel*c.out[3]+output, pixel*c.x[3]+output/outputs*inputs+input, (output*inputs+input)*taps+tap
				y[inY], dx[inX], dw[inW] = y[inY]+x[inX]*w[inW], dx[inX]+g[inY]*w[inW], dw[inW]+g[inY]*x[inX]
			}
		}
	})
	var epilogue Epilogue
	if bias != nil {
		epilogue = Epilogue{filled(t, dtype, bias, len(bias)), true}
		for i := range y {
			y[i] = max(y[i]+bias[i%len(bias)], 0)
		}
	}
	images, filters, gradient := filled(t, dtype, x, c.x...), filled(t, dtype, w, c.filters...), filled(t, dtype, g, c.out...)
	defer func(before *instructionSet) { active = before }(active)
	for _, active = range usable() {
		what := fmt.Sprintf("%s %+v", active.name, c)
		out := guarded(t, dtype, c.out...)
		check(t, what, Conv2D(t.Context(), out, images, filters, c.window, epilogue), out, y)
		out = guarded(t, dtype, c.x...)
		check(t, what, Conv2DInputGradient(t.Context(), out, gradient, filters, c.window), out, dx)
		out = guarded(t, dtype, c.filters...)
		check(t, what, Conv2DFilterGradient(t.Context(), out, gradient, images, c.window), out, dw)
	}
}

func TestConvolutionsAgreeWithTheirDefinition(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for trial := range 60 {
		c, dtype := randomConvolution(rng), []tensor.DType{tensor.Float32, tensor.Float32, tensor.Float64}[trial%3]
		x, w, g, bias := smallIntegers(rng, c.x), smallIntegers(rng, c.filters), smallIntegers(rng, c.out), smallIntegers(rng, c.out[3:])
		if trial%2 != 0 {
			bias = nil
		}
		c.check(t, dtype, x, w, g, bias)
	}
}

func TestGroupsAndDilationAgreeWithTheirDefinition(t *testing.T) {
	rng := rand.New(rand.NewPCG(7, 8))
	along := Window{Size: [2]int{1, 4}, Stride: [2]int{1, 1}, Padding: [2]int{0, 1}}
	// These have several patches, a sum of several blocks, a large window, rows that stream in several pieces, and wide filters.
	cases := []convolution{
		{same(3), tensor.Shape{1, 21, 40, 83}, tensor.Shape{83, 1, 3, 3}, tensor.Shape{1, 21, 40, 83}},
		{same(3), tensor.Shape{1, 40, 40, 3}, tensor.Shape{3, 1, 3, 3}, tensor.Shape{1, 40, 40, 3}},
		{same(7), tensor.Shape{1, 12, 12, 72}, tensor.Shape{72, 1, 7, 7}, tensor.Shape{1, 12, 12, 72}},
		{same(1), tensor.Shape{2, 35, 31, 5}, tensor.Shape{19, 5, 1, 1}, tensor.Shape{2, 35, 31, 19}},
		{same(1), tensor.Shape{1, 5, 5, 24}, tensor.Shape{24, 24, 1, 1}, tensor.Shape{1, 5, 5, 24}},
		{same(1), tensor.Shape{2, 3, 3, 130}, tensor.Shape{131, 130, 1, 1}, tensor.Shape{2, 3, 3, 131}},
		{along, tensor.Shape{2, 1, 1100, 20}, tensor.Shape{20, 1, 1, 4}, tensor.Shape{2, 1, 1099, 20}},
		{along, tensor.Shape{2, 1, 1100, 3}, tensor.Shape{9, 3, 1, 4}, tensor.Shape{2, 1, 1099, 9}},
	}
	for range trials(100, 20) {
		cases = append(cases, randomGroups(rng))
	}
	for trial, c := range cases {
		x, w, g, bias := smallIntegers(rng, c.x), smallIntegers(rng, c.filters), smallIntegers(rng, c.out), smallIntegers(rng, c.out[3:])
		if trial%2 != 0 {
			bias = nil
		}
		if trial%5 == 4 { // which must not meet the padding
			w[rng.IntN(len(w))], g[rng.IntN(len(g))] = math.Inf(1), math.NaN()
		}
		c.check(t, []tensor.DType{tensor.Float32, tensor.Float32, tensor.Float64}[trial%3], x, w, g, bias)
	}
}

func TestWinogradAgreesWithTheDefinition(t *testing.T) {
	rng := rand.New(rand.NewPCG(9, 10))
	// Sizes are even and odd, with patches and sums of several blocks. The last two have to be computed again.
	for trial, size := range [][6]int{{2, 16, 16, 16, 1, 1}, {9, 7, 9, 32, 0, 2}, {1, 95, 47, 16, 1, 0}, {3, 9, 13, 16, 3, 3}, {2, 15, 16, 16, 1, 1}, {2, 18, 19, 16, 0, 0}} {
		c := convolutionOf(tensor.Shape(size[:4]), 16+16*(trial&3/3), [2]int{3, 3}, [2]int{1, 1}, [2]int(size[4:]))
		x, w, g, bias := smallIntegers(rng, c.x), smallIntegers(rng, c.filters), smallIntegers(rng, c.out), smallIntegers(rng, c.out[3:])
		images, results := filled(t, tensor.Float32, x, c.x...), filled(t, tensor.Float32, g, c.out...)
		if chosen := newConvolver(images, results, filled(t, tensor.Float32, w, c.filters...), c.window); !chosen.suitsWinograd(tensor.Float32) {
			t.Errorf("%+v is left to the definition", c)
		}
		switch trial {
		case 0:
			bias = nil
		case 4:
			w[5], g[0] = math.Inf(1), math.Inf(-1)
		case 5:
			x[1000] = math.Inf(-1) // which the ReLU would hide
		}
		c.check(t, tensor.Float32, x, w, g, bias)
	}
}

// same is a square window that keeps the size of the images.
func same(size int) Window {
	return Window{Size: [2]int{size, size}, Stride: [2]int{1, 1}, Padding: [2]int{size / 2, size / 2}}
}

// resultsBySet runs a kernel with each usable instruction set.
func resultsBySet(t *testing.T, kernel func() (*tensor.Tensor, error)) (results [][]float64) {
	defer func(before *instructionSet) { active = before }(active)
	for _, active = range usable() {
		out, err := kernel()
		if err != nil {
			t.Fatal(err)
		}
		results = append(results, floats(out))
	}
	return results
}

func allSame(results [][]float64) bool {
	return !slices.ContainsFunc(results, func(r []float64) bool { return !slices.EqualFunc(r, results[0], sameBits) })
}

func TestPoolsGiveTheBitsOfPlainGo(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	for range 40 {
		c := randomConvolution(rng)
		if c.out[3] = c.x[3]; rng.IntN(3) == 0 {
			c.window.Stride, c.window.Padding, c.x[1], c.x[2] = c.window.Size, [2]int{}, c.out[1]*c.window.Size[0], c.out[2]*c.window.Size[1]
		}
		x, g := filled(t, tensor.Float32, awkwardValues(rng, c.x.Len()), c.x...), filled(t, tensor.Float32, awkwardValues(rng, c.out.Len()), c.out...)
		small, large, chosen := guarded(t, tensor.Float32, c.out...), guarded(t, tensor.Float32, c.x...), guarded(t, tensor.Int32, c.out...)
		for i, kernel := range []func() (*tensor.Tensor, error){
			func() (*tensor.Tensor, error) { return small, MaxPool2D(t.Context(), small, chosen, x, c.window) },
			func() (*tensor.Tensor, error) { return chosen, MaxPool2D(t.Context(), small, chosen, x, c.window) },
			func() (*tensor.Tensor, error) {
				return large, MaxPool2DGradient(t.Context(), large, g, chosen, c.window)
			},
			func() (*tensor.Tensor, error) { return small, AveragePool2D(t.Context(), small, x, c.window) },
			func() (*tensor.Tensor, error) { return large, AveragePool2DGradient(t.Context(), large, g, c.window) },
		} {
			if !allSame(resultsBySet(t, kernel)) {
				t.Fatalf("kernel %d differs on %+v", i, c)
			}
		}
	}
}

func TestEveryVectorWidthGivesTheSameProducts(t *testing.T) {
	rng := rand.New(rand.NewPCG(5, 6))
	normal := func(shape ...int) *tensor.Tensor {
		values := make([]float64, tensor.Shape(shape).Len())
		for i := range values {
			values[i] = rng.NormFloat64()
		}
		return filled(t, tensor.Float32, values, shape...)
	}
	window := same(3)
	a, b, c, x, w, y := normal(31, 600), normal(600, 45), normal(31, 45), normal(11, 5, 17, 6), normal(20, 6, 3, 3), normal(11, 5, 17, 20)
	dx, dw, out := x.Clone(), w.Clone(), y.Clone()
	hash := sha256.New()
	for i, kernel := range []func() (*tensor.Tensor, error){
		func() (*tensor.Tensor, error) { return c, matMul(t.Context(), c, a, b, false, false, Epilogue{}) },
		func() (*tensor.Tensor, error) { return out, Conv2D(t.Context(), out, x, w, window, Epilogue{}) },
		func() (*tensor.Tensor, error) { return dx, Conv2DInputGradient(t.Context(), dx, y, w, window) },
		func() (*tensor.Tensor, error) { return dw, Conv2DFilterGradient(t.Context(), dw, y, x, window) },
	} {
		fused := resultsBySet(t, kernel)[1:] // plain Go rounds each product
		if len(fused) == 0 {
			t.Skip("this build has no SIMD kernels")
		}
		if !allSame(fused) {
			t.Errorf("kernel %d differs", i)
		}
		hash.Write(cast[byte](fused[0]))
	}
	// The hash ties together instruction sets that no one machine has.
	if got := fmt.Sprintf("%.8x", hash.Sum(nil)); got != "f5f898e47bd2ad79" {
		t.Errorf("the results hash to %s", got)
	}
}

func TestEveryMethodOfConvolvingHasOneResultEverywhere(t *testing.T) {
	rng := rand.New(rand.NewPCG(11, 12))
	dilated := Window{Size: [2]int{3, 3}, Stride: [2]int{1, 1}, Padding: [2]int{2, 2}, Gaps: [2]int{1, 1}}
	hash := sha256.New()
	for _, c := range []convolution{
		{same(3), tensor.Shape{3, 21, 22, 16}, tensor.Shape{32, 16, 3, 3}, tensor.Shape{3, 21, 22, 32}}, // Winograd's
		{same(3), tensor.Shape{1, 21, 22, 44}, tensor.Shape{44, 1, 3, 3}, tensor.Shape{1, 21, 22, 44}},
		{same(1), tensor.Shape{1, 33, 35, 12}, tensor.Shape{40, 12, 1, 1}, tensor.Shape{1, 33, 35, 40}},
		{dilated, tensor.Shape{2, 13, 14, 12}, tensor.Shape{20, 6, 3, 3}, tensor.Shape{2, 13, 14, 20}},
	} {
		var single, double [3]*tensor.Tensor
		for i, shape := range []tensor.Shape{c.x, c.filters, c.out} {
			values := make([]float64, shape.Len())
			for j := range values {
				values[j] = float64(rng.Float32() - 0.5)
			}
			single[i], double[i] = filled(t, tensor.Float32, values, shape...), filled(t, tensor.Float64, values, shape...)
		}
		for i, shape := range []tensor.Shape{c.x, c.filters, c.out} {
			compute := func(ctx context.Context, out *tensor.Tensor, in [3]*tensor.Tensor) error {
				switch i {
				case 0:
					return Conv2DInputGradient(ctx, out, in[2], in[1], c.window)
				case 1:
					return Conv2DFilterGradient(ctx, out, in[2], in[0], c.window)
				}
				return Conv2D(ctx, out, in[0], in[1], c.window, Epilogue{})
			}
			what, exact := fmt.Sprintf("result %d of %+v", i, c), guarded(t, tensor.Float64, shape...)
			out := checkThreadsAgree(t, what, tensor.Float32, shape, func(ctx context.Context, out *tensor.Tensor) error { return compute(ctx, out, single) })
			if err := compute(t.Context(), exact, double); err != nil {
				t.Fatal(err)
			}
			if margin := 2e-6 * slices.Max(floats(exact)); !slices.EqualFunc(floats(out), floats(exact), func(a, b float64) bool { return math.Abs(a-b) <= margin }) {
				t.Errorf("%s is more than %v from that of float64", what, margin)
			}
			hash.Write(out.Bytes())
		}
	}
	// The hash ties together instruction sets that no one machine has. Plain Go rounds each product.
	if got := fmt.Sprintf("%.8x", hash.Sum(nil)); Name() != "go" && got != "6e83c171017ba929" {
		t.Errorf("the results hash to %s", got)
	}
}

func BenchmarkConvolution(b *testing.B) {
	window := same(3)
	for _, size := range [][4]int{{128, 28, 1, 16}, {128, 14, 16, 32}, {16, 32, 64, 64}} {
		rng := rand.New(rand.NewPCG(1, 2))
		random := func(shape ...int) *tensor.Tensor {
			return filled(b, tensor.Float32, smallIntegers(rng, shape), shape...)
		}
		x, w, y := random(size[0], size[1], size[1], size[2]), random(size[3], size[2], 3, 3), random(size[0], size[1], size[1], size[3])
		dx, dw, out := x.Clone(), w.Clone(), y.Clone()
		for i, kernel := range []func() error{
			func() error { return Conv2D(b.Context(), out, x, w, window, Epilogue{}) },
			func() error { return Conv2DInputGradient(b.Context(), dx, y, w, window) },
			func() error { return Conv2DFilterGradient(b.Context(), dw, y, x, window) },
		} {
			b.Run(fmt.Sprint(size, []string{"forward", "input", "filter"}[i]), func(b *testing.B) {
				for b.Loop() {
					if err := kernel(); err != nil {
						b.Fatal(err)
					}
				}
				b.ReportMetric(2*float64(y.Len()*size[2]*9*b.N)/float64(b.Elapsed()), "GFLOP/s")
			})
		}
	}
}
