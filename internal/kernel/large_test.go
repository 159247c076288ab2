package kernel

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/tensor"
)

// patchedConvolution returns a case whose images take several patches: tall ones, wide ones, or both.
func patchedConvolution(rng *rand.Rand, trial int) convolution {
	c := convolution{x: tensor.Shape{1 + trial%2, 0, 0, 1 + rng.IntN(2)}}
	c.out = tensor.Shape{c.x[0], 0, 0, 1 + rng.IntN(3)}
	for axis, length := range [][2]int{{100, 90}, {1, 9000}, {11, 1500}, {5000, 1}}[trial%4] {
		size, stride := 1+rng.IntN(3), 1+rng.IntN(3)
		padding := rng.IntN(size + 2)
		c.window.Size[axis], c.window.Stride[axis], c.window.Padding[axis] = size, stride, padding
		c.x[1+axis] = length + size + rng.IntN(3)
		c.out[1+axis] = (c.x[1+axis]+2*padding-size)/stride + 1
	}
	c.filters = tensor.Shape{c.out[3], c.x[3], c.window.Size[0], c.window.Size[1]}
	return c
}

func TestConvolutionsInPatchesAgreeWithTheirDefinition(t *testing.T) {
	trials := 36
	if testing.Short() {
		trials = 4 // one of each kind of image
	}
	rng := rand.New(rand.NewPCG(5, 6))
	for trial := range trials {
		c := patchedConvolution(rng, trial)
		x, w, g := smallIntegers(rng, c.x), smallIntegers(rng, c.filters), smallIntegers(rng, c.out)
		if trial%3 == 0 {
			w[rng.IntN(len(w))], g[0], g[len(g)-1] = math.NaN(), math.NaN(), math.NaN()
		}
		c.check(t, tensor.Float32, x, w, g, nil)
	}
}

func TestPoolsInPatchesAgreeWithTheirDefinition(t *testing.T) {
	rng := rand.New(rand.NewPCG(7, 8))
	for trial := range 24 {
		c := patchedConvolution(rng, trial)
		c.x[3], c.out[3] = 1, 1
		x, g := smallIntegers(rng, c.x), smallIntegers(rng, c.out)
		largest, choices, dx := make([]float64, len(g)), make([]float64, len(g)), make([]float64, len(x))
		for i := range largest {
			largest[i] = math.Inf(-1)
		}
		c.eachTap(func(outPixel, pixel, tap int) {
			if x[pixel] > largest[outPixel] {
				largest[outPixel], choices[outPixel] = x[pixel], float64(tap)
			}
		})
		c.eachTap(func(outPixel, pixel, tap int) {
			if float64(tap) == choices[outPixel] {
				dx[pixel] += g[outPixel]
			}
		})
		small, large, chosen := guarded(t, tensor.Float32, c.out...), guarded(t, tensor.Float32, c.x...), guarded(t, tensor.Int32, c.out...)
		check(t, c, MaxPool2D(t.Context(), small, chosen, filled(t, tensor.Float32, x, c.x...), c.window), small, largest)
		check(t, c, MaxPool2DGradient(t.Context(), large, filled(t, tensor.Float32, g, c.out...), chosen, c.window), large, dx)
	}
}

func TestIndicesAreTakenInRounds(t *testing.T) {
	const count, length = 2*roundIndices + 5, 3000
	rng := rand.New(rand.NewPCG(9, 10))
	x, updates := smallIntegers(rng, tensor.Shape{2, length}), smallIntegers(rng, tensor.Shape{2, count})
	positions, picked, sums := make([]float64, count), make([]float64, 2*count), append([]float64(nil), x...)
	for i := range positions {
		position := rng.IntN(length)
		positions[i] = float64(position)
		for row := range 2 {
			picked[row*count+i] = x[row*length+position]
			sums[row*length+position] += updates[row*count+i]
		}
	}
	whole, indices := filled(t, tensor.Float32, x, 2, length), filled(t, tensor.Int32, positions, count)
	out := guarded(t, tensor.Float32, 2, count)
	check(t, "Gather", Gather(t.Context(), out, whole, indices, 1), out, picked)
	out = guarded(t, tensor.Float32, 2, length)
	check(t, "ScatterAdd", ScatterAdd(t.Context(), out, whole, indices, filled(t, tensor.Float32, updates, 2, count), 1), out, sums)
}

func TestCrossEntropyOfLongRowsAndOfManyRows(t *testing.T) {
	rng := rand.New(rand.NewPCG(11, 12))
	for _, shape := range []tensor.Shape{{2, 2*longRow + 3}, {roundIndices + 3, 2}} {
		rows, width := shape[0], shape[1]
		x, scales, classes := smallIntegers(rng, shape), smallIntegers(rng, shape[:1]), make([]float64, rows)
		for i := range classes {
			classes[i] = float64(rng.IntN(width))
		}
		logits, labels := filled(t, tensor.Float64, x, shape...), filled(t, tensor.Int32, classes, rows)
		shares, losses, slopes := guarded(t, tensor.Float64, shape...), guarded(t, tensor.Float64, rows), guarded(t, tensor.Float64, shape...)
		for _, err := range []error{
			Softmax(t.Context(), shares, logits, false),
			CrossEntropy(t.Context(), losses, logits, labels),
			CrossEntropyGradient(t.Context(), slopes, filled(t, tensor.Float64, scales, rows), logits, labels),
		} {
			if err != nil {
				t.Fatal(err)
			}
		}
		near := func(got *tensor.Tensor, i int, want float64) {
			if value := elements[float64](got)[i]; !(math.Abs(value-want) <= 1e-9*math.Abs(want)) {
				t.Fatalf("for %v, element %d is %v, want %v", shape, i, value, want)
			}
		}
		for row := range rows {
			sum := 0.0
			for _, value := range x[row*width:][:width] {
				sum += math.Exp(value)
			}
			for class, value := range x[row*width:][:width] {
				share := math.Exp(value) / sum
				near(shares, row*width+class, share)
				if float64(class) == classes[row] {
					near(losses, row, -math.Log(share))
					share--
				}
				near(slopes, row*width+class, share*scales[row])
			}
		}
	}
}
