package train_test

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"math"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// failingAfter is a source that gives so many batches, and then an error.
type failingAfter struct {
	dataset.Source
	batches int
	failure func(context.Context) error
}

func (f failingAfter) Epoch(ctx context.Context, from dataset.Cursor) iter.Seq2[dataset.Batch, error] {
	return func(yield func(dataset.Batch, error) bool) {
		given := 0
		for batch, err := range f.Source.Epoch(ctx, from) {
			if given == f.batches {
				yield(dataset.Batch{}, f.failure(ctx))
				return
			}
			given++
			if !yield(batch, err) {
				return
			}
		}
	}
}

func TestAValidationThatFailsLosesNoTraining(t *testing.T) {
	damaged := func(context.Context) error { return tensor.Errorf(tensor.DataLoss, "a damaged file") }
	for every, failsAt := range map[int]int{0: 2, 3: 3, 9: 5} {
		folder := t.TempDir()
		run := func(process int, d customdevice.Device, isDamaged bool) (train.Progress, error) {
			job, _ := walkingJob(d, 4)
			job.Steps, job.Validation.Every, job.Validation.KeepBest = 5, every, true
			if isDamaged && process == 1 {
				job.Validation.Data = failingAfter{job.Data, 1, damaged}
			}
			return train.Fit(context.Background(), inFolder(job, folder))
		}
		resumedAt := inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) int {
			_, err := run(process, d, true)
			if !errors.Is(err, tensor.DataLoss) {
				t.Errorf("got %v, want the data's error", err)
			}
			return kit.Must(run(process, d, false)).ResumedAt
		})
		kit.Equal(t, resumedAt, failsAt)
	}
}

func TestTheTrialValidationCanBeInterruptedInSeveralProcesses(t *testing.T) {
	errs := make([]error, 2)
	inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) bool {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		job, _ := walkingJob(d, 4)
		job.Validation.Data = failingAfter{job.Data, 0, func(ctx context.Context) error {
			cancel()
			return cmp.Or(ctx.Err(), errors.New("a source that waited would wait for good"))
		}}
		_, errs[process] = train.Fit(ctx, job)
		return true
	})
	for _, err := range errs {
		kit.Error(t, err, context.Canceled, "validating")
	}
}

func TestAMonitorOrAHookCannotChangeTheJobsMetrics(t *testing.T) {
	job, _ := walkingJob(cpu.New(0), 4)
	job.AfterStep = func(p train.Progress) error {
		clear(p.Best.Metrics)
		return nil
	}
	job.Monitors = []train.Monitor{func(e train.Event) error {
		clear(e.Validation.Metrics)
		return nil
	}}
	best := kit.Must(train.Fit(t.Context(), job)).Best
	kit.Equal(t, []int{best.Step, len(best.Metrics)}, []int{4, 3})
}

func TestAnEpochIsAsLongAsTheLongestLocalData(t *testing.T) {
	var last train.Event
	inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) int {
		job, _ := walkingJob(d, 4)
		job.Data = kit.Must(dataset.NewTable([]any{make([]float32, 1+2*process)}, 1, dataset.WithLocalData()))
		job.Validation.Data, job.Epochs = job.Data, 2
		job.Monitors = []train.Monitor{func(e train.Event) error {
			last = e
			return nil
		}}
		return kit.Must(train.Fit(context.Background(), job)).Steps
	})
	kit.Equal(t, []int{last.Steps, last.PlannedSteps, last.EpochSteps}, []int{6, 6, 3})
}

// The weight goes from 1 to 2 in the second step, and stays there. Each later update of its mean is too small for 16 bits.
func TestTheAverageOfHalfPrecisionWeightsDoesNotStall(t *testing.T) {
	read := func(v *variable.Variable) (value float32) {
		kit.OK(t, ops.Run(t.Context(), v.Device(), func(s *ops.Scope) error {
			read, err := ops.Cast(s, v.Read(s), tensor.Float32).Read(s.Context())
			if err == nil {
				value = kit.Must(tensor.View[float32](read))[0]
			}
			return err
		}))
		return value
	}
	folder, extracted := t.TempDir(), filepath.Join(t.TempDir(), "weights.safetensors")
	zero := kit.Must(tensor.Zeros(tensor.BFloat16))
	var w *variable.Variable
	for _, steps := range []int{30, 64} {
		w = kit.Must(variable.New(t.Context(), cpu.New(0), "w", zero))
		kit.Must(train.Fit(t.Context(), inFolder(train.Job{
			Data: kit.Must(dataset.NewTable([]any{[]float32{0}}, 1)), Optimizer: kit.Must(train.NewSGD(t.Context(), []*variable.Variable{w})),
			Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
				return ops.Sub(s, in[0], ops.Cast(s, w.Read(s), tensor.Float32))
			},
			Schedule: func(step int) float64 { return map[int]float64{0: 1, 1: 1}[step] },
			Steps:    steps, Average: train.Average{Decay: 1},
		}, folder)))
	}
	kit.Equal(t, read(w), 2-1.0/64)

	kit.OK(t, variable.ExtractWeights(folder, extracted))
	loaded := kit.Variable(t, w.Device(), "w", zero)
	kit.OK(t, variable.LoadWeights(t.Context(), extracted, []*variable.Variable{loaded}))
	kit.Equal(t, read(loaded), read(w))
}

