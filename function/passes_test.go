package function_test

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A move makes a value from two earlier ones. All values are [rows,2,2,3], sharded or not.
type move func(s scope, a, b ops.Handle) ops.Handle

func constant(s scope, shape ...int) ops.Handle {
	count := ops.Cast(s, ops.Iota(s, tensor.Shape(shape).Len()), tensor.Float32)
	return ops.Reshape(s, ops.Tanh(s, ops.Sub(s, count, ops.Scalar(s, count, 1.5))), shape...)
}

var moves = []move{
	ops.Add, ops.Sub, ops.Mul, ops.Maximum,
	func(s scope, a, _ ops.Handle) ops.Handle { return ops.ReLU(s, a) },
	func(s scope, a, _ ops.Handle) ops.Handle { return ops.Tanh(s, a) },
	func(s scope, a, _ ops.Handle) ops.Handle { return ops.StopGradient(s, a) },
	func(s scope, a, _ ops.Handle) ops.Handle { return ops.FillLike(s, a, 0.5) },
	func(s scope, a, _ ops.Handle) ops.Handle { return ops.Add(s, constant(s, 3), a) },
	func(s scope, a, _ ops.Handle) ops.Handle { return ops.Mul(s, a, constant(s, 1, 2, 3)) },
	func(s scope, a, _ ops.Handle) ops.Handle { return ops.Mul(s, a, constant(s, 2, 1)) },
	func(s scope, a, _ ops.Handle) ops.Handle { return ops.MatMul(s, a, constant(s, 3, 3)) },
	func(s scope, a, _ ops.Handle) ops.Handle {
		return ops.Conv2D(s, a, constant(s, 3, 3, 3, 3), ops.WithPadding(1))
	},
	func(s scope, a, b ops.Handle) ops.Handle {
		return ops.ReLU(s, ops.Add(s, ops.MatMul(s, a, constant(s, 3, 3)), parallel.AllReduce(s, ops.Sum(s, b, 0, 1, 2), collective.Sum)))
	},
	func(s scope, a, _ ops.Handle) ops.Handle {
		return ops.MaxPool2D(s, ops.ReLU(s, a), 3, 3, ops.WithStride(1), ops.WithPadding(1))
	},
	func(s scope, a, b ops.Handle) ops.Handle {
		return ops.Add(s, ops.MaxPool2D(s, ops.ReLU(s, a), 2, 2), b)
	},
	func(s scope, a, _ ops.Handle) ops.Handle { return ops.Transpose(s, a, 0, 2, 1, 3) },
	func(s scope, a, b ops.Handle) ops.Handle {
		return ops.ReshapeLike(s, ops.Neg(s, ops.Reshape(s, a, -1)), b)
	},
	func(s scope, a, b ops.Handle) ops.Handle {
		return ops.Where(s, ops.Less(s, a, b), ops.RandomUniform(s, a), b)
	},
	func(s scope, a, _ ops.Handle) ops.Handle {
		return ops.Cast(s, ops.Scale(s, ops.Cast(s, a, tensor.Float64), 0.3), tensor.Float32)
	},
	func(s scope, a, b ops.Handle) ops.Handle { return ops.MulAdd(s, a, parallel.Mean(s, b), a) },
}

func TestRandomProgramsAndTheirGradientsGiveTheEagerBits(t *testing.T) {
	devices := []customdevice.Device{kit.CPU(t, 0), kit.Parallel(t, 2), kit.Over(t, kit.Parallel(t, 2), kit.Failing(kit.CPU(t, 2), "none", nil))}
	for seed := range kit.Size[uint64](400, 46) {
		body := func(s scope, in handles) (out handles) {
			random, tape, values := rand.New(rand.NewPCG(seed, 0)), autodiff.Record(s), in
			recent := func() ops.Handle { return values[len(values)-1-random.IntN(min(len(values), 1+random.IntN(6)))] }
			for range 1 + random.IntN(24) {
				if values = append(values, moves[random.IntN(len(moves))](s, recent(), recent())); random.IntN(8) == 0 {
					out = append(out, recent())
				}
			}
			if seed%2 == 0 {
				return append(out, tape.Gradient(parallel.Sum(s, recent()), in[0]))
			}
			return append(out, recent())
		}
		f, d, rows := function.New("random", body), devices[seed%3], []int{2, 7, 200, 6000}[min(seed%23/7, 3)]
		run := func(body function.Body) (results []*tensor.Tensor) {
			kit.Run(t, d, func(s scope) {
				x := ops.RandomNormal(s, parallel.Shard(s, kit.Must(tensor.Zeros(tensor.Float32, rows, 2, 2, 3))))
				for _, h := range append(body(s, handles{x}), x) {
					if !h.IsZero() {
						results = append(results, kit.Must(parallel.AllGather(s, h).Read(t.Context())))
					}
				}
			}, ops.WithSeed(seed, 0))
			return results
		}
		want := run(body)
		for range 2 {
			if got := run(func(s scope, in handles) handles { return f.Call(s, in...) }); !slices.EqualFunc(got, want, sameButForNaNs) {
				t.Fatalf("seed %d gives %v, want %v", seed, got, want)
			}
		}
	}
}

