package nn_test

import (
	"slices"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func TestFirstWeightsDependOnlyOnTheSeedAndTheName(t *testing.T) {
	weights := func(d customdevice.Device, seed uint64, names ...string) map[string]*tensor.Tensor {
		_, parameters, err := nn.Build(t.Context(), d, seed, func(b *nn.Builder) (layers nn.Sequential) {
			for _, name := range names {
				layers = append(layers, nn.NewDense(b, name, 16, 16))
			}
			return layers
		})
		kit.OK(t, err)
		kit.Destroy(t, parameters...)
		values := map[string]*tensor.Tensor{}
		for _, p := range parameters {
			values[p.Name()] = kit.Must(ops.Eval(t.Context(), d, p.Read))
		}
		return values
	}
	want := weights(kit.CPU(t, 0), 1, "a", "b")
	kit.Equal(t, weights(kit.Parallel(t, 3), 1, "b", "a"), want)
	if a := want["a.weight"]; a.Equal(want["b.weight"]) || a.Equal(weights(kit.CPU(t, 0), 2, "a")["a.weight"]) {
		t.Error("another name or seed gave the same weights")
	}
	values := kit.Must(tensor.View[float32](want["a.weight"]))
	if low, high := slices.Min(values), slices.Max(values); low < -0.25 || low > -0.23 || high < 0.23 || high > 0.25 {
		t.Errorf("the weights run from %v to %v, not over ±0.25", low, high)
	}
}

func TestLayersFollowPyTorchsLayouts(t *testing.T) {
	d := kit.Parallel(t, 2)
	dense := &nn.Dense{Weight: kit.Variable(t, d, "w", kit.M), Bias: kit.Variable(t, d, "b", []float32{-50, 1})}
	kit.Run(t, d, func(s *ops.Scope) {
		y := nn.Sequential{nn.Flatten(), dense, nn.ReLU()}.Forward(s, parallel.Shard(s, [][][]float32{{{1}, {10}}}))
		kit.Is(t, parallel.AllGather(s, y), [][]float32{{0, 44}})
	})
}

func TestAFailedBuildLeavesNothingBehind(t *testing.T) {
	for want, inputs := range map[tensor.Code]int{tensor.AlreadyExists: 2, tensor.InvalidArgument: -1} {
		_, _, err := nn.Build(t.Context(), kit.CPU(t, 0), 0, func(b *nn.Builder) nn.Layer {
			return nn.Sequential{nn.NewDense(b, "a", 2, 2), nn.NewDense(b, "b", inputs, 2), nn.NewDense(b, "a", 2, 2)}
		})
		kit.Error(t, err, want)
	}
}
