package cpu_test

import (
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A compiled convolution keeps its filters packed, cuts few images into bands, and does the ops after it as it goes.
func TestAServedConvolutionGivesTheEagerBits(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	served, plain := kit.CPU(t, 0), kit.CPU(t, 1, cpu.WithThreads(1))
	for seed := range uint64(kit.Size(150, 20)) {
		rng := rand.New(rand.NewPCG(seed, 0))
		choose := func(choices ...int) int { return choices[rng.IntN(len(choices))] }
		random := func(shape ...int) *tensor.Tensor {
			values := make([]float32, tensor.Shape(shape).Len())
			for i := range values {
				values[i] = float32(rng.NormFloat64())
			}
			return kit.Must(tensor.New(values, shape...))
		}
		inputs, outputs, size, groups := choose(3, 16, 24, 32, 144), choose(1, 6, 16, 24, 32, 144), choose(1, 1, 3, 3, 3, 5), 1
		if rng.IntN(4) == 0 {
			outputs, groups = inputs, inputs
		}
		window := []ops.WindowOption{ops.WithStride(choose(1, 1, 2)), ops.WithPadding(size / 2), ops.WithGroups(groups), ops.WithDilation(choose(1, 1, 1, 2))}
		x, first, bias := random(choose(1, 1, 2, 3), choose(9, 12, 25), choose(9, 24), inputs), random(outputs, inputs/groups, size, size), random(outputs)
		if rng.IntN(8) == 0 {
			kit.Must(tensor.View[float32](first))[0] = float32(math.Inf(1))
		}
		biased, adds, activation := rng.IntN(2) == 0, choose(0, 1, 2), choose(0, 1, 2)
		layer := func(s *ops.Scope, x, filters ops.Handle) ops.Handle {
			y := ops.Conv2D(s, x, filters, window...)
			if biased {
				y = ops.Add(s, y, ops.Const(s, bias))
			}
			switch other := ops.Conv2D(s, ops.Neg(s, x), filters, window...); adds {
			case 1:
				y = ops.Add(s, y, ops.Tanh(s, other))
			case 2:
				y = ops.Add(s, other, y)
			}
			return []func(*ops.Scope, ops.Handle) ops.Handle{ops.Copy, ops.ReLU, ops.ReLU6}[activation](s, y)
		}
		filters := kit.Variable(t, served, "filters", first)
		f := function.New("layer", func(s *ops.Scope, in []ops.Handle) []ops.Handle {
			return []ops.Handle{layer(s, in[0], filters.Read(s))}
		})
		for _, value := range []*tensor.Tensor{first, random(first.Shape()...)} {
			kit.Run(t, served, func(s *ops.Scope) { filters.Assign(s, ops.Const(s, value)) })
			want := kit.Must(ops.Eval(t.Context(), plain, func(s *ops.Scope) ops.Handle { return layer(s, ops.Const(s, x), ops.Const(s, value)) }))
			for call := range 4 {
				got := kit.Must(ops.Eval(t.Context(), served, func(s *ops.Scope) ops.Handle { return f.Call(s, ops.Const(s, x))[0] }))
				if !slices.EqualFunc(kit.Must(tensor.View[float32](got)), kit.Must(tensor.View[float32](want)), sameOrNaN) {
					t.Fatalf("seed %d: call %d of %v with %v differs from the eager ops", seed, call, x.Shape(), first.Shape())
				}
			}
		}
		kit.Destroy(t, filters)
	}
}

func sameOrNaN(a, b float32) bool {
	return math.Float32bits(a) == math.Float32bits(b) || math.IsNaN(float64(a)) && math.IsNaN(float64(b))
}
