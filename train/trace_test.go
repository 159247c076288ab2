package train_test

import (
	"slices"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

func TestTracedStepsGiveTheBitsOfEagerOnes(t *testing.T) {
	for _, microBatch := range []int{0, 5} {
		traced, eager := fullJob(t, kit.Parallel(t, 3), true), fullJob(t, kit.Parallel(t, 3), true)
		traced.MicroBatch, eager.MicroBatch, eager.Eager = microBatch, microBatch, true
		kit.Equal(t, history(t, traced, 0), history(t, eager, 0))
		kit.Equal(t, weights(t, traced), weights(t, eager))
	}
}

func TestALossThatCannotBeTracedRunsEagerly(t *testing.T) {
	for name, factor := range map[string]func(s *ops.Scope, steps int) ops.Handle{
		"reads": func(s *ops.Scope, _ int) ops.Handle {
			value, _ := kit.Scalar(s, 2).Read(s.Context()) // its error is the step's
			return ops.Const(s, value)
		},
		"changes": func(s *ops.Scope, steps int) ops.Handle { return kit.Scalar(s, float32(steps+1)) },
	} {
		t.Run(name, func(t *testing.T) {
			run := func(eager bool) []*tensor.Tensor {
				job, _ := xorJob(t, kit.Parallel(t, 2))
				loss, steps := job.Loss, 0
				job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Mul(s, loss(s, in), factor(s, steps)) }
				job.Eager, job.Data, job.AfterStep = eager, kit.Must(dataset.NewTable(xor, 5)), func(train.Progress) error { steps++; return nil }
				kit.Must(train.Fit(t.Context(), job))
				return weights(t, job)
			}
			kit.Equal(t, run(false), run(true))
		})
	}
}

func TestASteadyTracedStepTakesNoNewTensorMemory(t *testing.T) {
	d := kit.CPU(t, 0)
	job := fullJob(t, d, true)
	var held []int64
	job.Epochs, job.AfterStep = 20, func(train.Progress) error {
		held = append(held, d.Memory().InUse+d.Memory().Pooled)
		return nil
	}
	kit.Must(train.Fit(t.Context(), job))
	kit.Equal(t, len(slices.Compact(held[2:])), 1)
}

func TestALossThatChangesLateIsNotMissed(t *testing.T) {
	job, _ := xorJob(t, kit.CPU(t, 0))
	loss, factor := job.Loss, 1.0
	job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Scale(s, loss(s, in), factor) }
	job.Data, job.Steps = kit.Must(dataset.NewTable([]any{[30][2]float32{}, [30]int{}}, 1)), 30
	job.AfterStep = func(p train.Progress) error {
		factor = float64(1 + p.Steps/20)
		return nil
	}
	_, err := train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.FailedPrecondition, "step 30", "stale")
}
