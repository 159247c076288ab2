package nn_test

import (
	"math"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A speaker is a language model of one attention layer.
type speaker struct {
	embedding *nn.Embedding
	attention *nn.GroupedAttention
	cache     *nn.KVCache // the last that decoder made
	traces    int
}

func newSpeaker(b *nn.Builder) *speaker {
	m := &speaker{embedding: nn.NewEmbedding(b, "embedding", 11, 8), attention: nn.NewGroupedAttention(b.WithBias(false), "attention", 8, 2, 1, 4)}
	m.attention.Causal, m.attention.Rotary, m.attention.Dropout = true, nn.NewRotary(4, 10), 0.5
	return m
}

func (m *speaker) logits(s *ops.Scope, tokens ops.Handle, cache *nn.KVCache) ops.Handle {
	x := ops.Scale(s, m.embedding.Forward(s, tokens), 4)
	return m.attention.AttendWith(s, x, x, nn.WithCache(cache))
}

func (m *speaker) decoder(b *nn.Builder, positions int) nn.Func {
	m.cache = nn.NewKVCache(b, "cache", 1, positions, 1, 4)
	return func(s *ops.Scope, tokens ops.Handle) ops.Handle {
		m.traces++
		return m.logits(s, tokens, m.cache)
	}
}

func TestGenerateGivesTheTokensOfWholePassesInTwoTraces(t *testing.T) {
	prompt, plain := []int64{3, 9, 1}, kit.CPU(t, 0)
	whole, reference := slices.Clone(prompt), build(t, plain, newSpeaker)
	for range 8 {
		likeliest := kit.Must(ops.Eval(t.Context(), plain, func(s *ops.Scope) ops.Handle {
			return ops.ArgMax(s, reference.logits(s.In(ops.Inference), ops.Const(s, [][]int64{whole}), nil), -1)
		}))
		whole = append(whole, kit.Must(tensor.View[int64](likeliest))[len(whole)-1])
	}
	want := whole[len(prompt):]
	for _, d := range []customdevice.Device{plain, kit.Parallel(t, 3)} {
		m := build(t, d, newSpeaker)
		kit.Equal(t, kit.Must(nn.Generate(t.Context(), d, prompt, len(want), m.decoder)), want)
		kit.Equal(t, m.traces, 2)
		_, err := ops.Eval(t.Context(), d, m.cache.Length.Read)
		kit.Error(t, err, tensor.FailedPrecondition, "destroyed")

		other := slices.IndexFunc(want, func(token int64) bool { return token != want[0] })
		kit.Equal(t, kit.Must(nn.Generate(t.Context(), d, prompt, len(want), m.decoder, nn.WithStopTokens(-1, want[other]))), want[:other+1])
		kit.Equal(t, kit.Must(nn.Generate(t.Context(), d, prompt, 0, m.decoder)), []int64{})
	}
}

func TestSamplingFollowsItsSeedAndTemperatureOnAnyDevice(t *testing.T) {
	sample := func(d customdevice.Device, temperature float64, seed uint64) []int64 {
		return kit.Must(nn.Generate(t.Context(), d, []int64{1}, 12, build(t, d, newSpeaker).decoder, nn.WithSampling(temperature, seed)))
	}
	d := kit.CPU(t, 0)
	first := sample(d, 2, 1)
	kit.Equal(t, sample(kit.Parallel(t, 2), 2, 1), first)
	kit.Equal(t, slices.Equal(sample(d, 2, 2), first), false)
	kit.Equal(t, sample(d, 1e-6, 1), sample(d, 0, 2))
	kit.Equal(t, sample(d, 1e-39, 1), sample(d, 0, 2))
}

func TestGenerateRefusesBadInput(t *testing.T) {
	d := kit.CPU(t, 0)
	m := build(t, d, newSpeaker)
	refused := func(words string, prompt []int64, count int, decoder func(*nn.Builder, int) nn.Func, options ...nn.GenerateOption) {
		t.Helper()
		_, err := nn.Generate(t.Context(), d, prompt, count, decoder, options...)
		kit.Error(t, err, tensor.InvalidArgument, words)
	}
	giving := func(value float64, shape ...int) func(*nn.Builder, int) nn.Func {
		return func(*nn.Builder, int) nn.Func {
			return func(s *ops.Scope, _ ops.Handle) ops.Handle { return ops.Fill(s, tensor.Float32, value, shape...) }
		}
	}
	one := []int64{1}
	refused("prompt", nil, 1, m.decoder)
	refused("11", []int64{11}, 1, m.decoder)
	refused("-1 tokens", one, -1, m.decoder)
	refused("tokens", one, math.MaxInt, m.decoder)
	refused("temperature", one, 1, m.decoder, nn.WithSampling(math.NaN(), 0))
	refused("decoder", one, 1, nil)
	refused("no function", one, 1, func(*nn.Builder, int) nn.Func { return nil })
	refused("[1, positions, vocabulary]", one, 1, giving(0, 1, 5))
	refused("2 sequences", one, 1, giving(0, 2, 1, 5))
	for _, broken := range []float64{math.NaN(), math.Inf(-1)} {
		refused("finite", one, 1, giving(broken, 1, 1, 5))
		refused("finite", one, 1, giving(broken, 1, 1, 5), nn.WithSampling(1, 0))
	}
}
