package nn_test

import (
	"reflect"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A sample is a layer, and the rank of its input. It takes 4 features.
type sample struct {
	layer nn.Layer
	rank  int
}

// samples makes one of each layer that has parameters and takes floats, under the name that its errors give.
func samples(b *nn.Builder) map[string]sample {
	return map[string]sample{
		"Dense":           {nn.NewDense(b, "dense", 4, 2), 2},
		"Conv1D":          {nn.NewConv1D(b, "conv1", 4, 2, 1, ops.WithGroups(2)), 3},
		"Conv2D":          {nn.NewConv2D(b, "conv2", 4, 2, 1, ops.WithDilation(2)), 4},
		"ConvTranspose1D": {nn.NewConvTranspose1D(b, "up1", 4, 2, 1), 3},
		"ConvTranspose2D": {nn.NewConvTranspose2D(b, "up2", 4, 2, 1, ops.WithGroups(2)), 4},
		"LayerNorm":       {nn.NewLayerNorm(b, "layer", 4), 2},
		"RMSNorm":         {nn.NewRMSNorm(b, "rms", 4, 1e-5), 2},
		"GroupNorm":       {nn.NewGroupNorm(b, "group", 2, 4), 3},
		"BatchNorm":       {nn.NewBatchNorm(b, "batch", 4), 2},
		"Attention":       {nn.NewAttention(b, "attention", 4, 2), 3},
		"Attention ":      {nn.NewGroupedAttention(b, "grouped", 4, 2, 1, 2), 3},
		"LSTM":            {nn.NewLSTM(b, "lstm", 4, 2), 3},
		"GRU":             {nn.NewGRU(b, "gru", 4, 2), 3},
	}
}

func shardedZeros(s *ops.Scope, dtype tensor.DType, shape ...int) ops.Handle {
	return parallel.Shard(s, kit.Must(tensor.Zeros(dtype, shape...)))
}

// input returns three examples of zeros.
func (c sample) input(s *ops.Scope, dtype tensor.DType, features int) ops.Handle {
	return shardedZeros(s, dtype, append([]int{3, 2, 2}[:c.rank-1], features)...)
}

func TestNoLayerHasABiasIfItsBuilderHasNone(t *testing.T) {
	d := kit.Parallel(t, 2)
	layers, variables, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) map[string]sample { return samples(b.WithoutBias()) })
	kit.OK(t, err)
	kit.Destroy(t, variables...)
	for _, v := range variables {
		if strings.Contains(v.Name(), "bias") {
			t.Errorf("the model has %v", v)
		}
	}
	for _, mode := range []ops.Mode{ops.Training, ops.Inference} {
		kit.Run(t, d, func(s *ops.Scope) {
			for _, c := range layers { // only a bias makes something of zeros
				y := c.layer.Forward(s.In(mode), c.input(s, tensor.Float32, 4))
				kit.Is(t, parallel.Sum(s, ops.Abs(s, y)), float32(0))
			}
		})
	}
}

// unmade returns a layer's type as nil and as its zero value, and the layer with each of its pointers nil in turn, and zero.
// It leaves alone those that may be nil.
func unmade[T any](layer T) []T {
	made := reflect.ValueOf(layer).Elem()
	broken := []T{reflect.Zero(made.Addr().Type()).Interface().(T), reflect.New(made.Type()).Interface().(T)}
	for _, field := range reflect.VisibleFields(made.Type()) {
		if field.Type.Kind() != reflect.Pointer || strings.Contains("Bias LoRA Rotary Padding", field.Name) {
			continue
		}
		for _, pointer := range []reflect.Value{reflect.Zero(field.Type), reflect.New(field.Type.Elem())} {
			clone := reflect.New(made.Type())
			clone.Elem().Set(made)
			clone.Elem().FieldByIndex(field.Index).Set(pointer)
			broken = append(broken, clone.Interface().(T))
		}
	}
	return broken
}

func TestALayerThatWasNeverMadeFailsItsStep(t *testing.T) {
	d := kit.Parallel(t, 2)
	var cache *nn.KVCache
	layers, variables, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) map[string]sample {
		cache = nn.NewKVCache(b, "cache", 3, 2, 2, 4)
		all := samples(b)
		all["Embedding"] = sample{nn.NewEmbedding(b, "embedding", 4, 2), 2}
		return all
	})
	kit.OK(t, err)
	kit.Destroy(t, variables...)
	refused := func(layer nn.Layer, like sample) {
		t.Helper()
		kit.Refused(t, d, func(s *ops.Scope) { layer.Forward(s.In(ops.Training), like.input(s, tensor.Float32, 4)) }, "; make ")
	}
	for _, c := range layers {
		for _, layer := range unmade(c.layer) {
			refused(layer, c)
		}
	}
	refused(nn.Func(nil), layers["Dense"])
	refused(nn.Recompute(nil), layers["Dense"])
	lstm := layers["LSTM"].layer.(*nn.Recurrent)
	lstm.Cells[0].HiddenWeight = nil
	refused(lstm, layers["LSTM"])

	for _, c := range unmade(cache) {
		kit.Refused(t, d, c.Reset, "nn.NewKVCache")
		kit.Refused(t, d, func(s *ops.Scope) { c.Positions(s, 1) }, "nn.NewKVCache")
		kit.Refused(t, d, func(s *ops.Scope) {
			x := shardedZeros(s, tensor.Float32, 3, 1, 2, 4)
			c.Append(s, x, x)
		}, "nn.NewKVCache")
	}
}
