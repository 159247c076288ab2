package remote_test

import (
	"context"
	"io"
	"log/slog"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// counting returns a job whose steps add the replicas' rows to a variable. It kills a worker after the third.
func counting(t *testing.T, victim *process, d device, options ...variable.Option) (train.Job, *variable.Variable, *strings.Builder) {
	w, seen, log := kit.Variable(t, d, "w", float32(1)), kit.Variable(t, d, "seen", float32(0), options...), &strings.Builder{}
	return train.Job{
		Device: d, Data: kit.Must(dataset.NewTable([]any{[]float32{1, 2, 3, 4}}, 2)), Steps: 6, Schedule: train.Constant(0.1),
		Optimizer: kit.Must(train.NewSGD(t.Context(), []*variable.Variable{w})), Variables: []*variable.Variable{seen},
		Logger: slog.New(slog.NewTextHandler(log, nil)),
		Loss: func(s scope, in []ops.Handle) ops.Handle {
			if options == nil {
				seen.AssignAdd(s, parallel.Sum(s, in[0]))
			} else {
				seen.AssignAdd(s, ops.Sum(s, in[0]))
			}
			return ops.Mul(s, in[0], w.Read(s))
		},
		AfterStep: func(p train.Progress) error {
			if p.Steps == 3 {
				victim.kill()
			}
			return nil
		},
	}, seen, log
}

func TestMirroredStateSurvivesItsFirstWorker(t *testing.T) {
	t.Parallel()
	cluster, workers := processes(t, 2)
	job, seen, log := counting(t, workers[0], kit.Over(t, cluster.Replicas(2)...))
	kit.Must(train.Fit(t.Context(), job))
	kit.Run(t, job.Device, func(s scope) { kit.Parts[float32](t, s, seen.Read(s), 30, 30) })
	kit.Equal(t, strings.Count(log.String(), "moved a replica"), 1)
}

func TestWorkersThatAreRestartedOnTheirPortsAreUsedAgain(t *testing.T) {
	t.Parallel()
	cluster, workers := processes(t, 2)
	job, seen, _ := counting(t, nil, kit.Over(t, cluster.Replicas(2)...))
	job.AfterStep = func(p train.Progress) error {
		if p.Steps < 5 {
			victim := p.Steps % 2
			workers[victim].kill()
			workers[victim] = start(t, workers[victim].address)
		}
		return nil
	}
	kit.Must(train.Fit(t.Context(), job))
	kit.Run(t, job.Device, func(s scope) { kit.Parts[float32](t, s, seen.Read(s), 30, 30) })
}

func TestLostPerDeviceStateComesBackFromTheLastCheckpoint(t *testing.T) {
	t.Parallel()
	cluster, workers := processes(t, 2)
	job, seen, log := counting(t, workers[1], kit.Over(t, cluster.Replicas(2)...), variable.WithValuePerDevice())
	job.Checkpoints, job.CheckpointEvery = variable.NewCheckpoints(variable.Folder(t.TempDir())), 2
	kit.Equal(t, kit.Must(train.Fit(t.Context(), job)).Examples, 12)
	kit.Run(t, job.Device, func(s scope) { kit.Parts[float32](t, s, seen.Read(s), 12, 18) })
	kit.Equal(t, strings.Count(log.String(), `msg="went back to the last checkpoint" step=2`), 1)
}

func TestLostPerDeviceStateWithNoCheckpointEndsTheJob(t *testing.T) {
	t.Parallel()
	cluster, workers := processes(t, 2)
	job, _, _ := counting(t, workers[1], kit.Over(t, cluster.Replicas(2)...), variable.WithValuePerDevice())
	_, err := train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.DataLoss, `"seen"`, "set Checkpoints")
}

// A hookedStore does something whenever a checkpoint is read.
type hookedStore struct {
	variable.Store
	hook func()
}

func (h hookedStore) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	h.hook()
	return h.Store.Open(ctx, name)
}

func TestASecondLossWhileRestoringAndOneBeforeTheLastSaveAreSurvived(t *testing.T) {
	t.Parallel()
	cluster, workers := processes(t, 3)
	job, seen, _ := counting(t, workers[1], kit.Over(t, cluster.Replicas(3)...), variable.WithValuePerDevice())
	job.Checkpoints, job.CheckpointEvery, job.Steps = variable.NewCheckpoints(hookedStore{variable.Folder(t.TempDir()), workers[2].kill}), 2, 3
	kit.Must(train.Fit(t.Context(), job))
	kit.Run(t, job.Device, func(s scope) { kit.Parts[float32](t, s, seen.Read(s), 5, 8, 0) })
}

func TestALossInAfterStepIsSurvivedWithOrWithoutARetryOfItsOwn(t *testing.T) {
	t.Parallel()
	for _, retries := range []bool{false, true} {
		cluster, workers := processes(t, 2)
		job, seen, _ := counting(t, workers[1], kit.Over(t, cluster.Replicas(2)...))
		kill, weights := job.AfterStep, job.Optimizer.Parameters()
		validate := func() error { return kit.Try(t, job.Device, func(s scope) { ops.Neg(s, weights[0].Read(s)) }) }
		job.AfterStep = func(p train.Progress) error {
			kit.OK(t, kill(p))
			if retries {
				return train.Retry(t.Context(), job.Device, weights, job.Logger, validate) // which leaves seen as it is
			}
			return validate()
		}
		kit.Must(train.Fit(t.Context(), job))
		kit.Run(t, job.Device, func(s scope) { kit.Parts[float32](t, s, seen.Read(s), 30, 30) })
	}
}

func TestAStepIsRepeatedAFewTimesIfAllWorkersStillAnswer(t *testing.T) {
	t.Parallel()
	d := kit.Over(t, connect(t, listen(t, cpu.New(0))).Replicas(2)...)
	attempts := 0
	err := train.Retry(t.Context(), d, nil, slog.New(slog.DiscardHandler), func() error { attempts++; return testutil.ErrInjected })
	kit.Error(t, err, testutil.ErrInjected)
	kit.Equal(t, attempts, 4)
}
