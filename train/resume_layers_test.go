package train_test

import (
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// rowReader takes the rows of images through recurrent layers, between frozen ones. Each part is wrapped.
func rowReader(wrap func(nn.Layer) nn.Layer) func(*nn.Builder) nn.Layer {
	return func(b *nn.Builder) nn.Layer {
		frozen := b.Frozen(tensor.BFloat16)
		rows := nn.Func(func(s *ops.Scope, images ops.Handle) ops.Handle { return ops.Mean(s, images, 2) })
		return nn.Sequential{
			wrap(nn.Sequential{normedConv(b, "stem", 3, 4, 3), nn.ReLU(), normedConv(frozen, "mix", 4, 4, 1), nn.ReLU6(), rows}),
			wrap(nn.Sequential{
				wrap(nn.NewLSTM(b, "lstm", 4, 3, nn.WithLayers(2), nn.WithBidirectional(), nn.WithLayerDropout(0.3))),
				nn.NewGRU(frozen, "gru", 6, 5), nn.GlobalMaxPool(),
			}),
			nn.NewDense(frozen, "out", 5, 10),
		}
	}
}

func TestRecomputedFrozenAndRecurrentLayersResumeToTheSameBits(t *testing.T) {
	kit.SkipIfShort(t)
	plain, recomputed := rowReader(func(layer nn.Layer) nn.Layer { return layer }), rowReader(nn.Recompute)
	trained := func(d customdevice.Device, define func(*nn.Builder) nn.Layer, steps int, eager bool, folder string) string {
		job := convnetJob(t, d, define, 10, 7, 3)
		job.Steps, job.Eager, job.MicroBatch = steps, eager, 4
		if folder != "" {
			job.Checkpoints = variable.NewCheckpoints(variable.Folder(folder))
		}
		return finished(t, job)
	}
	want, folder := trained(kit.Parallel(t, 4), plain, 4, true, ""), t.TempDir()
	trained(kit.Parallel(t, 4), recomputed, 1, false, folder)
	trained(kit.Over(t, wrapEvery(2, cpus(t, 4))...), recomputed, 2, true, folder)
	kit.Equal(t, inProcesses(t, []int{1, 3}, func(_ int, d customdevice.Device) string { return trained(d, recomputed, 4, false, folder) }), want)
}
