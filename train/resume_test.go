package train_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// fullJob has all that a checkpoint must carry: random draws, optimizer state, a shuffle and, if asked, running statistics.
func fullJob(t *testing.T, d customdevice.Device, normalized bool) train.Job {
	model, variables, err := nn.Build(t.Context(), d, 1, func(b *nn.Builder) nn.Layer {
		shared := nn.NewDense(b, "shared", 4, 4)
		layers := nn.Sequential{nn.NewDense(b, "in", 1, 4), nn.Dropout(0.3), shared, nn.GELU(), shared, nn.Dropout(0.2), nn.NewDense(b, "out", 4, 1)}
		if normalized {
			layers[3] = nn.NewBatchNorm(b, "norm", 4)
		}
		return layers
	})
	kit.OK(t, err)
	optimizer := kit.Must(train.NewAdamW(t.Context(), variables, train.WithEpsilon(1e-3)))
	kit.Destroy(t, append(optimizer.State(), variables...)...)
	xs := [][]float32{{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}, {8}, {9}}
	return train.Job{
		Device: d, Data: kit.Must(dataset.NewTable([]any{xs}, 7, dataset.WithShuffle(3))), Optimizer: optimizer, Variables: variables,
		Schedule: train.Cosine(0.05, 6), Epochs: 3, Seed: 5, MaxGradientNorm: 0.5,
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			train.Report(s, "x", in[0])
			train.Report(s, "large", ops.Greater(s, in[0], kit.Scalar(s, 4)))
			return nn.SquaredError(s, model.Forward(s, in[0]), in[0])
		},
	}
}

// history runs a job, and stops it by cancelling after the given step.
func history(t *testing.T, job train.Job, last int) (steps []train.Progress) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	job.AfterStep = func(p train.Progress) error {
		if p.ResumedAt = 0; p.Steps == last {
			cancel()
		}
		steps = append(steps, p)
		return nil
	}
	if _, err := train.Fit(ctx, job); last == 0 {
		kit.OK(t, err)
	} else {
		kit.Error(t, err, context.Canceled)
	}
	return steps
}

func inFolder(job train.Job, folder string) train.Job {
	job.Checkpoints, job.Settings = variable.NewCheckpoints(variable.Folder(folder)), map[string]string{"width": "4"}
	return job
}

func TestResumingAfterAnyStepGivesTheBitsOfAnUnbrokenRun(t *testing.T) {
	unbroken := fullJob(t, kit.Parallel(t, 2), true)
	want := history(t, unbroken, 0)
	for last := 1; last < len(want); last++ {
		folder := t.TempDir()
		steps := history(t, inFolder(fullJob(t, kit.Parallel(t, 2), true), folder), last)
		for range 2 { // the second time, nothing is left to do
			resumed := inFolder(fullJob(t, kit.Parallel(t, 2), true), folder)
			steps = append(steps, history(t, resumed, 0)...)
			kit.Equal(t, weights(t, resumed), weights(t, unbroken))
		}
		kit.Equal(t, steps, want)
	}
}

func TestAnotherReplicaCountResumesOnTheSameBatch(t *testing.T) {
	folder := t.TempDir()
	steps := history(t, inFolder(fullJob(t, kit.Parallel(t, 2), true), folder), 3)
	steps = append(steps, history(t, inFolder(fullJob(t, kit.Parallel(t, 5), true), folder), 0)...)
	kit.Equal(t, steps, history(t, fullJob(t, kit.CPU(t, 0), true), 0), testutil.TensorsWithin(1e-4, 0))
}

// The fixture was saved by format 1, after step 3 on two replicas. It must resume in every later version.
func TestTheFirstFormatStillResumes(t *testing.T) {
	folder := t.TempDir()
	kit.OK(t, os.CopyFS(folder, os.DirFS("testdata/format1")))
	want := history(t, fullJob(t, kit.Parallel(t, 2), true), 0)[3:]
	kit.Equal(t, history(t, inFolder(fullJob(t, kit.Parallel(t, 2), true), folder), 0), want, testutil.TensorsWithin(1e-4, 0))
}

func TestResumingNamesWhatContradictsTheCheckpoint(t *testing.T) {
	job := inFolder(fullJob(t, kit.CPU(t, 0), true), t.TempDir())
	history(t, job, 3)
	other := inFolder(fullJob(t, job.Device, true), "")
	other.Checkpoints, other.Seed, other.Steps, other.Settings = job.Checkpoints, 6, 2, map[string]string{"depth": "2"}
	before := weights(t, other)
	_, err := train.Fit(t.Context(), other)
	kit.Error(t, err, tensor.FailedPrecondition, "seed was 5 and is now 6", `width was "4"`, `depth was not set and is now "2"`, "past the end")
	kit.Equal(t, weights(t, other), before)

	forgetful := inFolder(fullJob(t, job.Device, true), t.TempDir())
	forgetful.Variables = nil
	_, err = train.Fit(t.Context(), forgetful)
	kit.Error(t, err, tensor.InvalidArgument, `"norm.running_mean"`, "Variables")
}