func TestACheckpointGivesTheBestWeightsWhateverTheirNames(t *testing.T) {
	for _, name := range []string{"w@x", "a@b.w", "conv.w_0@1"} {
		folder := t.TempDir()
		job, _ := walkingJob(cpu.New(0), 4)
		w := kit.Variable(t, cpu.New(0), name, float32(0))
		job.Optimizer, job.Validation = kit.Must(train.NewSGD(t.Context(), []*variable.Variable{w})), train.Validation{Data: job.Data, Maximize: "loss", KeepBest: true}
		job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Sub(s, in[0], w.Read(s)) }
		kit.Must(train.Fit(t.Context(), inFolder(job, folder)))

		extracted := filepath.Join(t.TempDir(), "weights.safetensors")
		kit.OK(t, variable.ExtractWeights(folder, extracted))
		for _, path := range []string{extracted, filepath.Join(folder, "checkpoint-000000020.safetensors")} {
			loaded := kit.Variable(t, w.Device(), name, float32(0))
			kit.OK(t, variable.LoadWeights(t.Context(), path, []*variable.Variable{loaded}))
			kit.Equal(t, scalarOf(loaded), 2)

			renamed := kit.Variable(t, w.Device(), "other", float32(0))
			only := variable.WithRenaming(func(stored string) string { return map[string]string{name: "other"}[stored] })
			kit.OK(t, variable.LoadWeights(t.Context(), path, []*variable.Variable{renamed}, only))
			kit.Equal(t, scalarOf(renamed), 2)
		}
	}
}

func TestAProcessMayRunOutOfASourceOfTheUsersOwn(t *testing.T) {
	steps := inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) int {
		job, _ := walkingJob(d, 4)
		local := kit.Must(dataset.NewTable([]any{make([]float32, 1+2*process)}, 1, dataset.WithLocalData()))
		job.Data = failingAfter{Source: local, batches: math.MaxInt}
		job.Validation.Data, job.Epochs = job.Data, 1
		p, err := train.Fit(context.Background(), job)
		if err != nil {
			t.Error(err)
		}
		return p.Steps
	})
	kit.Equal(t, steps, 3)
}

func TestAPanicInASourceEndsAllProcesses(t *testing.T) {
	errs := make([]error, 2)
	inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) bool {
		job, _ := walkingJob(d, 4)
		if process == 1 {
			job.Data = failingAfter{job.Data, 1, func(context.Context) error { panic("out of luck") }}
		}
		_, errs[process] = train.Fit(context.Background(), job)
		return true
	})
	for _, err := range errs {
		kit.Error(t, err, tensor.CodeOf(err), "out of luck")
	}
}

func TestMicroBatchesChangeNoRandomValueOfAnEvaluation(t *testing.T) {
	job := train.Job{Device: kit.Over(t, cpu.Devices(2)...), Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return nn.Dropout(0.5).Forward(s.In(ops.Training), in[0])
	}}
	data := kit.Must(dataset.NewTable([]any{[]float32{1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024}}, 8))
	want := kit.Must(job.Evaluate(t.Context(), data))
	job.MicroBatch = 3
	kit.Equal(t, kit.Must(job.Evaluate(t.Context(), data)), want)
}

func TestAShardedHalfPrecisionTableHasTheSameAverage(t *testing.T) {
	run := func(sharded bool) string {
		return inProcesses(t, []int{1, 1}, func(_ int, d customdevice.Device) string {
			job, _ := walkingJob(d, 4)
			zeros := kit.Must(tensor.Zeros(tensor.BFloat16, 1100, 4))
			w := kit.Must(variable.New(context.Background(), d, "table", zeros))
			job.Optimizer = kit.Must(train.NewSGD(context.Background(), []*variable.Variable{w}))
			job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle {
				return ops.Mul(s, in[0], ops.Sum(s, ops.Cast(s, w.Read(s), tensor.Float32)))
			}
			job.Steps, job.Average, job.Validation = 3, train.Average{Decay: 1}, train.Validation{Data: job.Data, KeepBest: true}
			kit.Must(train.Fit(context.Background(), job))
			if w.Sharded() != sharded {
				t.Errorf("the table is sharded: %v", w.Sharded())
			}
			var weights strings.Builder
			kit.OK(t, variable.WriteWeights(context.Background(), &weights, []*variable.Variable{w}))
			return weights.String()
		}, shardingIf(sharded))
	}
	kit.Equal(t, run(true), run(false))
}
