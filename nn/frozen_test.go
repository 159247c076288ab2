package nn_test

import (
	"fmt"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func TestFrozenLayersGiveTheBitsOfFloat32OnesWithRoundedWeights(t *testing.T) {
	define := func(b *nn.Builder) nn.Sequential {
		return nn.Sequential{
			nn.NewEmbedding(b, "table", 5, 67), nn.NewLayerNorm(b, "norm", 67), nn.NewDense(b, "up", 67, 1100), nn.NewDense(b, "down", 1100, 70),
		}
	}
	for half, d := range map[tensor.DType]customdevice.Device{
		tensor.BFloat16: kit.Parallel(t, 4), tensor.Float16: kit.Over(t, kit.CPU(t, 0), decomposing(kit.CPU(t, 1))),
	} {
		plain, wide, err := nn.Build(t.Context(), d, 1, define)
		kit.OK(t, err)
		frozen, narrow, err := nn.Build(t.Context(), d, 1, func(b *nn.Builder) nn.Sequential { return define(b.Frozen(half)) })
		kit.OK(t, err)
		kit.Destroy(t, append(wide, narrow...)...)
		pass := func(model nn.Sequential) function.Body {
			return func(s *ops.Scope, in []ops.Handle) []ops.Handle {
				return s.Tidy(func(s *ops.Scope) []ops.Handle {
					tape, x := autodiff.Record(s), model[0].Forward(s, in[0])
					y := model[1:].Forward(s, x)
					g := autodiff.Gradients[ops.Source](tape, parallel.Sum(s, ops.Tanh(s, y)), x, model[2].(*nn.Dense).Weight)
					return []ops.Handle{parallel.AllGather(s, y), parallel.AllGather(s, g[0]), ops.Cast(s, g[1], half)}
				})
			}
		}
		kit.Run(t, d, func(s *ops.Scope) {
			for i, v := range wide {
				kit.Equal(t, narrow[i].Type().DType, half)
				kit.Equal(t, narrow[i].Trainable(), false)
				v.Assign(s, ops.Cast(s, ops.Cast(s, v.Read(s), half), tensor.Float32))
			}
			ids := parallel.Shard(s, [][]int32{{0, 1, 2, 3, 4}, {4, 4, 0, 1, 1}, {2, 0, 3, 3, 1}})
			want := pass(plain)(s, []ops.Handle{ids})
			for _, got := range [][]ops.Handle{pass(frozen)(s, []ops.Handle{ids}), function.New("frozen", pass(frozen)).Call(s, ids)} {
				kit.OK(t, s.Err())
				kit.Equal(t, kit.Must(got[0].Read(t.Context())).Bytes(), kit.Must(want[0].Read(t.Context())).Bytes())
				kit.Equal(t, kit.Must(got[1].Read(t.Context())).Bytes(), kit.Must(want[1].Read(t.Context())).Bytes())
				// Each replica rounds its share of a weight's gradient.
				apart := ops.Max(s, ops.Abs(s, ops.Sub(s, got[2], want[2])))
				kit.Is(t, ops.Less(s, ops.Scale(s, apart, 64), ops.Max(s, ops.Abs(s, want[2]))), true)
			}
		})
	}
}

func TestEveryKindOfLayerCanBeFrozen(t *testing.T) {
	d := kit.Parallel(t, 2)
	pass := func(derive func(*nn.Builder) *nn.Builder) (gradient *tensor.Tensor) {
		model, variables, err := nn.Build(t.Context(), d, 1, func(b *nn.Builder) nn.Layer {
			b = derive(b)
			return nn.Sequential{
				nn.NewConv1D(b, "conv", 4, 4, 2), nn.NewBatchNorm(b, "batch", 4), nn.NewConvTranspose1D(b, "up", 4, 4, 2), nn.NewGroupNorm(b, "group", 2, 4),
				nn.NewLSTM(b, "lstm", 4, 4), nn.NewRMSNorm(b, "rms", 4, 1e-6), nn.NewGRU(b, "gru", 4, 4), nn.NewAttention(b, "attention", 4, 2),
			}
		})
		kit.OK(t, err)
		kit.Destroy(t, variables...)
		kit.Run(t, d, func(s *ops.Scope) {
			for _, v := range variables {
				v.Assign(s, ops.Cast(s, ops.Cast(s, v.Read(s), tensor.BFloat16), v.Type().DType))
			}
			tape, x := autodiff.Record(s), parallel.Shard(s, waves(3, 5, 4))
			g := parallel.AllGather(s, tape.Gradient(model.Forward(s.In(ops.Training), x), x))
			kit.OK(t, s.Err())
			gradient = kit.Must(g.Read(t.Context()))
		})
		return gradient
	}
	kit.Equal(t, pass(func(b *nn.Builder) *nn.Builder { return b.Frozen(tensor.BFloat16) }), pass(func(b *nn.Builder) *nn.Builder { return b }), testutil.Tensors())
}

func TestFrozenWeightsTrainInLessMemoryThanAWideCopy(t *testing.T) {
	const layers, width = 8, 256
	d := kit.CPU(t, 0, cpu.WithMemoryLimit(layers*width*width*3))
	model, variables, err := nn.Build(t.Context(), d, 1, func(b *nn.Builder) (model nn.Sequential) {
		for i := range layers / 2 {
			model = append(model, nn.NewDense(b.Frozen(tensor.BFloat16), fmt.Sprint("dense", i), width, width))
			model = append(model, nn.NewConv1D(b.Frozen(tensor.BFloat16), fmt.Sprint("conv", i), width, width, 1))
		}
		return model
	})
	kit.OK(t, err)
	kit.Destroy(t, variables...)
	pass := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		tape := autodiff.Record(s)
		return []ops.Handle{tape.Gradient(model.Forward(s, in[0]), in[0])}
	}
	kit.Run(t, d, func(s *ops.Scope) {
		x := ops.Fill(s, tensor.Float32, 1, 1, 2, width)
		traced := function.New("pass", pass).Call(s, x)[0]
		kit.Is(t, pass(s, []ops.Handle{x})[0], kit.Must(traced.Read(t.Context())))
	})
}

func TestFrozenRefusesOtherTypes(t *testing.T) {
	_, _, err := nn.Build(t.Context(), kit.CPU(t, 0), 1, func(b *nn.Builder) *nn.Dense { return nn.NewDense(b.Frozen(tensor.Int8), "d", 2, 2) })
	kit.Error(t, err, tensor.InvalidArgument, "int8", "bfloat16")
}