func TestMicroBatchesEqualOneBatchAndReduceGradientsOnce(t *testing.T) {
	whole := fullJob(t, kit.CPU(t, 0), false)
	want := history(t, whole, 0)
	kit.Equal(t, 7*want[0].Metrics["x"]+3*want[1].Metrics["x"], 45, testutil.TensorsWithin(1e-12, 0))
	kit.Equal(t, 7*want[0].Metrics["large"]+3*want[1].Metrics["large"], 5, testutil.TensorsWithin(1e-12, 0))
	for _, size := range []int{1, 3, 4, 100} {
		logged := logging.New(kit.CPU(t, 0), logging.WithFilter(func(e logging.Entry) bool {
			return e.Name == "AllReduce" && e.Bytes > 64 // more than the losses and the metrics
		}))
		job := fullJob(t, kit.Over(t, logged, kit.CPU(t, 1)), false)
		job.MicroBatch = size
		kit.Equal(t, history(t, job, 0), want, testutil.TensorsWithin(1e-4, 0))
		kit.Equal(t, weights(t, job), weights(t, whole), testutil.TensorsWithin(1e-4, 1e-6))
		kit.Equal(t, len(logged.Record()), len(want))
	}
}

func TestMicroBatchesBoundAStepsMemory(t *testing.T) {
	fit := func(size int) error {
		job, _ := xorJob(t, kit.CPU(t, 0, cpu.WithMemoryLimit(200<<10)))
		job.Data, job.Epochs, job.MicroBatch = kit.Must(dataset.NewTable([]any{new([4096][2]float32)[:], make([]int, 4096)}, 4096)), 1, size
		_, err := train.Fit(t.Context(), job)
		return err
	}
	kit.Error(t, fit(0), tensor.ResourceExhausted)
	kit.OK(t, fit(256))
}

func TestAGradientThatIsNotFiniteOnOneReplicaStopsOrSkipsAll(t *testing.T) {
	for _, limit := range []float64{0, 1} {
		d := kit.Parallel(t, 2)
		w := kit.Variable(t, d, "w", float32(1))
		job := train.Job{
			Device: d, Data: kit.Must(dataset.NewTable([]any{[]float32{1, 1, 1, 0}}, 2)), Optimizer: sgd(t, 0.9, w), Schedule: train.Constant(0.1),
			Steps: 2, MaxGradientNorm: limit,
			Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Sqrt(s, ops.Mul(s, in[0], w.Read(s))) },
		}
		_, err := train.Fit(t.Context(), job)
		kit.Error(t, err, tensor.OutOfRange, "step 2: a gradient is not finite")

		var states [][]*tensor.Tensor
		job.SkipNonFinite, job.Steps, job.AfterStep = true, 3, func(train.Progress) error {
			states = append(states, everywhere(t, job))
			return nil
		}
		kit.Equal(t, kit.Must(train.Fit(t.Context(), job)).Skipped, 1)
		kit.Equal(t, []bool{cmp.Equal(states[0], states[1]), cmp.Equal(states[1], states[2])}, []bool{true, false})
	}
}

func TestPredictionsComeInTheDatasOrder(t *testing.T) {
	data := kit.Must(dataset.NewTable([]any{[][]int{{1}, {2}, {3}, {4}, {5}}}, 4))
	got, err := train.Predict(t.Context(), kit.Parallel(t, 3), data, func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return ops.Neg(s, nn.Dropout(1).Forward(s, in[0]))
	})
	kit.OK(t, err)
	kit.Equal(t, got, kit.Must(tensor.From([][]int{{-1}, {-2}, {-3}, {-4}, {-5}})))
}

func TestTheHookRunsBeforeTheCheckpointAndOnlyErrStopSaves(t *testing.T) {
	job := inFolder(fullJob(t, kit.CPU(t, 0), false), t.TempDir())
	calls := kit.Variable(t, job.Device, "calls", 0)
	job.CheckpointEvery, job.Variables = 2, append(job.Variables, calls)
	for _, c := range []struct {
		at, saved int
		err       error
	}{{4, 2, tensor.DataLoss}, {3, 3, train.ErrStop}} {
		job.AfterStep = func(p train.Progress) error {
			kit.Run(t, job.Device, func(s *ops.Scope) { calls.AssignAdd(s, ops.Const(s, 1)) })
			return map[int]error{c.at: c.err}[p.Steps]
		}
		_, err := train.Fit(t.Context(), job)
		kit.Equal(t, err == nil, errors.Is(c.err, train.ErrStop))
		restored := kit.Must(job.Checkpoints.Restore(t.Context(), []*variable.Variable{calls}, variable.WithOthersIgnored()))
		kit.Equal(t, []any{restored.Step, kit.Must(ops.Eval(t.Context(), nil, calls.Read)).String()}, []any{c.saved, fmt.Sprint(c.saved)})
	}
	job.Data = kit.Must(dataset.NewTable([]any{[10][1]float32{}}, 7, dataset.WithShuffle(4)))
	_, err := train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.FailedPrecondition, "seed 4", "seed 3")
}
