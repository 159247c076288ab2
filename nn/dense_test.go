package nn_test

import (
	"path"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func TestDenseLayersNormsAndActivationsAgreeWithPyTorch(t *testing.T) {
	checkReferences(t, "testdata/dense.safetensors", func(b *nn.Builder, name string) function.Body {
		var dense *nn.Dense
		switch path.Base(name) {
		case "without_bias":
			dense = nn.NewDense(b.WithBias(false), name, 4, 5)
		case "lora":
			dense = nn.NewDense(b, name, 4, 5)
			dense.AddLoRA(b, 2, 3)
		case "padded_embedding":
			embedding := nn.NewEmbedding(b, name, 5, 3)
			embedding.Padding = new(4)
			return forward(embedding)
		case "rms_norm":
			return forward(nn.NewRMSNorm(b, name, 19, 0.01))
		case "layer_norm":
			return forward(nn.NewLayerNorm(b.WithBias(false), name, 19))
		default:
			return forward(map[string]nn.Layer{"silu": nn.SiLU(), "leaky_relu": nn.LeakyReLU(0.2), "gelu": nn.GELU(), "gelu_tanh": nn.GELUTanh()}[name])
		}
		if path.Dir(name) != "loss" {
			return forward(dense)
		}
		return func(s *ops.Scope, in []ops.Handle) []ops.Handle {
			return []ops.Handle{dense.CrossEntropy(s, in[0], in[1])}
		}
	})
}

func TestAnAdapterChangesNothingAtFirstOrWhenItIsMerged(t *testing.T) {
	d := kit.CPU(t, 0)
	var adapters *nn.Adapters
	a := build(t, d, func(b *nn.Builder) *nn.Attention {
		a := nn.NewAttention(b.Frozen(tensor.Float32), "a", 4, 2)
		a.In.AddLoRA(b, 2, 6)
		adapters = b.Adapters()
		return a
	})
	kit.Equal(t, a.In.LoRA.A.Name(), "a.in_proj_lora_A.weight")
	output := func(in nn.Dense) *tensor.Tensor {
		layer := nn.Attention{In: &in, Out: a.Out, Heads: 2}
		return kit.Must(ops.Eval(t.Context(), d, func(s *ops.Scope) ops.Handle {
			return layer.Forward(s, ops.RandomNormal(s, ops.Fill(s, tensor.Float32, 0, 1, 3, 4)))
		}, ops.WithSeed(1, 0)))
	}
	plain := nn.Dense{Weight: a.In.Weight, Bias: a.In.Bias}
	first := output(plain)
	kit.Equal(t, output(*a.In), first, testutil.Tensors())

	kit.Run(t, d, func(s *ops.Scope) { a.In.LoRA.B.Assign(s, ops.RandomNormal(s, a.In.LoRA.B.Read(s))) }, ops.WithSeed(1, 1))
	adapted := output(*a.In)
	kit.Equal(t, adapted.Equal(first), false)
	kit.Must(adapters.Merge(t.Context(), nil))
	kit.Equal(t, output(plain), adapted, testutil.TensorsWithin(1e-5, 1e-5))
	kit.Equal(t, output(*a.In), adapted, testutil.TensorsWithin(1e-5, 1e-5))

	_, _, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) bool {
		nn.NewDense(b, "d", 2, 2).AddLoRA(b, 0, 1)
		return true
	})
	kit.Error(t, err, tensor.InvalidArgument, "rank", "d.weight")

	_, _, err = nn.Build(t.Context(), d, 0, func(b *nn.Builder) bool {
		a.In.AddLoRA(b, 1, 1)
		return true
	})
	kit.Error(t, err, tensor.AlreadyExists, "a.in_proj_weight", "already has an adapter")
}

func TestAnEmbeddingsPaddingMayCountFromTheEnd(t *testing.T) {
	d := kit.CPU(t, 0)
	e := build(t, d, func(b *nn.Builder) *nn.Embedding { return nn.NewEmbedding(b, "e", 3, 1) })
	e.Padding = new(-1)
	kit.Run(t, d, func(s *ops.Scope) {
		tape := autodiff.Record(s)
		kit.Is(t, autodiff.Gradients(tape, ops.Sum(s, e.Forward(s, ops.Iota(s, 3))), e.Weight)[0], [][]float32{{1}, {1}, {0}})
	})
	for _, padding := range []int{-4, 3} {
		e.Padding = &padding
		kit.Refused(t, d, func(s *ops.Scope) { e.Forward(s, ops.Iota(s, 3)) }, "has 3 vectors")
	}
}
