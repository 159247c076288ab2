package nn_test

import (
	"math"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func newLlamaAttention(b *nn.Builder, name string) *nn.GroupedAttention {
	a := nn.NewGroupedAttention(b.WithBias(false), name, 8, 4, 2, 6)
	a.Causal, a.Rotary = true, nn.NewRotary(6, 10000)
	return a
}

func TestAttentionAgreesWithPyTorch(t *testing.T) {
	checkReferences(t, "testdata/attention.safetensors", func(b *nn.Builder, name string) function.Body {
		var attend func(s *ops.Scope, in []ops.Handle) ops.Handle
		switch name {
		case "padded":
			a := nn.NewAttention(b, name, 6, 2)
			attend = func(s *ops.Scope, in []ops.Handle) ops.Handle {
				return a.AttendWith(s, in[0], in[1], nn.WithPaddingMask(in[2]))
			}
		case "additive":
			a := nn.NewAttention(b.WithBias(false), name, 6, 2)
			attend = func(s *ops.Scope, in []ops.Handle) ops.Handle {
				return a.AttendWith(s, in[0], in[0], nn.WithMask(in[1]))
			}
		case "grouped":
			a := newLlamaAttention(b, name)
			attend = func(s *ops.Scope, in []ops.Handle) ops.Handle {
				return a.AttendWith(s, in[0], in[0], nn.WithPositions(in[1]))
			}
		case "hidden_rows":
			attend = func(s *ops.Scope, in []ops.Handle) ops.Handle {
				return ops.Attention(s, in[0], in[1], in[2], ops.WithMask(in[3]), ops.WithScale(0.7))
			}
		}
		return func(s *ops.Scope, in []ops.Handle) []ops.Handle { return []ops.Handle{attend(s, in)} }
	})
}

// randomBatch has the same values on any number of replicas.
func randomBatch(s *ops.Scope, shape ...int) ops.Handle {
	return ops.RandomNormal(s, parallel.Shard(s, kit.Must(tensor.Zeros(tensor.Float32, shape...))))
}

func gathered(t *testing.T, s *ops.Scope, x ops.Handle) *tensor.Tensor {
	t.Helper()
	value, err := parallel.AllGather(s, x).Read(t.Context())
	kit.OK(t, err)
	return value
}

func TestAQueryThatSeesNoKeyGivesZerosAndFiniteGradients(t *testing.T) {
	for _, d := range []customdevice.Device{kit.CPU(t, 0), decomposing(kit.CPU(t, 0))} {
		for _, mask := range []any{[][]bool{{true, true}, {false, false}}, [][]float32{{0, 0}, {float32(math.Inf(-1)), float32(math.Inf(-1))}}} {
			kit.Run(t, d, func(s *ops.Scope) {
				tape, x := autodiff.Record(s), randomBatch(s, 1, 2, 1, 3)
				y := ops.Attention(s, x, x, x, ops.WithMask(ops.Const(s, mask)))
				kit.Is(t, ops.Reshape(s, ops.Slice(s, y, 1, 1, 2), 3), []float32{0, 0, 0})
				kit.Is(t, ops.AllFinite(s, tape.Gradient(parallel.Sum(s, y), x)), true)
			}, ops.WithSeed(1, 0))
		}
	}
}

func TestDecodingWithACacheGivesTheWholeSequenceInOneTrace(t *testing.T) {
	const examples, length, capacity = 3, 7, 8
	present := [examples][capacity]bool{{true, true, true, true, true, true, true, true}, {2: true, true, true, true, true, true}, {1: true, 3: true, 6: true}}
	for _, d := range []customdevice.Device{kit.CPU(t, 0), kit.Parallel(t, 2), kit.Parallel(t, 4)} {
		a := build(t, d, func(b *nn.Builder) *nn.GroupedAttention { return newLlamaAttention(b, "a") })
		cache := build(t, d, func(b *nn.Builder) *nn.KVCache { return nn.NewKVCache(b, "c", examples, capacity, 2, 6) })
		traces := 0
		decode := function.New("decode", func(s *ops.Scope, in []ops.Handle) []ops.Handle {
			traces++
			return []ops.Handle{a.AttendWith(s, in[0], in[0], nn.WithCache(cache), nn.WithPaddingMask(in[1]))}
		})
		for round := range uint64(2) {
			for _, part := range [][2]int{{0, 3}, {3, 4}, {4, 5}, {5, 6}, {6, 7}} {
				kit.Run(t, d, func(s *ops.Scope) {
					x, mask := randomBatch(s, examples, length, 8), parallel.Shard(s, present)
					whole := a.AttendWith(s, x, x, nn.WithPaddingMask(ops.Slice(s, mask, 1, 0, length)))
					got := decode.Call(s, ops.Slice(s, x, 1, part[0], part[1]), mask)[0]
					kit.Equal(t, gathered(t, s, got), gathered(t, s, ops.Slice(s, whole, 1, part[0], part[1])), testutil.TensorsWithin(1e-5, 1e-6))
				}, ops.WithSeed(1, round))
			}
			kit.Refused(t, d, func(s *ops.Scope) {
				x := parallel.Shard(s, [examples][2][8]float32{})
				a.AttendWith(s, x, x, nn.WithCache(cache))
			}, "more than 8")
			kit.Run(t, d, cache.Reset)
		}
		kit.Equal(t, traces, 2)
	}
}

func TestAttentionDropsTheSameWeightsOnAnyReplicasAndInParts(t *testing.T) {
	const examples, length = 4, 40
	// With equal scores, and values that are the identity, the result is the weights.
	weights := func(s *ops.Scope, rows int) []float32 {
		zeros := parallel.Shard(s, kit.Must(tensor.Zeros(tensor.Float32, rows, length, 1, 1)))
		identity := ops.Equal(s, ops.Reshape(s, ops.Iota(s, length), length, 1, 1), ops.Iota(s, length))
		y := ops.Attention(s, zeros, zeros, ops.Add(s, zeros, ops.Cast(s, identity, tensor.Float32)), ops.WithDropout(0.75))
		return kit.Must(tensor.View[float32](gathered(t, s, ops.Round(s, ops.Scale(s, y, length)))))
	}
	var want []float32
	for _, d := range []customdevice.Device{kit.CPU(t, 0), kit.Parallel(t, 3), decomposing(kit.CPU(t, 0))} {
		kit.Run(t, d, func(s *ops.Scope) {
			if got := weights(s, examples); want == nil {
				want = got
			} else {
				kit.Equal(t, got, want)
			}
		}, ops.WithSeed(1, 0))
		kit.Run(t, d, func(s *ops.Scope) {
			kit.Equal(t, slices.Concat(weights(s.Part(0, 1), 1), weights(s.Part(1, examples), examples-1)), want)
		}, ops.WithSeed(1, 0))
	}
	rows := map[[length]float32]bool{}
	for row := range slices.Chunk(want, length) {
		rows[[length]float32(row)] = true
	}
	kit.Equal(t, len(rows), examples*length)
	kept := slices.DeleteFunc(want, func(x float32) bool { return x == 0 })
	if len(kept) < 1500 || len(kept) > 1700 || slices.Min(kept) != 4 || slices.Max(kept) != 4 {
		t.Errorf("%d of 6400 weights were kept, from %v to %v", len(kept), slices.Min(kept), slices.Max(kept))
	}
}

func TestMisusedAttentionSaysWhatIsWrong(t *testing.T) {
	d := kit.CPU(t, 0)
	a := build(t, d, func(b *nn.Builder) *nn.GroupedAttention { return newLlamaAttention(b, "a") })
	cache := build(t, d, func(b *nn.Builder) *nn.KVCache { return nn.NewKVCache(b, "c", 2, 4, 2, 6) })
	for words, option := range map[string]func(s *ops.Scope) nn.AttendOption{
		"[examples, 3 keys]":     func(s *ops.Scope) nn.AttendOption { return nn.WithPaddingMask(ops.Const(s, [1][2]bool{})) },
		"nn.WithMask":            func(s *ops.Scope) nn.AttendOption { return nn.WithPaddingMask(ops.Const(s, [][]float32{{0, 0, -1e9}})) },
		"is not negative":        func(s *ops.Scope) nn.AttendOption { return nn.WithPaddingMask(ops.Const(s, [][]int{{0, 0, -10000}})) },
		"[3] or [examples, 3]":   func(s *ops.Scope) nn.AttendOption { return nn.WithPositions(ops.Const(s, []int{5})) },
		"does not broadcast":     func(s *ops.Scope) nn.AttendOption { return nn.WithMask(ops.Const(s, [2][2]bool{})) },
		"cast it to bool":        func(s *ops.Scope) nn.AttendOption { return nn.WithMask(ops.Const(s, [3][3]int32{})) },
		"size it for this layer": func(*ops.Scope) nn.AttendOption { return nn.WithCache(cache) },
	} {
		kit.Refused(t, d, func(s *ops.Scope) {
			x := ops.Fill(s, tensor.Float32, 1, 1, 3, 8)
			a.AttendWith(s, x, x, option(s))
		}, words)
	}
	unturned, unbased := *a, *a
	unturned.Rotary, unbased.Rotary = nil, nn.NewRotary(6, 0)
	for words, attend := range map[string]func(s *ops.Scope, x ops.Handle){
		"only the new positions": func(s *ops.Scope, x ops.Handle) { a.AttendWith(s, ops.Slice(s, x, 1, 2, 3), x, nn.WithCache(cache)) },
		"has no Rotary":          func(s *ops.Scope, x ops.Handle) { unturned.AttendWith(s, x, x, nn.WithPositions(ops.Iota(s, 3))) },
		"positive base":          func(s *ops.Scope, x ops.Handle) { unbased.Forward(s, x) },
		"cast it to bool": func(s *ops.Scope, x ops.Handle) {
			a.AttendWith(s, x, x, nn.WithMask(ops.Const(s, [3][3]int32{})), nn.WithCache(cache))
		},
	} {
		kit.Refused(t, d, func(s *ops.Scope) { attend(s, ops.Fill(s, tensor.Float32, 1, 2, 3, 8)) }, words)
	}
}

func TestALayerThatWasNeverMadeIsRefused(t *testing.T) {
	for _, layer := range []nn.Layer{
		(*nn.Attention)(nil), (*nn.GroupedAttention)(nil), (*nn.Rotary)(nil), (*nn.LayerNorm)(nil), (*nn.RMSNorm)(nil), (*nn.Embedding)(nil),
	} {
		kit.Refused(t, kit.CPU(t, 0), func(s *ops.Scope) { layer.Forward(s, ops.Fill(s, tensor.Float32, 1, 2, 3, 8)) }, "is nil")
	}
}

func TestRotaryLeavesTheElementsAfterItsPairs(t *testing.T) {
	kit.Run(t, kit.CPU(t, 0), func(s *ops.Scope) {
		quarterTurns := nn.Rotary{Frequencies: []float64{math.Pi / 2}}
		x := ops.BroadcastTo(s, ops.Const(s, []float64{1, 2, 3}), 1, 3, 1, 3)
		kit.Is(t, ops.Reshape(s, quarterTurns.Forward(s, x), 3, 3), [][]float64{{1, 2, 3}, {-2, 1, 3}, {-1, -2, 3}})
	})
}

func TestHeadsThatCannotBeGroupedAreRefusedByBuild(t *testing.T) {
	for _, c := range [][3]int{{3, 2, 4}, {2, 0, 4}, {0, 1, 4}, {2, 1, 0}, {-2, -1, -4}} {
		_, _, err := nn.Build(t.Context(), kit.CPU(t, 0), 0, func(b *nn.Builder) nn.Layer {
			return nn.NewGroupedAttention(b, "a", 8, c[0], c[1], c[2])
		})
		kit.Error(t, err, tensor.InvalidArgument, `attention "a"`, "must divide")
	}
}
