package nn_test

import (
	"math"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func TestWeightedCrossEntropyAgreesWithPyTorch(t *testing.T) {
	checkReferences(t, "testdata/losses.safetensors", func(b *nn.Builder, name string) function.Body {
		classes := b.State(name+".classes", nil, tensor.Float32, 4)
		crossEntropy := nn.WeightedCrossEntropy
		if strings.HasPrefix(name, "linear") {
			head := b.Parameter(name+".head.weight", nil, 4, 4)
			crossEntropy = func(s *ops.Scope, x, labels ops.Handle, options ...nn.CrossEntropyOption) nn.Weighted {
				return nn.WeightedLinearCrossEntropy(s, x, head.Read(s), labels, options...)
			}
		}
		return func(s *ops.Scope, in []ops.Handle) []ops.Handle {
			known := map[string]nn.CrossEntropyOption{
				"two": nn.WithIgnoredLabel(2), "smooth": nn.WithLabelSmoothing(0.2),
				"classes": nn.WithClassWeights(classes.Read(s)), "examples": nn.WithExampleWeights(in[2]),
			}
			var options []nn.CrossEntropyOption
			for word := range strings.SplitSeq(name, "_") {
				options = append(options, known[word])
			}
			loss := crossEntropy(s, in[0], in[1], options...)
			return []ops.Handle{loss.Terms(), ops.BroadcastLike(s, loss.Mean(s), in[2])}
		}
	})
}

// meanAndGradient checks the mean of a loss of sharded predictions, and their gradient.
func meanAndGradient(t *testing.T, predictions any, mean float32, gradient any, loss func(*ops.Scope, ops.Handle) nn.Weighted) {
	t.Helper()
	kit.Run(t, kit.Parallel(t, 3), func(s *ops.Scope) {
		x, tape := parallel.Shard(s, predictions), autodiff.Record(s)
		got := loss(s, x).Mean(s)
		kit.Is(t, parallel.AllGather(s, autodiff.Gradients(tape, got, x)[0]), gradient)
		kit.Is(t, got, mean)
	})
}

func TestWhatHasNoWeightDoesNoHarm(t *testing.T) {
	nan, inf := float32(math.NaN()), float32(math.Inf(1))
	logits, gradient := [][]float32{{1, 1}, {nan, inf}}, [][]float32{{-0.5, 0.5}, {0, 0}}
	crossEntropy := func(targets any, options ...nn.CrossEntropyOption) func(*ops.Scope, ops.Handle) nn.Weighted {
		return func(s *ops.Scope, x ops.Handle) nn.Weighted {
			return nn.WeightedCrossEntropy(s, x, parallel.Shard(s, targets), options...)
		}
	}
	meanAndGradient(t, logits, math.Ln2, gradient, crossEntropy([]int8{0, nn.IgnoredLabel}))
	meanAndGradient(t, logits, math.Ln2, gradient, crossEntropy([]uint8{0, 255}, nn.WithIgnoredLabel(255)))
	meanAndGradient(t, logits, math.Ln2, [][]float32{{-0.25, 0.25}, {0, 0}}, crossEntropy([]int{0, nn.IgnoredLabel}, nn.WithLabelSmoothing(0.5)))
	meanAndGradient(t, logits, math.Ln2, gradient, func(s *ops.Scope, x ops.Handle) nn.Weighted {
		return crossEntropy([]int{0, 1}, nn.WithClassWeights(ops.Const(s, []float64{3, 0})))(s, x)
	})
	for _, targets := range []any{[]int{0, 99}, [][]float32{{1, 0}, {nan, nan}}} {
		meanAndGradient(t, logits, math.Ln2, gradient, func(s *ops.Scope, x ops.Handle) nn.Weighted {
			return crossEntropy(targets, nn.WithExampleWeights(parallel.Shard(s, []bool{true, false})))(s, x)
		})
	}
	meanAndGradient(t, [][]float32{{1, 1, -inf}}, math.Ln2, [][]float32{{-0.5, 0.5, 0}}, crossEntropy([][]float32{{1, 0, 0}}))
	meanAndGradient(t, logits, math.Ln2, gradient, func(s *ops.Scope, x ops.Handle) nn.Weighted {
		return nn.WeightedLinearCrossEntropy(s, x, ops.Const(s, [][]float32{{1, 0}, {0, 1}}), parallel.Shard(s, []int{0, nn.IgnoredLabel}))
	})
	meanAndGradient(t, logits, 0, [2][2]float32{}, crossEntropy([]int{nn.IgnoredLabel, nn.IgnoredLabel}))

	meanAndGradient(t, []float32{3, inf, 1, 2}, 1.75, []float32{1, 0, 0, 1.5}, func(s *ops.Scope, x ops.Handle) nn.Weighted {
		return nn.Masked(s, nn.SquaredError, x, parallel.Shard(s, []float32{1, 1, nan, 1}), parallel.Shard(s, []int{1, 0, 0, 3}))
	})
	meanAndGradient(t, [][]float32{{2, 4}, {nan, inf}}, 3, [][]float32{{0.5, 0.5}, {0, 0}}, func(s *ops.Scope, x ops.Handle) nn.Weighted {
		return nn.Weigh(s, x, parallel.Shard(s, []float32{0.25, 0}))
	})
}

func TestAddedValuesTakeTheLosssWeights(t *testing.T) {
	meanAndGradient(t, []float32{4, 8, 16}, 2*7+10, []float32{0.5, 1.5, 0}, func(s *ops.Scope, x ops.Handle) nn.Weighted {
		return nn.Weigh(s, x, parallel.Shard(s, []int{1, 3, 0})).Add(s, x).Add(s, ops.Const(s, 10))
	})
}

func TestWeightsHaveNoGradient(t *testing.T) {
	meanAndGradient(t, []float32{1, 3}, 2.5, []float32{0.25, 0.75}, func(s *ops.Scope, x ops.Handle) nn.Weighted { return nn.Weigh(s, x, x) })
}

func TestMistakesInWeightsAreExplained(t *testing.T) {
	d := kit.Parallel(t, 2)
	refused := func(targets any, words string, option func(*ops.Scope) nn.CrossEntropyOption) {
		t.Helper()
		kit.Refused(t, d, func(s *ops.Scope) {
			nn.WeightedCrossEntropy(s, parallel.Shard(s, [3][2]float32{}), parallel.Shard(s, targets), option(s)).Mean(s)
		}, words)
	}
	given := func(option nn.CrossEntropyOption) func(*ops.Scope) nn.CrossEntropyOption {
		return func(*ops.Scope) nn.CrossEntropyOption { return option }
	}
	of := func(option func(ops.Handle) nn.CrossEntropyOption, weights any) func(*ops.Scope) nn.CrossEntropyOption {
		return func(s *ops.Scope) nn.CrossEntropyOption { return option(ops.Const(s, weights)) }
	}
	labels := []int{0, 1, 0}
	refused([]int{0, -1, 0}, "-1", given(nil))
	refused([]float32{0, 1, 0}, "or probabilities", given(nil))
	refused([3][2]int{}, "need integer labels", given(nil))
	refused([3][2]float32{}, "WithExampleWeights", given(nn.WithIgnoredLabel(0)))
	refused(labels, "from 0 to 1", given(nn.WithLabelSmoothing(math.NaN())))
	refused(labels, "the handle is zero", given(nn.WithClassWeights(ops.Handle{})))
	refused(labels, "the handle is zero", given(nn.WithExampleWeights(ops.Handle{})))
	refused(labels, "each of the 2 classes", of(nn.WithClassWeights, []float32{1, 2, 3}))
	refused(labels, "negative", of(nn.WithClassWeights, []float32{1, -2}))
	refused(labels, "negative or NaN", of(nn.WithExampleWeights, math.NaN()))
	refused(labels, "shard them", of(nn.WithExampleWeights, []float32{1, 1, 1}))
	kit.Refused(t, d, func(s *ops.Scope) {
		nn.WeightedLinearCrossEntropy(s, parallel.Shard(s, [3][2]float32{}), ops.Const(s, [2]float32{}), parallel.Shard(s, labels))
	}, "[classes, features]")
	kit.Refused(t, d, func(s *ops.Scope) { nn.Weighted{}.Mean(s) }, "the handle is zero")
	kit.Refused(t, d, func(s *ops.Scope) { nn.Masked(s, nil, ops.Handle{}, ops.Handle{}, ops.Handle{}) }, "the loss is nil")
}
