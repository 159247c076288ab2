package kernel

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/tensor"
)

// normPasses runs the four kernels of a norm over [examples, rows, channels], and returns all their results in a row.
func normPasses(ctx context.Context, t *testing.T, x, g, weight, bias *tensor.Tensor, moments tensor.Shape, bounds [2]float64) []float64 {
	of := func(dtype tensor.DType, shape tensor.Shape) *tensor.Tensor { return guarded(t, dtype, shape...) }
	n := ChannelNorm{x, weight, bias, of(tensor.Float64, moments), of(tensor.Float64, moments), bounds[0], bounds[1]}
	y, dx, dw, db := of(x.DType(), x.Shape()), of(x.DType(), x.Shape()), of(x.DType(), moments), of(x.DType(), moments)
	for _, err := range []error{
		ChannelMoments(ctx, n.Mean, n.Deviation, x), n.Apply(ctx, y), n.WeightGradient(ctx, dw, db, g), n.InputGradient(ctx, dx, g, dw, db),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	return slices.Concat(floats(n.Mean), floats(n.Deviation), floats(y), floats(dw), floats(db), floats(dx))
}

func TestNormsGiveTheBitsOfPlainGoOnAnyThreads(t *testing.T) {
	rng := rand.New(rand.NewPCG(9, 10))
	normal := func(mean, deviation float64, shape ...int) *tensor.Tensor {
		values := make([]float64, tensor.Shape(shape).Len())
		for i := range values {
			values[i] = mean + deviation*rng.NormFloat64()
		}
		return filled(t, tensor.Float32, values, shape...)
	}
	for i, shape := range []tensor.Shape{{2, 1500, 24}, {2, 2101, 16}, {1, 3, 37}, {3, 29, 5}, {2, 2, 1}, {1, 9, 1040}} {
		x, g, weight, bias := normal(100, 3, shape...), normal(0, 1, shape...), normal(0, 4, shape[2]), normal(1, 1, shape[2])
		if i == 3 {
			elements[float32](x)[7], elements[float32](g)[200] = float32(math.Inf(1)), float32(math.NaN())
		}
		moments, bounds := [2]tensor.Shape{{shape[2]}, {shape[0], shape[2]}}[i%2], [3][2]float64{{0, 6}, {0, math.NaN()}, {math.NaN(), math.NaN()}}[i%3]
		var results [][]float64
		run := func(ctx context.Context) {
			results = append(results, normPasses(ctx, t, x, g, weight, bias, moments, bounds))
		}
		forEachSet(func() { run(t.Context()) })
		if i < 2 {
			forEachThreadCount(t, run)
		}
		if !allSame(results) {
			t.Errorf("the results differ for shape %v", shape)
		}
	}
}

// Sums of whole numbers are exact, however they are cut into parts and blocks.
func TestANormsSumsTakeEveryElementOnce(t *testing.T) {
	rng := rand.New(rand.NewPCG(11, 12))
	shape := tensor.Shape{2, 4099, 17}
	x, g := smallIntegers(rng, shape), smallIntegers(rng, shape)
	products, gradients := make([]float64, 2*17), make([]float64, 2*17)
	for i := range x {
		moment := i/shape[1:].Len()*17 + i%17
		products[moment] += x[i] * g[i]
		gradients[moment] += g[i]
	}
	for _, dtype := range []tensor.DType{tensor.Float32, tensor.Float64} {
		constant := func(dtype tensor.DType, value float64, shape ...int) *tensor.Tensor {
			return filled(t, dtype, slices.Repeat([]float64{value}, tensor.Shape(shape).Len()), shape...)
		}
		n := ChannelNorm{
			filled(t, dtype, x, shape...), constant(dtype, 1, 17), constant(dtype, 0, 17),
			constant(tensor.Float64, 0, 2, 17), constant(tensor.Float64, 1, 2, 17), math.NaN(), math.NaN(),
		}
		dw, db := guarded(t, dtype, 2, 17), guarded(t, dtype, 2, 17)
		err := n.WeightGradient(t.Context(), dw, db, filled(t, dtype, g, shape...))
		check(t, "products", err, dw, products)
		check(t, "gradients", err, db, gradients)
	}
}
