package nn_test

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

func TestMergingLeavesAModelThatNeedsNoAdapters(t *testing.T) {
	d := kit.Parallel(t, 2)
	define := func(b *nn.Builder) nn.Sequential {
		return nn.Sequential{
			nn.NewDense(b, "first", 4, 4), nn.NewAttention(b, "a", 4, 2),
			nn.NewGroupedAttention(b.WithBias(false), "g", 4, 2, 1, 2), nn.NewDense(b, "not.lora_A", 4, 4),
		}
	}
	output := func(model nn.Layer) *tensor.Tensor {
		return kit.Must(ops.Eval(t.Context(), d, func(s *ops.Scope) ops.Handle { return model.Forward(s, ops.Const(s, waves(1, 3, 4))) }))
	}
	var adapters *nn.Adapters
	model, variables, err := nn.Build(t.Context(), d, 1, func(b *nn.Builder) nn.Layer {
		b, adapters = b.Frozen(tensor.Float32), b.Adapters()
		model := define(b)
		a, g := model[1].(*nn.Attention), model[2].(*nn.GroupedAttention)
		for _, projection := range []*nn.Dense{a.In, a.Out, g.Query, g.Key, g.Value, g.Out} {
			projection.AddLoRA(b, 2, 3)
		}
		model[0].(*nn.Dense).AddLoRA(b, 1, 1)
		return model
	})
	kit.OK(t, err)
	kit.Destroy(t, variables...)
	trainable := slices.DeleteFunc(slices.Clone(variables), func(v *variable.Variable) bool { return !v.Trainable() })
	kit.Equal(t, len(trainable), 2*(1+2+4))
	kit.Run(t, d, func(s *ops.Scope) {
		for _, v := range trainable {
			v.Assign(s, ops.Scale(s, ops.RandomNormal(s, v.Read(s)), 0.3))
		}
	}, ops.WithSeed(1, 0))
	want := output(model)

	kit.Must(adapters.Merge(t.Context(), variables))
	weights := kit.Must(adapters.Merge(t.Context(), variables)) // which adds nothing more
	path := weightsFile(t, kit.Safetensors(valuesOf(t, weights)))
	plain, loaded, err := nn.Load(t.Context(), d, 2, path, func(b *nn.Builder) nn.Layer { return define(b) })
	kit.OK(t, err)
	kit.Destroy(t, loaded...)
	kit.Equal(t, len(weights), len(loaded))
	kit.Equal(t, output(plain), want, testutil.TensorsWithin(1e-5, 1e-5))
	kit.Equal(t, output(model), want, testutil.TensorsWithin(1e-5, 1e-5))

	_, err = (*nn.Adapters)(nil).Merge(t.Context(), variables)
	kit.Error(t, err, tensor.InvalidArgument, "Builder.Adapters")
}

func TestLoadTakesAdaptersIfTheFilesHaveThem(t *testing.T) {
	load := func(stored tensors) (tensors, error) {
		_, variables, err := nn.Load(t.Context(), cpu.New(0), 0, weightsFile(t, kit.Safetensors(stored)), func(b *nn.Builder) any {
			dense := nn.NewDense(b.WithBias(false), "d", 2, 3)
			dense.AddLoRA(b, 1, 1)
			return dense
		})
		return valuesOf(t, variables), err
	}
	matrix := func(shape ...int) *tensor.Tensor { return kit.Must(tensor.Zeros(tensor.Float32, shape...)) }
	stored := tensors{"d.weight": matrix(3, 2)}
	fresh := kit.Must(load(stored))
	kit.Equal(t, slices.Sorted(maps.Keys(fresh)), []string{"d.lora_A.weight", "d.lora_B.weight", "d.weight"})
	kit.Equal(t, fresh["d.lora_A.weight"].Equal(matrix(1, 2)), false)

	stored["d.lora_A.weight"], stored["d.lora_B.weight"] = matrix(1, 2), matrix(3, 1)
	kit.Equal(t, kit.Must(load(stored)), stored)

	stored["d.lora_A.weight"] = matrix(2, 2)
	_, err := load(stored)
	kit.Error(t, err, tensor.InvalidArgument, "d.lora_A.weight")
	_, err = load(tensors{"e.weight": matrix(3, 2)})
	kit.Error(t, err, tensor.InvalidArgument, `lacks ["d.weight"]`)
	kit.Equal(t, strings.Contains(err.Error(), "lora"), false)
}

func TestWithBiasDecidesWhateverTheBuilderHad(t *testing.T) {
	for _, bias := range []bool{true, false} {
		dense := build(t, kit.CPU(t, 0), func(b *nn.Builder) *nn.Dense { return nn.NewDense(b.WithBias(!bias).WithBias(bias), "d", 1, 1) })
		kit.Equal(t, dense.Bias != nil, bias)
	}
}