func sameButForNaNs(a, b *tensor.Tensor) bool {
	return a.Equal(b) || slices.EqualFunc(kit.Must(tensor.View[float32](a)), kit.Must(tensor.View[float32](b)), func(x, y float32) bool {
		return math.Float32bits(x) == math.Float32bits(y) || math.IsNaN(float64(x)) && math.IsNaN(float64(y))
	})
}

func opsOf(t *testing.T, body function.Body) (names []string) {
	kit.Run(t, kit.Parallel(t, 2), func(s scope) {
		for _, n := range kit.Must(function.New("f", body).Graph(s, parallel.Shard(s, [2][2][2][3]float32{}))).Nodes() {
			names = append(names, n.Op.Name)
		}
	})
	return names
}

func TestIndependentAllReducesBecomeOne(t *testing.T) {
	kit.Equal(t, opsOf(t, func(s scope, in handles) handles {
		first := ops.Neg(s, parallel.Sum(s, in[0]))
		second := parallel.AllReduce(s, ops.Exp(s, in[0]), collective.Sum)
		return handles{parallel.Sum(s, ops.Mul(s, in[0], first)), second}
	}), strings.Fields("Sum Exp AllReduce Neg Mul Sum AllReduce"))
}

func TestANormAndItsGradientsTakeInTheActivation(t *testing.T) {
	names := opsOf(t, func(s scope, in handles) handles {
		tape, ones := autodiff.Record(s), ops.Fill(s, tensor.Float32, 1, 3)
		moments := ops.ApplyN(s, 2, "ChannelMoments", customdevice.Attrs{"per_example": true}, in[0])
		y := ops.Apply(s, "ChannelNorm", customdevice.Attrs{"groups": 3, "activation": ""}, in[0], ones, ones, moments[0], moments[1])
		return handles{tape.Gradient(parallel.Sum(s, ops.Exp(s, ops.ReLU6(s, y))), in[0])}
	})
	names = slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, "Channel") && !strings.HasPrefix(name, "Relu") })
	kit.Equal(t, names, strings.Fields("ChannelMoments ChannelNorm ChannelNormWeightGradient ChannelNormInputGradient"))
}

func TestANormTakesInNoRegisteredOp(t *testing.T) {
	kit.OK(t, registerNoisy())
	names := opsOf(t, func(s scope, in handles) handles {
		ones := ops.Fill(s, tensor.Float32, 1, 3)
		moments := ops.ApplyN(s, 2, "ChannelMoments", customdevice.Attrs{"per_example": true}, in[0])
		y := ops.Apply(s, "ChannelNorm", customdevice.Attrs{"groups": 3, "activation": ""}, in[0], ones, ones, moments[0], moments[1])
		return handles{ops.Apply(s, "Noisy", nil, y)}
	})
	kit.Equal(t, names[len(names)-2:], []string{"ChannelNorm", "Noisy"})
}

func TestAnOpThatIsNotPureIsNeitherDroppedSharedNorFolded(t *testing.T) {
	kit.OK(t, registerNoisy())
	kit.Equal(t, opsOf(t, func(s scope, _ handles) handles {
		ops.Apply(s, "Noisy", nil, kit.Scalar(s, 1))
		return handles{ops.Apply(s, "Noisy", nil, kit.Scalar(s, 1))}
	}), strings.Fields("Const Noisy Noisy"))
}

var registerNoisy = sync.OnceValue(func() error {
	return customdevice.Register(customdevice.OpDef{
		Name: "Noisy", Operands: 1,
		Shape: func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) { return in, nil },
		Kernel: func(context.Context, customdevice.Site, customdevice.Attrs, []*tensor.Tensor, []*tensor.Tensor) error {
			return nil
		},
	})
})

func TestACallNeedsOnlyTheMemoryThatIsAliveAtOnce(t *testing.T) {
	const size = 1 << 20
	f := function.New("long", func(s scope, in handles) handles {
		x := in[0]
		for range 20 {
			x = ops.Transpose(s, ops.Neg(s, ops.Scale(s, x, 2)))
		}
		for i := range 15 {
			x = ops.Add(s, x, ops.RandomUniform(s.Part(i, i+1), in[0]))
		}
		return handles{x}
	})
	for _, d := range []customdevice.Device{kit.CPU(t, 0, cpu.WithMemoryLimit(5*size)), kit.Failing(kit.CPU(t, 0, cpu.WithMemoryLimit(5*size)), "none", nil)} {
		kit.Run(t, d, func(s scope) { f.Call(s, ops.Fill(s, tensor.Float32, 1, 512, 512)) }, ops.WithSeed(0, 0))
	}
}
