package nn_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/train"
)

// newEncoder returns the losses of a BERT classifier, for a batch of tokens, their mask and labels.
func newEncoder(b *nn.Builder) func(s *ops.Scope, fields []ops.Handle) ops.Handle {
	const vocabulary, width, hidden, heads, classes = 8192, 256, 1024, 4, 10
	type block struct {
		attention   *nn.GroupedAttention
		network     nn.Layer
		first, last *nn.LayerNorm
	}
	words, positions := nn.NewEmbedding(b, "words", vocabulary, width), nn.NewEmbedding(b, "positions", 512, width)
	segments, norm := nn.NewEmbedding(b, "segments", 2, width), nn.NewLayerNorm(b, "norm", width)
	var blocks []block
	for i := range 4 {
		name := fmt.Sprint(i, ".")
		blocks = append(blocks, block{
			attention: nn.NewGroupedAttention(b, name+"attention", width, heads, heads, width/heads),
			network:   nn.Sequential{nn.NewDense(b, name+"up", width, hidden), nn.GELU(), nn.NewDense(b, name+"down", hidden, width)},
			first:     nn.NewLayerNorm(b, name+"first", width),
			last:      nn.NewLayerNorm(b, name+"last", width),
		})
	}
	head := nn.Sequential{nn.NewDense(b, "pooler", width, width), nn.Tanh(), nn.NewDense(b, "classifier", width, classes)}
	return func(s *ops.Scope, fields []ops.Handle) ops.Handle {
		tokens, mask, labels := fields[0], fields[1], fields[2]
		x := ops.Add(s, words.Forward(s, tokens), segments.Forward(s, ops.FillLike(s, tokens, 0)))
		x = norm.Forward(s, ops.Add(s, x, ops.Slice(s, positions.Weight.Read(s), 0, 0, tokens.Dim(1))))
		for _, layer := range blocks {
			x = layer.first.Forward(s, ops.Add(s, x, layer.attention.AttendWith(s, x, x, nn.WithPaddingMask(mask))))
			x = layer.last.Forward(s, ops.Add(s, x, layer.network.Forward(s, x)))
		}
		return ops.CrossEntropy(s, head.Forward(s, ops.Reshape(s, ops.Slice(s, x, 1, 0, 1), -1, width)), labels)
	}
}

// BenchmarkEncoder trains the model "encoder" of the peers' benchmarks.
func BenchmarkEncoder(b *testing.B) {
	const batch, length = 16, 128
	losses, variables, err := nn.Build(b.Context(), kit.Parallel(b, 2), 1, newEncoder)
	kit.OK(b, err)
	optimizer := kit.Must(train.NewAdam(b.Context(), variables))
	kit.Destroy(b, append(variables, optimizer.State()...)...)
	source := rand.New(rand.NewPCG(1, 2))
	tokens, mask, labels := make([][length]int32, 4*batch), make([][length]bool, 4*batch), make([]int32, 4*batch)
	for i := range labels {
		labels[i] = source.Int32N(10)
		words := 16 + source.IntN(length-15)
		for j := range length {
			tokens[i][j], mask[i][j] = 1+source.Int32N(8191), j < words
		}
	}
	data := kit.Must(dataset.NewTable([]any{tokens, mask, labels}, batch))
	kit.ReportExamplesPerSecond(b, train.Job{Data: data, Loss: losses, Optimizer: optimizer, Schedule: train.Constant(1e-3)}, batch)
}
