package nn_test

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/function"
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

// samples makes one of each layer that has parameters and takes floats, under its name.
func samples(b *nn.Builder) map[string]sample {
	return map[string]sample{
		"Dense":            {nn.NewDense(b, "dense", 4, 2), 2},
		"Conv1D":           {nn.NewConv1D(b, "conv1", 4, 2, 1, ops.WithGroups(2)), 3},
		"Conv2D":           {nn.NewConv2D(b, "conv2", 4, 2, 1, ops.WithDilation(2)), 4},
		"ConvTranspose1D":  {nn.NewConvTranspose1D(b, "up1", 4, 2, 1), 3},
		"ConvTranspose2D":  {nn.NewConvTranspose2D(b, "up2", 4, 2, 1, ops.WithGroups(2)), 4},
		"LayerNorm":        {nn.NewLayerNorm(b, "layer", 4), 2},
		"RMSNorm":          {nn.NewRMSNorm(b, "rms", 4, 1e-5), 2},
		"GroupNorm":        {nn.NewGroupNorm(b, "group", 2, 4), 3},
		"BatchNorm":        {nn.NewBatchNorm(b, "batch", 4), 2},
		"Attention":        {nn.NewAttention(b, "attention", 4, 2), 3},
		"GroupedAttention": {nn.NewGroupedAttention(b, "grouped", 4, 2, 1, 2), 3},
		"LSTM":             {nn.NewLSTM(b, "lstm", 4, 2), 3},
		"GRU":              {nn.NewGRU(b, "gru", 4, 2), 3},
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
	layers, variables, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) map[string]sample { return samples(b.WithBias(false)) })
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
		if field.Type.Kind() != reflect.Pointer || slices.Contains([]string{"Bias", "LoRA", "Rotary", "Padding"}, field.Name) {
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

func TestAWrongInputIsRefusedInTheTermsOfItsLayer(t *testing.T) {
	d := kit.Parallel(t, 2)
	layers, variables, err := nn.Build(t.Context(), d, 0, samples)
	kit.OK(t, err)
	kit.Destroy(t, variables...)
	for name, c := range layers {
		refused := func(dtype tensor.DType, features int, words ...string) {
			t.Helper()
			kit.Refused(t, d, func(s *ops.Scope) { c.layer.Forward(s.In(ops.Training), c.input(s, dtype, features)) },
				append(words, strings.TrimPrefix(name, "Grouped")+" on ", "weight")...)
		}
		refused(tensor.Float32, 6, " 4 ", ",6]", "resize the layer")
		refused(tensor.Uint8, 4, "takes float32", "ops.Cast")
	}
}

func TestLikelyMistakesAreToldWithTheirRemedy(t *testing.T) {
	d := kit.Parallel(t, 2)
	type model struct {
		layers    map[string]sample
		embedding *nn.Embedding
		cache     *nn.KVCache
	}
	m, variables, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) model {
		return model{samples(b), nn.NewEmbedding(b, "tokens", 300, 2), nn.NewKVCache(b, "cache", 3, 5, 1, 2)}
	})
	kit.OK(t, err)
	kit.Destroy(t, variables...)
	zeros := func(s *ops.Scope, shape ...int) ops.Handle { return shardedZeros(s, tensor.Float32, shape...) }
	attend := func(s *ops.Scope, positions int, options ...nn.AttendOption) {
		x := zeros(s, 3, positions, 4)
		m.layers["GroupedAttention"].layer.(*nn.GroupedAttention).AttendWith(s, x, x, options...)
	}
	run := func(s *ops.Scope, kind string, mask ops.Handle, first ...nn.RecurrentState) {
		m.layers[kind].layer.(*nn.Recurrent).Run(s, zeros(s, 3, 5, 4), mask, first)
	}
	ones := func(s *ops.Scope, dtype tensor.DType, shape ...int) ops.Handle {
		return ops.Fill(s, dtype, 1, shape...)
	}
	lookUp := function.New("look up", func(s *ops.Scope, args []ops.Handle) []ops.Handle {
		return []ops.Handle{m.embedding.Forward(s, args[0])}
	})
	for words, mistake := range map[string]func(*ops.Scope){
		"Conv2D on |reshape it to [examples, height, width, channels]": func(s *ops.Scope) { m.layers["Conv2D"].layer.Forward(s, zeros(s, 3, 2, 4)) },
		"Conv2D on |a window of [5 5]|pad more": func(s *ops.Scope) {
			ops.Conv2D(s, zeros(s, 3, 4, 4, 1), ones(s, tensor.Float32, 1, 1, 3, 3), ops.WithDilation(2))
		},
		"Conv1D on |a window of 3 does not fit sequences|pad more": func(s *ops.Scope) { ops.Conv1D(s, zeros(s, 3, 2, 1), ones(s, tensor.Float32, 1, 1, 3)) },
		"Conv1D on |stride is 0": func(s *ops.Scope) {
			ops.Conv1D(s, zeros(s, 3, 4, 1), ones(s, tensor.Float32, 1, 1, 3), ops.WithStride(0))
		},
		"ChannelsFirst on |ops.Transpose":           func(s *ops.Scope) { nn.ChannelsFirst().Forward(s, zeros(s, 3, 2, 4)) },
		"Embedding on |integer indices":             func(s *ops.Scope) { m.embedding.Forward(s, zeros(s, 3)) },
		"index 300|below 300|an embedding's tokens": func(s *ops.Scope) { m.embedding.Forward(s, parallel.Shard(s, []int32{299, 300})) },
		"index -1|below 300|their padding":          func(s *ops.Scope) { lookUp.Call(s, parallel.Shard(s, []int8{-1, 0})) },
		"a class from 0 to 3, or the ignored -100|nn.WithIgnoredLabel": func(s *ops.Scope) {
			nn.WeightedCrossEntropy(s, zeros(s, 2, 4), parallel.Shard(s, []int32{-100, -1}), nn.WithClassWeights(ones(s, tensor.Float32, 4)))
		},
		"Attention on |2 heads, 3 queries, 3 keys]|nn.WithPaddingMask": func(s *ops.Scope) {
			attend(s, 3, nn.WithMask(ones(s, tensor.Bool, 4, 4)), nn.WithPaddingMask(zeros(s, 3, 3)))
		},
		"Attention on |3 queries, 5 places of the cache]": func(s *ops.Scope) { attend(s, 3, nn.WithMask(ones(s, tensor.Bool, 3, 3)), nn.WithCache(m.cache)) },
		"the padding mask|sharded like the input":         func(s *ops.Scope) { attend(s, 4, nn.WithPaddingMask(ones(s, tensor.Bool, 3, 4))) },
		"the mask is int32|cast it to bool": func(s *ops.Scope) {
			attend(s, 3, nn.WithMask(ones(s, tensor.Int32, 3, 3)), nn.WithPaddingMask(zeros(s, 3, 3)))
		},
		"the cache has room|more than 5, or Reset it":          func(s *ops.Scope) { attend(s, 6, nn.WithCache(m.cache)) },
		"LSTM on |first state 0|[examples, 2 hidden features]": func(s *ops.Scope) { run(s, "LSTM", ops.Handle{}, nn.RecurrentState{Cell: zeros(s, 3, 4)}) },
		"GRU on |first state 0|sharded like the input": func(s *ops.Scope) {
			run(s, "GRU", ops.Handle{}, nn.RecurrentState{Hidden: ones(s, tensor.Float32, 3, 2)})
		},
		"the input's 5 positions|cut the lengths": func(s *ops.Scope) { run(s, "GRU", parallel.Shard(s, []int32{0, 5, 6})) },
	} {
		kit.Refused(t, d, mistake, strings.Split(words, "|")...)
	}
	for words, define := range map[string]func(*nn.Builder) any{
		`2 groups of "up"|4 inputs and its 3 outputs|choose`: func(b *nn.Builder) any { return nn.NewConvTranspose2D(b, "up", 4, 3, 1, ops.WithGroups(2)) },
		`3 groups of "norm"|4 channels|choose`:               func(b *nn.Builder) any { return nn.NewGroupNorm(b, "norm", 3, 4) },
		`cache "c"|-5 positions`:                             func(b *nn.Builder) any { return nn.NewKVCache(b, "c", 1, -5, 1, 1) },
	} {
		_, _, err := nn.Build(t.Context(), d, 0, define)
		kit.Error(t, err, tensor.InvalidArgument, strings.Split(words, "|")...)
	}
}
