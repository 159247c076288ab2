package tabular_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/tabular"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// An ending is where a job has come to.
type ending struct {
	Examples int
	Weights  []*tensor.Tensor
}

// fit trains on two replicas, in one process or two, for two epochs or up to a step. It resumes from the folder.
func fit(t *testing.T, processes, steps int, folder string, data func(process int, d customdevice.Device) dataset.Source) ending {
	endings := make([]ending, processes)
	synctest.Test(t, func(*testing.T) {
		ctx := context.Background()
		var running sync.WaitGroup
		for process, transport := range testutil.MemoryTransports(processes) {
			running.Go(func() {
				d := must(parallel.Join(ctx, transport, cpu.Devices(2/processes)))
				defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
				model, variables, err := nn.Build(ctx, d, 1, func(b *nn.Builder) nn.Layer { return nn.NewDense(b, "out", 1, 1) })
				job := train.Job{
					Data: data(process, d), Epochs: 2, Schedule: train.Constant(0.1), Variables: must(variables, err),
					Optimizer: must(train.NewSGD(ctx, variables)), Checkpoints: variable.NewCheckpoints(variable.Folder(folder)),
					Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
						target := ops.Sum(s, ops.Cast(s, in[1], tensor.Float32), 1)
						return nn.SquaredError(s, ops.Sum(s, model.Forward(s, in[0]), 1), target)
					},
					AfterStep: func(p train.Progress) error {
						if p.Steps == steps {
							return train.ErrStop
						}
						return nil
					},
				}
				endings[process].Examples = int(must(train.Fit(ctx, job)).Examples)
				for _, v := range variables {
					endings[process].Weights = append(endings[process].Weights, must(ops.Eval(ctx, nil, v.Read)))
				}
			})
		}
		running.Wait()
	})
	return endings[0]
}

func TestFitResumesAfterAnyStep(t *testing.T) {
	files := must(tabular.OpenCSV([]string{parts(t)}))
	encoder := must(tabular.Learn(t.Context(), files, tabular.Numbers("x").Standardize(), tabular.IDs("ids", 0).Split("|")))
	shuffled := func(files *tabular.Files, share dataset.Option) dataset.Source {
		return must(encoder.Stream(files, 4, dataset.WithShuffle(1), dataset.WithShuffleWindow(6), share))
	}
	partitioned := func(_ int, d customdevice.Device) dataset.Source {
		start, stop := customdevice.Span(d)
		return shuffled(files, dataset.WithPartition(start, stop, 2))
	}
	divided := func(process int, _ customdevice.Device) dataset.Source {
		return shuffled(must(files.Divide(process, 2)), dataset.WithLocalData())
	}
	alone, local := fit(t, 1, 0, t.TempDir(), partitioned), fit(t, 2, 0, t.TempDir(), divided)
	kit.Equal(t, []int{alone.Examples, local.Examples}, []int{50, 50})
	for step := 1; step < 10; step++ {
		folder := t.TempDir()
		fit(t, 1+step%2, step, folder, partitioned)
		kit.Equal(t, fit(t, 2-step%2, 0, folder, partitioned), alone)

		folder = t.TempDir()
		fit(t, 2, step, folder, divided)
		kit.Equal(t, fit(t, 2, 0, folder, divided), local)
	}
}
