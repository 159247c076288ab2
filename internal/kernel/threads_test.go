package kernel

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// largeShape returns one that is worth several cores, with its elements divided among the axes at random.
func largeShape(rng *rand.Rand) tensor.Shape {
	shape := slices.Repeat(tensor.Shape{1}, 1+rng.IntN(4))
	for shape.Len() < 70_000 {
		axis := rng.IntN(len(shape))
		shape[axis] = shape[axis]*oneOf(rng, 2, 2, 3) + rng.IntN(2)
		if shape.Len() < 2000 && rng.IntN(3) == 0 {
			shape[axis] *= 16
		}
	}
	return shape
}

// checkThreadsAgree holds a kernel to the bits that it gives on one thread, and returns those.
func checkThreadsAgree(t *testing.T, what string, dtype tensor.DType, shape tensor.Shape, kernel func(context.Context, *tensor.Tensor) error) *tensor.Tensor {
	t.Helper()
	want, out := guarded(t, dtype, shape...), guarded(t, dtype, shape...)
	if err := kernel(cores.WithLimit(t.Context(), 1), want); err != nil {
		t.Fatalf("%s: %v", what, err)
	}
	forEachThreadCount(t, func(ctx context.Context) { checkBits(ctx, t, what, kernel(ctx, out), out, want) })
	return want
}

func TestReductionsGiveTheSameBitsOnAnyThreads(t *testing.T) {
	for seed := range trials(36, 6) {
		rng := rand.New(rand.NewPCG(uint64(seed), 6))
		x, op := randomArray(rng, randomFloatType(rng), largeShape(rng)...), []Op{Add, Add, Maximum}[seed%3]
		axes := rng.Perm(len(x.shape))[:1+rng.IntN(len(x.shape))]
		if seed%6 == 1 { // axes that lie apart take a pass each
			x, axes = randomArray(rng, x.dtype, 3+rng.IntN(9), 40, 9+rng.IntN(9), 50), []int{0, 2 + rng.IntN(2)}
		}
		reduced, kept := make([]bool, len(x.shape)), slices.Clone(x.shape)
		for _, axis := range axes {
			reduced[axis], kept[axis] = true, 1
		}
		want := slices.Repeat([]float64{map[Op]float64{Maximum: -1}[op]}, kept.Len())
		strides := broadcastStrides(kept, x.shape)
		for i, value := range x.values {
			if at := &want[offsetOf(i, x.shape, strides)]; op == Add {
				*at += value
			} else {
				*at = max(*at, value)
			}
		}
		operand := x.tensor(t)
		forEachSet(func() {
			what := fmt.Sprintf("seed %d with %s: %v to %v", seed, active.name, x.shape, kept)
			got := checkThreadsAgree(t, what, x.dtype, kept, func(ctx context.Context, out *tensor.Tensor) error {
				return Reduce(ctx, op, out, operand, reduced)
			})
			if !slices.EqualFunc(floats(got), want, func(a, b float64) bool { return math.Abs(a-b) < 1e-3 }) {
				t.Fatalf("%s is wrong", what)
			}
		})
	}
}

// forEachSet is forEachInstructionSet within a case, whose operands and reference are then made only once.
func forEachSet(test func()) {
	defer func(before *instructionSet) { active = before }(active)
	for _, active = range usable() {
		test()
	}
}

// narrowed returns a random array that broadcasts to the shape, and its values when it is broadcast.
func narrowed(rng *rand.Rand, dtype tensor.DType, shape tensor.Shape) (narrow, wide array) {
	own := slices.Clone(shape)
	for range rng.IntN(len(own) + 1) {
		own[rng.IntN(len(own))] = 1
	}
	narrow, wide = randomArray(rng, dtype, own...), array{dtype, shape, make([]float64, shape.Len())}
	strides := broadcastStrides(own, shape)
	for i := range wide.values {
		wide.values[i] = narrow.values[offsetOf(i, shape, strides)]
	}
	return narrow, wide
}

func TestBroadcastsGiveThePlainBitsOnAnyThreads(t *testing.T) {
	for seed := range trials(24, 4) {
		rng := rand.New(rand.NewPCG(uint64(seed), 7))
		shape, dtype := largeShape(rng), randomFloatType(rng)
		narrow, wide := narrowed(rng, dtype, shape)
		other := randomArray(rng, dtype, shape...)
		x, y, repeated, out := narrow.tensor(t), other.tensor(t), wide.tensor(t), guarded(t, dtype, shape...)
		for i := range other.values {
			other.values[i] = other.round(wide.values[i] - other.values[i])
		}
		difference := other.tensor(t)
		forEachSet(func() {
			what := fmt.Sprintf("seed %d with %s: %v to %v", seed, active.name, narrow.shape, shape)
			forEachThreadCount(t, func(ctx context.Context) {
				Broadcast(ctx, out, x)
				checkBits(ctx, t, what, nil, out, repeated)
				checkBits(ctx, t, what, Elementwise(ctx, Sub, out, x, y), out, difference)
			})
		})
	}
}

func TestCopiesBetweenViewsMoveEachElementAndNoOther(t *testing.T) {
	for seed := range trials(60, 10) {
		rng := rand.New(rand.NewPCG(uint64(seed), 8))
		shape := tensor.Shape{1 + rng.IntN(3), 1 + rng.IntN(20), 1 + rng.IntN(20), oneOf(rng, 1, 1, 2, 19)}
		if seed%3 == 0 {
			shape = largeShape(rng)
		}
		x := randomArray(rng, randomFloatType(rng), shape...)
		src, want := x.scattered(t, rng, rng.IntN(len(shape))), x.scattered(t, rng, len(shape)-1)
		dst := View{guarded(t, x.dtype, want.Tensor.Shape()...), want.Layout}
		forEachSet(func() {
			what := fmt.Sprintf("seed %d with %s: %v to %v", seed, active.name, src.Layout, dst.Layout)
			forEachThreadCount(t, func(ctx context.Context) {
				Fill(dst.Tensor.Bytes(), Element(x.dtype, math.NaN()))
				Copy(ctx, dst, src)
				checkBits(ctx, t, what, nil, dst.Tensor, want.Tensor)
			})
		})
	}
}

