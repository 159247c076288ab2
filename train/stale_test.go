package train_test

import (
	"context"
	"iter"
	"runtime"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// widths is a source of unknown length. Each batch has four rows of ones, of the next width.
type widths []int

func (w widths) Epoch(_ context.Context, from dataset.Cursor) iter.Seq2[dataset.Batch, error] {
	return func(yield func(dataset.Batch, error) bool) {
		for i := from.Examples / 4; i < len(w); i++ {
			ones := kit.Must(tensor.New(slices.Repeat([]float32{1}, 4*w[i]), 4, w[i]))
			if !yield(dataset.Batch{Fields: []*tensor.Tensor{ones}, Next: dataset.Cursor{Epoch: from.Epoch, Examples: 4 * (i + 1)}}, nil) {
				return
			}
		}
	}
}

func steady(steps int) widths { return slices.Repeat(widths{1}, steps) }

func rising(steps int) (w widths) {
	for i := range steps {
		w = append(w, i+1)
	}
	return w
}

func ones(rows int, options ...dataset.Option) dataset.Source {
	return kit.Must(dataset.NewTable([]any{slices.Repeat([]float32{1}, rows)}, 4, options...))
}

// flaggedJob has a gradient of 1 up to the given step, and then of 2, by a Go value.
func flaggedJob(d customdevice.Device, data dataset.Source, changeAfter int, then func(step int) error) (train.Job, *variable.Variable) {
	job, w := slopeJob(d, nil)
	loss, factor := job.Loss, 1.0
	job.Data, job.Steps, job.Epochs = data, 0, 1
	job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Scale(s, loss(s, in), factor) }
	job.AfterStep = func(p train.Progress) error {
		if p.Steps == changeAfter {
			factor = 2
		}
		if then == nil {
			return nil
		}
		return then(p.Steps)
	}
	return job, w
}

func TestNoEndOfAJobReportsOrSavesStaleSteps(t *testing.T) {
	var evicting widths // the first trace is used last at step 75, and then has to give way
	for _, width := range rising(40) {
		evicting = append(evicting, slices.Repeat(widths{width + 1}, 17)...)
	}
	for name, c := range map[string]struct {
		data             dataset.Source
		stop, cancel     bool // after step 90
		every, lastSaved int
	}{
		"a table":                 {data: ones(400)},
		"a short last batch":      {data: ones(399)},
		"a stream":                {data: steady(100)},
		"another shape last":      {data: append(steady(99), 2)},
		"an evicted trace":        {data: append(steady(75), evicting...)},
		"a stop":                  {data: steady(100), stop: true},
		"a cancellation":          {data: steady(100), cancel: true},
		"a save of another shape": {data: slices.Concat(steady(79), widths{2}, steady(20)), every: 40, lastSaved: 40},
	} {
		for _, microBatch := range []int{0, 2} {
			t.Run(name, func(t *testing.T) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				job, w := flaggedJob(cpu.New(0), c.data, 70, func(step int) error {
					if step == 90 && c.cancel {
						cancel()
					}
					if step == 90 && c.stop {
						return train.ErrStop
					}
					return nil
				})
				job.MicroBatch, job.Checkpoints, job.CheckpointEvery = microBatch, variable.NewCheckpoints(variable.Folder(t.TempDir())), c.every
				_, err := train.Fit(ctx, job)
				kit.Error(t, err, tensor.FailedPrecondition, "stale", "stale_test.go")
				saved, _ := job.Checkpoints.Restore(t.Context(), []*variable.Variable{w}) // step 0 if there is none
				kit.Equal(t, saved.Step, c.lastSaved)
			})
		}
	}
}

func TestStaleStepsAreNotForgottenWhenAJobTurnsEager(t *testing.T) {
	job, _ := flaggedJob(cpu.New(0), append(steady(80), 2), 70, nil)
	loss := job.Loss
	job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle {
		if in[0].Dim(1) == 2 {
			_, _ = in[0].Read(s.Context()) // its error is the step's
		}
		return loss(s, in)
	}
	_, err := train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.FailedPrecondition, "stale")
}

func TestAStaleTraceInOneProcessFailsAll(t *testing.T) {
	onRanks(t, 2, func(rank int, d customdevice.Device) {
		job, _ := flaggedJob(d, steady(14), 10*rank, nil)
		_, err := train.Fit(context.Background(), job)
		kit.Error(t, err, tensor.FailedPrecondition, "stale")
	})
}

func TestAChangeThatLeftNoStepStaleIsNoError(t *testing.T) {
	for name, c := range map[string]struct {
		data                       dataset.Source
		epochs, changeAfter, steps int
	}{
		"after the first step":           {steady(20), 1, 1, 20},
		"after the last step":            {ones(80), 1, 20, 20},
		"after the last whole batch":     {ones(83, dataset.WithoutShortBatch()), 1, 20, 20},
		"between epochs of a batch each": {ones(4), 20, 13, 20},
	} {
		for _, microBatch := range []int{0, 1} {
			t.Run(name, func(t *testing.T) {
				job, w := flaggedJob(cpu.New(0), c.data, c.changeAfter, nil)
				job.Epochs, job.MicroBatch = c.epochs, microBatch
				_, err := train.Fit(t.Context(), job)
				kit.OK(t, err)
				kit.Equal(t, scalarOf(w), float32(c.changeAfter-2*c.steps))
			})
		}
	}
}

func TestAMetricOfOneShapeMakesNoOtherTraceStale(t *testing.T) {
	job, _ := flaggedJob(cpu.New(0), slices.Concat(steady(3), widths{2}, steady(3)), 0, nil)
	loss := job.Loss
	job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle {
		if in[0].Dim(1) == 2 {
			train.Report(s, "wide", in[0])
		}
		return loss(s, in)
	}
	_, err := train.Fit(t.Context(), job)
	kit.OK(t, err)
}

func TestTheTracesOfAJobShareALargeConstant(t *testing.T) {
	const size = 2 << 20
	table := make([]float32, size/4)
	job, _ := flaggedJob(cpu.New(0), slices.Repeat(rising(30), 2), 0, nil)
	loss := job.Loss
	job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return ops.Add(s, loss(s, in), ops.Gather(s, ops.Const(s, table), 0, ops.Cast(s, in[0], tensor.Int64)))
	}
	var before, during runtime.MemStats
	job.AfterStep = func(p train.Progress) error {
		if p.Steps == 60 {
			runtime.GC()
			runtime.ReadMemStats(&during)
		}
		return nil
	}
	runtime.GC()
	runtime.ReadMemStats(&before)
	kit.Must(train.Fit(t.Context(), job))
	if grown := int64(during.HeapAlloc) - int64(before.HeapAlloc); grown >= 4*size { // the device also keeps a block from eager steps
		t.Errorf("the job holds %d bytes for a constant of %d", grown, size)
	}
}

func TestAllProcessesTurnEagerIfOneMust(t *testing.T) {
	for _, microBatch := range []int{0, 2} {
		for reader := range 3 {
			onRanks(t, 3, func(rank int, d customdevice.Device) {
				job, w := flaggedJob(d, steady(5), 0, nil)
				loss := job.Loss
				job.MicroBatch = microBatch
				job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle {
					if rank == reader {
						_, _ = w.Read(s).Read(s.Context()) // its error is the step's
					}
					return loss(s, in)
				}
				_, err := train.Fit(context.Background(), job)
				kit.Equal(t, []any{err, scalarOf(w)}, []any{nil, float32(-5)})
			})
		}
	}
}
