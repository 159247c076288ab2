package cpu_test

import (
	"context"
	"fmt"
	"iter"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

// sequences gives a batch of each length.
type sequences []int

func (lengths sequences) Epoch(_ context.Context, from dataset.Cursor) iter.Seq2[dataset.Batch, error] {
	const examples = 12
	return func(yield func(dataset.Batch, error) bool) {
		for i, length := range lengths {
			tokens := kit.Must(tensor.Zeros(tensor.Int32, examples, length))
			next := dataset.Cursor{Epoch: from.Epoch, Examples: (i + 1) * examples}
			if !yield(dataset.Batch{Fields: []*tensor.Tensor{tokens, tokens}, Next: next}, nil) {
				return
			}
		}
	}
}

func decoder(b *nn.Builder) nn.Layer {
	const vocabulary, features = 512, 64
	residual := func(layers ...nn.Layer) nn.Layer {
		return nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Add(s, x, nn.Sequential(layers).Forward(s, x)) })
	}
	model := nn.Sequential{nn.NewEmbedding(b, "tokens", vocabulary, features)}
	for i := range 2 {
		name := fmt.Sprint(i, ".")
		model = append(model,
			residual(nn.NewLayerNorm(b, name+"norm1", features), nn.NewCausalAttention(b, name+"attention", features, 4)),
			residual(nn.NewLayerNorm(b, name+"norm2", features),
				nn.NewDense(b, name+"up", features, 4*features), nn.GELU(), nn.NewDense(b, name+"down", 4*features, features)))
	}
	return append(model, nn.NewDense(b, "head", features, vocabulary))
}

// trainOn calls after at the end of each step.
func trainOn(t *testing.T, lengths sequences, eager bool, after func(cpu.MemoryStats)) {
	d := cpu.New(0)
	model, variables, err := nn.Build(t.Context(), d, 0, decoder)
	kit.OK(t, err)
	kit.Must(train.Fit(t.Context(), train.Job{
		Device: d, Data: lengths, Optimizer: kit.Must(train.NewAdamW(t.Context(), variables)), Epochs: 1, Eager: eager,
		Schedule: train.Constant(0.001),
		Loss: func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			return nn.CrossEntropy(s, model.Forward(s, fields[0]), fields[1])
		},
		AfterStep: func(train.Progress) error {
			after(d.Memory())
			return nil
		},
	}))
	kit.OK(t, d.Close())
}

func TestShorterSequencesNeedNoMoreMemoryThanTheLongest(t *testing.T) {
	for _, eager := range []bool{true, false} {
		t.Run(fmt.Sprint("eager=", eager), func(t *testing.T) {
			kit.Alone(t, func() {
				var held int64
				note := func(m cpu.MemoryStats) { held = max(held, m.InUse+m.Pooled) }
				growth := kit.Growth(func() { trainOn(t, sequences{256, 256, 256}, eager, note) })
				longest := held
				t.Logf("the longest take %d MiB", growth/mib)
				mixed := sequences{64, 100, 80, 140, 220, 256, 120, 180}
				// A trace describes its ops in about a mebibyte, whatever their size, and lets as much garbage pile up.
				kit.GrowsAtMost(t, growth+growth/10+3*mib*len(mixed), func() { trainOn(t, mixed, eager, note) })
				if held > longest+longest/10 {
					t.Errorf("the device held %d bytes, and %d for the longest", held, longest)
				}
			})
		})
	}
}