func TestAReshapedLayoutShowsTheSameElementsInOrder(t *testing.T) {
	rng, reshaped := rand.New(rand.NewPCG(1, 9)), 0
	factored := func() tensor.Shape {
		shape := slices.Repeat(tensor.Shape{1}, 1+rng.IntN(4))
		for _, prime := range []int{2, 2, 2, 3} {
			shape[rng.IntN(len(shape))] *= prime
		}
		return shape
	}
	const cases = 300
	for range cases {
		from := factored()
		l := randomArray(rng, tensor.Float32, from...).scattered(t, rng, rng.IntN(len(from))).Layout
		other, ok := l.Reshape(factored())
		if !ok {
			continue
		}
		reshaped++
		for i := range from.Len() {
			if other.Offset+offsetOf(i, other.Shape, other.Strides) != l.Offset+offsetOf(i, l.Shape, l.Strides) {
				t.Fatalf("%v as %v moves element %d", l, other, i)
			}
		}
	}
	if reshaped < cases/3 {
		t.Errorf("only %d of %d layouts could be reshaped", reshaped, cases)
	}
}

func TestConvolutionsOfOneImageGiveTheSameBitsOnAnyThreads(t *testing.T) {
	cases := []convolution{
		convolutionOf(tensor.Shape{1, 18, 17, 9}, 40, [2]int{3, 3}, [2]int{1, 1}, [2]int{1, 1}),
		convolutionOf(tensor.Shape{1, 31, 33, 24}, 17, [2]int{3, 2}, [2]int{2, 2}, [2]int{1, 0}),
		convolutionOf(tensor.Shape{1, 5, 6, 130}, 35, [2]int{3, 3}, [2]int{1, 1}, [2]int{1, 1}),
		convolutionOf(tensor.Shape{1, 1, 900, 20}, 70, [2]int{1, 1}, [2]int{1, 1}, [2]int{0, 0}),
		convolutionOf(tensor.Shape{3, 16, 16, 8}, 33, [2]int{3, 3}, [2]int{1, 1}, [2]int{1, 1}),
	}
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(8)) // for the comparison with the definition
	rng := rand.New(rand.NewPCG(1, 10))
	for _, c := range cases[:trials(len(cases), 1)] {
		c.check(t, tensor.Float32, smallIntegers(rng, c.x), smallIntegers(rng, c.filters), smallIntegers(rng, c.out), smallIntegers(rng, c.out[3:]))
		x, filters, gradient := uniform(t, rng, c.x...), uniform(t, rng, c.filters...), uniform(t, rng, c.out...)
		epilogue := Epilogue{uniform(t, rng, c.out[3]), true}
		forEachSet(func() {
			what := fmt.Sprintf("%s %+v", active.name, c)
			checkThreadsAgree(t, what, x.DType(), c.out, func(ctx context.Context, out *tensor.Tensor) error {
				return Conv2D(ctx, out, x, filters, c.window, epilogue)
			})
			checkThreadsAgree(t, what, x.DType(), c.x, func(ctx context.Context, out *tensor.Tensor) error {
				return Conv2DInputGradient(ctx, out, gradient, filters, c.window)
			})
			checkThreadsAgree(t, what, x.DType(), c.filters, func(ctx context.Context, out *tensor.Tensor) error {
				return Conv2DFilterGradient(ctx, out, gradient, x, c.window)
			})
		})
	}
}

func TestOneBadElementInAnyPartOfALargeTensorIsNotFinite(t *testing.T) {
	const length = 200_003
	x := filled(t, tensor.Float32, make([]float64, length), length)
	forEachThreadCount(t, func(ctx context.Context) {
		for _, at := range []int{0, 1<<16 - 1, 1 << 16, length - 1} {
			elements[float32](x)[at] = float32(math.Inf(-1))
			flawed := AllFinite(ctx, x)
			elements[float32](x)[at] = math.MaxFloat32
			if sound := AllFinite(ctx, x); flawed || !sound {
				t.Errorf("it is finite: %v with an infinity at %d, and %v without", flawed, at, sound)
			}
		}
	})
}

func TestALargePartIsInsertedAndExtractedOnAnyThreads(t *testing.T) {
	const rows, length = 20_000, 5
	rng := rand.New(rand.NewPCG(1, 17))
	for _, columns := range []int{1, 3} {
		part, want := randomArray(rng, tensor.Float32, rows, columns), make([]float64, rows*length)
		for row := range rows {
			copy(want[row*length+1:], part.values[row*columns:][:columns])
		}
		whole, back := guarded(t, tensor.Float32, rows, length), guarded(t, tensor.Float32, rows, columns)
		forEachThreadCount(t, func(ctx context.Context) {
			clear(whole.Bytes())
			Insert(ctx, whole, part.tensor(t), 1, 1)
			Extract(ctx, back, whole, 1, 1)
			checkBits(ctx, t, "the whole", nil, whole, filled(t, tensor.Float32, want, rows, length))
			checkBits(ctx, t, "the part", nil, back, part.tensor(t))
		})
	}
}
