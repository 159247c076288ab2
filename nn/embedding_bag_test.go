package nn_test

import (
	"math"
	"path"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

func TestBagsAgreeWithPyTorch(t *testing.T) {
	checkReferences(t, "testdata/bags.safetensors", func(b *nn.Builder, name string) function.Body {
		bag := nn.NewEmbeddingBag(b, name, 5, 3)
		bag.Mean = path.Base(name) == "mean"
		if path.Dir(name) != "full" {
			bag.Padding = new(0)
		}
		if name != "weighted" {
			return forward(bag)
		}
		return func(s *ops.Scope, in []ops.Handle) []ops.Handle {
			return []ops.Handle{bag.ForwardWeighted(s, in[0], in[1])}
		}
	})
}

func TestAWeightedMeanIgnoresWhateverLiesAtPadding(t *testing.T) {
	d, nan := kit.Parallel(t, 2), float32(math.NaN())
	bag := &nn.EmbeddingBag{Embedding: nn.Embedding{Weight: kit.Variable(t, d, "w", [][]float32{{2}, {10}, {nan}}), Padding: new(-1)}, Mean: true}
	kit.Run(t, d, func(s *ops.Scope) {
		ids, weights := parallel.Shard(s, [][]int{{0, 1, 2}, {2, 2, 2}, {0, 1, 2}}), parallel.Shard(s, [][]float32{{3, 1, nan}, {1, 1, 1}, {0, 0, 5}})
		tape := autodiff.Record(s)
		means := bag.ForwardWeighted(s, ids, weights)
		kit.Is(t, parallel.AllGather(s, means), [][]float32{{4}, {0}, {0}})
		kit.Is(t, tape.Gradient(parallel.Sum(s, means), bag.Weight), [][]float32{{0.75}, {0.25}, {0}})
	})
	for words, body := range map[string]func(*ops.Scope){
		"axis for the bag":     func(s *ops.Scope) { bag.Forward(s, ops.Const(s, []int{0})) },
		"a weight for each id": func(s *ops.Scope) { bag.ForwardWeighted(s, ops.Const(s, [][]int{{0}}), ops.Const(s, []float32{1})) },
		"integer indices":      func(s *ops.Scope) { bag.Forward(s, ops.Const(s, [][]float32{{0}})) },
		"out of range":         func(s *ops.Scope) { bag.Forward(s, ops.Const(s, [][]int{{3}})) },
	} {
		kit.Refused(t, d, body, words)
	}
}
