package tensorboard_test

import (
	"context"
	"log/slog"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/train/tensorboard"
	"github.com/lockstep/lockstep/variable"
)

var quiet = slog.New(slog.DiscardHandler)

// newJob has three steps an epoch. It validates on other labels than it learns, and so never improves for long.
func newJob(ctx context.Context, d customdevice.Device, folder string) (train.Job, error) {
	model, parameters, err := nn.Build(ctx, d, 1, func(b *nn.Builder) nn.Layer { return nn.NewDense(b, "out", 2, 3) })
	if err != nil {
		return train.Job{}, err
	}
	start, stop := customdevice.Span(d)
	data := func(shift int) dataset.Source {
		inputs, labels := make([][2]float32, 12), make([]int, 12)
		for i := range inputs {
			sin, cos := math.Sincos(float64(i%3) * 2)
			inputs[i], labels[i] = [2]float32{float32(sin), float32(cos)}, (i+shift)%3
		}
		return kit.Must(dataset.NewTable([]any{inputs, labels}, 5, dataset.WithPartition(start, stop, customdevice.Replicas(d))))
	}
	optimizer, err := train.NewAdagrad(ctx, parameters)
	return train.Job{
		Data: data(0), Validation: train.Validation{Data: data(1), Every: 2},
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			losses := ops.CrossEntropy(s, model.Forward(s, in[0]), in[1])
			train.Report(s, "square", ops.Mul(s, losses, losses))
			return losses
		},
		Optimizer: optimizer, Schedule: train.Cosine(0.5, 30), Epochs: 10, Logger: quiet,
		Monitors: []train.Monitor{tensorboard.Curves(folder)},
	}, err
}

func steps(points []point) (all []int) {
	for _, p := range points {
		all = append(all, p.Step)
	}
	return all
}

func TestAFinishedJobCanBeRunAgainAndMadeLonger(t *testing.T) {
	fit := func(folder string, steps int) curves {
		job := kit.Must(newJob(t.Context(), kit.Parallel(t, 2), folder))
		job.Steps, job.Checkpoints = steps, variable.NewCheckpoints(variable.Folder(filepath.Join(folder, "checkpoints")))
		kit.Must(train.Fit(t.Context(), job))
		kit.Destroy(t, slices.Concat(job.Optimizer.Parameters(), job.Optimizer.State())...)
		return read(t, folder).withoutSpeed()
	}
	folder := t.TempDir()
	first := fit(folder, 3)
	kit.Equal(t, slices.Sorted(maps.Keys(first)), []string{"train/learning_rate", "train/loss", "train/metrics/square", "validation/loss", "validation/metrics/square"})
	kit.Equal(t, steps(first["train/loss"]), []int{1, 2, 3})
	kit.Equal(t, steps(first["validation/loss"]), []int{2, 3})
	kit.Equal(t, fit(folder, 3), first)
	kit.Equal(t, fit(folder, 7), fit(t.TempDir(), 7))
}

var simulationsBegin = time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC)

func TestCurvesSurviveFaults(t *testing.T) {
	root, folder := t.TempDir(), "" // the folder is the first rank's, and lasts for the attempts of one seed
	program := func(ctx context.Context, rank *testutil.Rank) (curves, error) {
		name := ""
		if rank.Index() == 0 {
			if time.Since(simulationsBegin) < time.Second { // the launcher waits that long before a second attempt
				folder = kit.Must(os.MkdirTemp(root, "")) //nolint:usetesting // the test's methods are not for a simulation
			}
			name = folder
		}
		waiting := parallel.WithCollectives(collective.WithStallWarning(time.Minute, quiet))
		d, err := parallel.Join(ctx, rank.Transport(), []customdevice.Device{rank.Device(cpu.New(0))}, waiting)
		if err != nil {
			return nil, err
		}
		defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
		job, err := newJob(ctx, d, name)
		if err != nil {
			return nil, err
		}
		job.Validation.Patience, job.Validation.KeepBest, job.MaxGradientNorm = 3, true, 1
		job.Checkpoints, job.CheckpointEvery = variable.NewCheckpoints(rank.Store(), variable.WithLogger(quiet)), 3
		p, err := train.Fit(ctx, job)
		if err != nil || rank.Index() > 0 {
			return nil, err
		}
		found := read(t, name).withoutSpeed()
		kit.Equal(t, p.OutOfPatience, true)
		kit.Equal(t, steps(found["train/gradient_norm"]), []int{1, 2, 3, 4, 5, 6, 7, 8})
		kit.Equal(t, steps(found["validation/loss"]), []int{2, 4, 6, 8})
		return found, nil
	}
	kit.OK(t, testutil.CheckRecovery(t, testutil.Cluster{Ranks: 2}, program, testutil.WithSeeds(kit.Size(30, 6))))
}
