package train_test

import (
	"context"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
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

// A weighing makes a loss of each token's own, the mask of the real tokens, and a variable that is not trained.
type weighing func(s *ops.Scope, each, mask ops.Handle, state *variable.Variable) ops.Handle

// maskedJob takes a step on two sequences, of three real tokens and of one.
func maskedJob(d customdevice.Device, microBatch int, weigh weighing) train.Job {
	ctx := context.Background()
	w, state := kit.Must(variable.New(ctx, d, "w", float32(1))), kit.Must(variable.New(ctx, d, "state", float32(1)))
	return train.Job{
		Data:      kit.Must(dataset.NewTable([]any{[][]float32{{1, 2, 3}, {10, 0, 0}}, [][]float32{{1, 1, 1}, {1, 0, 0}}}, 2)),
		Optimizer: kit.Must(train.NewSGD(ctx, []*variable.Variable{w})), Variables: []*variable.Variable{w},
		Schedule: train.Constant(1), Steps: 1, MicroBatch: microBatch,
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			return weigh(s, ops.Mul(s, in[0], w.Read(s)), in[1], state)
		},
	}
}

func byRealTokens(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
	return ops.Div(s, ops.Mul(s, each, mask), parallel.Mean(s, mask))
}

func onEachKindOfStep(t *testing.T, test func(t *testing.T, d customdevice.Device, eager bool)) {
	for _, d := range []customdevice.Device{cpu.New(0), kit.Over(t, cpu.Devices(2)...)} {
		test(t, d, false)
		test(t, d, true)
	}
}

func TestALossThatSpansTheBatchIsRefusedInParts(t *testing.T) {
	for name, c := range map[string]struct {
		cause string
		weigh weighing
	}{
		"a mean": {"AllReduce", byRealTokens},
		"a gathering": {"AllGather", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Div(s, each, ops.Sum(s, parallel.AllGather(s, mask)))
		}},
		"a count": {"AllReduce", func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Div(s, each, parallel.Sum(s, ops.FillLike(s, each, 1)))
		}},
		"a metric": {"AllReduce", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			train.Report(s, "per token", byRealTokens(s, each, mask, nil))
			return each
		}},
		"by way of a variable": {"AllReduce", func(s *ops.Scope, each, mask ops.Handle, state *variable.Variable) ops.Handle {
			state.Assign(s, parallel.AllReduce(s, ops.Sum(s, mask), collective.Max))
			return ops.Div(s, each, state.Read(s))
		}},
		"by way of the host": {"AllReduce", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			tokens, _ := parallel.Sum(s, mask).Read(s.Context()) // its error is the step's
			return ops.Div(s, each, ops.Const(s, tokens))
		}},
		"the rows as a factor": {"parallel.Rows", func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Scale(s, each, float64(parallel.Rows(each)))
		}},
		"the rows as a constant": {"parallel.Rows", func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Div(s, each, kit.Scalar(s, float32(parallel.Rows(mask))))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			onEachKindOfStep(t, func(t *testing.T, d customdevice.Device, eager bool) {
				job := maskedJob(d, 1, c.weigh)
				job.Eager = eager
				_, err := train.Fit(t.Context(), job)
				kit.Error(t, err, tensor.InvalidArgument, c.cause+" at train/spanning_test.go", "AllowPartStatistics")
				kit.Equal(t, scalarOf(job.Variables[0]), 1)

				job.MicroBatch = 2
				kit.Equal(t, endingOf(job), endingOf(maskedJob(d, 0, c.weigh)))
			})
		})
	}
}

func TestWhatSpansTheBatchAndChangesNoResultIsNotRefused(t *testing.T) {
	for name, weigh := range map[string]weighing{
		"unused": func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			parallel.Mean(s, mask)
			return ops.Scale(s, each, 2)
		},
		"counted": func(s *ops.Scope, each, mask ops.Handle, state *variable.Variable) ops.Handle {
			state.AssignAdd(s, parallel.Sum(s, mask))
			return each
		},
		"logged": func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			_, _ = parallel.Mean(s, each).Read(s.Context()) // its error is the step's
			return each
		},
		"for its type": func(s *ops.Scope, each, mask ops.Handle, _ *variable.Variable) ops.Handle {
			return ops.Mul(s, each, ops.FillLike(s, parallel.Sum(s, mask, 0), 3))
		},
		"of no example": func(s *ops.Scope, each, _ ops.Handle, state *variable.Variable) ops.Handle {
			return ops.Mul(s, each, parallel.Sum(s, parallel.Vary(s, state.Read(s))))
		},
		"the rows as a length": func(s *ops.Scope, each, _ ops.Handle, _ *variable.Variable) ops.Handle {
			halves := ops.Fill(s, tensor.Float32, 0.5, parallel.Rows(each))
			return nn.GELU().Forward(s, ops.Mul(s, each, ops.Max(s, halves)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			onEachKindOfStep(t, func(t *testing.T, d customdevice.Device, eager bool) {
				job := maskedJob(d, 1, weigh)
				job.Eager = eager
				kit.Equal(t, endingOf(job), endingOf(maskedJob(d, 0, weigh)), testutil.TensorsWithin(1e-6, 0))
			})
		})
	}
}

func TestBatchNormDoesNotExcuseWhatSpansTheBatchBeforeIt(t *testing.T) {
	job := noisyJob(cpu.New(0), kit.Must(dataset.NewTable(examples(0, 8), 8)), 4, true)
	loss := job.Loss
	job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return loss(s, []ops.Handle{ops.Sub(s, in[0], parallel.Mean(s, in[0], 0))})
	}
	_, err := train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.InvalidArgument, "spanning_test.go")
}

func TestStatisticsOfAPartCanBeMeant(t *testing.T) {
	onEachKindOfStep(t, func(t *testing.T, d customdevice.Device, eager bool) {
		job := maskedJob(d, 1, byRealTokens)
		job.Eager, job.AllowPartStatistics = eager, true
		kit.Equal(t, endingOf(job).Progress.Loss, (6.0/3+10)/2, testutil.TensorsWithin(1e-6, 0))
	})
}
