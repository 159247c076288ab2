package train_test

import (
	"context"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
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

const skip = nn.IgnoredLabel

// Some shards and parts of these tokens have no weight, whichever way they are split.
var (
	tokens = [][]int{{0, 1, 2}, {3, 3, 1}, {2, 0, 0}, {1, 2, 3}, {4, 0, 1}, {2, 2, 4}, {0, 4, 3}}
	tags   = [][]int{{skip, skip, skip}, {skip, skip, skip}, {skip, skip, skip}, {2, 0, 1}, {0, skip, skip}, {1, 1, 2}, {2, 0, skip}}
)

var toRounding = testutil.TensorsWithin(1e-5, 1e-6)

// taggingJob has class weights, smoothing, a penalty and a metric whose weights are not the loss's.
func taggingJob(d customdevice.Device, data dataset.Source) train.Job {
	model, variables, err := nn.Build(context.Background(), d, 1, func(b *nn.Builder) nn.Layer {
		return nn.Sequential{nn.NewEmbedding(b, "tokens", 5, 4), nn.Tanh(), nn.NewDense(b, "out", 4, 3)}
	})
	return train.Job{
		Device: d, Data: data, Epochs: 3, Schedule: train.Constant(0.5), MaxGradientNorm: 0.3, Variables: kit.Must(variables, err),
		Optimizer: kit.Must(train.NewSGD(context.Background(), variables)),
		WeightedLoss: func(s *ops.Scope, in []ops.Handle) nn.Weighted {
			logits, bias := model.Forward(s, in[0]), variables[2].Read(s)
			train.ReportWeighted(s, "accuracy", nn.Weigh(s, train.Correct(s, logits, in[1]), ops.NotEqual(s, in[1], ops.Const(s, skip))))
			loss := nn.WeightedCrossEntropy(s, logits, in[1], nn.WithClassWeights(ops.Const(s, []float32{1, 2, 0.5})), nn.WithLabelSmoothing(0.1))
			return loss.Add(s, ops.Sum(s, ops.Mul(s, bias, bias)))
		},
	}
}

func tagged(batch int, options ...dataset.Option) dataset.Source {
	return kit.Must(dataset.NewTable([]any{tokens, tags}, batch, options...))
}

func TestAWeightedLossIsTheSameForAnySplitAndInALoopOfYourOwn(t *testing.T) {
	want := endingOf(taggingJob(cpu.New(0), tagged(7)))
	kit.Equal(t, want.Progress.Weight, 3*1+3*2+3*0.5)

	own := taggingJob(cpu.New(0), nil)
	for range own.Epochs {
		kit.Run(t, own.Device, func(s *ops.Scope) {
			tape := autodiff.Record(s)
			loss := own.WeightedLoss(s, []ops.Handle{parallel.Shard(s, tokens), parallel.Shard(s, tags)}).Mean(s)
			gradients, _ := train.ClipNorm(s, autodiff.Gradients(tape, loss, own.Variables...), own.MaxGradientNorm)
			own.Optimizer.Update(s, gradients, ops.Const(s, 0.5))
		})
	}
	for i, v := range own.Variables {
		kit.Equal(t, kit.Must(ops.Eval(t.Context(), nil, v.Read)), want.Variables[i])
	}

	for _, replicas := range []int{1, 2, 4} {
		for _, microBatch := range kit.Size([]int{0, 1, 3, 4}, []int{0, 3}) {
			t.Run(fmt.Sprint(replicas, " replicas, parts of ", microBatch), func(t *testing.T) {
				run := func(d customdevice.Device, eager bool) ending {
					job := taggingJob(d, tagged(7))
					job.MicroBatch, job.Eager = microBatch, eager
					return endingOf(job)
				}
				wrapped := cpu.Devices(replicas)
				wrapped[0] = kit.Failing(wrapped[0], "none", nil)
				traced := run(kit.Over(t, cpu.Devices(replicas)...), false)
				kit.Equal(t, traced, want, toRounding)
				kit.Equal(t, run(kit.Over(t, wrapped...), true), traced)
			})
		}
	}
	for _, microBatch := range []int{0, 3} {
		kit.Equal(t, inProcesses(t, []int{1, 2}, func(process int, d customdevice.Device) ending {
			start, stop := 3*process, 3+4*process // so the first has no weight at all
			job := taggingJob(d, kit.Must(dataset.NewTable([]any{tokens[start:stop], tags[start:stop]}, 4, dataset.WithLocalData())))
			job.MicroBatch = microBatch
			return endingOf(job)
		}), want, toRounding)
	}
}

func TestEveryKindOfWeightedLossCanBeDoneInParts(t *testing.T) {
	type inputs struct{ x, table, labels, mask, examples ops.Handle }
	smooth := nn.WithLabelSmoothing(0.2)
	for name, loss := range map[string]func(*ops.Scope, inputs) nn.Weighted{
		"soft": func(s *ops.Scope, in inputs) nn.Weighted {
			return nn.WeightedCrossEntropy(s, in.x, ops.Softmax(s, ops.Neg(s, in.x)), smooth, nn.WithExampleWeights(in.mask))
		},
		"linear": func(s *ops.Scope, in inputs) nn.Weighted {
			return nn.WeightedLinearCrossEntropy(s, in.x, in.table, in.labels, smooth, nn.WithExampleWeights(in.examples))
		},
		"masked": func(s *ops.Scope, in inputs) nn.Weighted {
			return nn.Masked(s, nn.SquaredError, in.x, ops.FillLike(s, in.x, 1), in.examples)
		},
		"constant": func(s *ops.Scope, in inputs) nn.Weighted { return nn.Weigh(s, ops.Tanh(s, in.x), ops.Const(s, 1)) },
	} {
		t.Run(name, func(t *testing.T) {
			run := func(d customdevice.Device, microBatch int) ending {
				job := taggingJob(d, kit.Must(dataset.NewTable([]any{tokens, tags, []float32{1, 0, 0, 0.5, 2, 1, 3}}, 7)))
				job.Epochs, job.MicroBatch, job.WeightedLoss = 2, microBatch, func(s *ops.Scope, in []ops.Handle) nn.Weighted {
					table := job.Variables[0].Read(s)
					return loss(s, inputs{ops.Gather(s, table, 0, in[0]), table, in[1], ops.NotEqual(s, in[1], ops.Const(s, skip)), in[2]})
				}
				return endingOf(job)
			}
			kit.Equal(t, run(kit.Over(t, cpu.Devices(3)...), 2), run(cpu.New(0), 0), toRounding)
		})
	}
}

func TestAWeightedJobTracesOnceAndResumesToTheSameBits(t *testing.T) {
	folder, calls := t.TempDir(), 0
	run := func(steps int, checkpoints *variable.Checkpoints) ending {
		job := taggingJob(kit.Over(t, cpu.Devices(2)...), tagged(4, dataset.WithShuffle(1)))
		job.Epochs, job.Steps, job.MicroBatch, job.Checkpoints = 0, steps, 2, checkpoints
		e := endingOf(job)
		e.Progress.ResumedAt = 0
		return e
	}
	run(3, variable.NewCheckpoints(variable.Folder(folder)))
	kit.Equal(t, run(6, variable.NewCheckpoints(variable.Folder(folder))), run(6, nil))

	job := taggingJob(cpu.New(0), kit.Must(dataset.NewTable([]any{slices.Repeat(tokens, 30), slices.Repeat(tags, 30)}, 3)))
	loss := job.WeightedLoss
	job.Epochs, job.WeightedLoss = 1, func(s *ops.Scope, in []ops.Handle) nn.Weighted {
		calls++
		return loss(s, in)
	}
	if steps := endingOf(job).Progress.Steps; calls > steps/5 {
		t.Errorf("%d steps called the loss %d times", steps, calls)
	}
}

func TestABatchWithoutWeightHasALossAndAGradientOfZero(t *testing.T) {
	for _, microBatch := range []int{0, 2} {
		job := taggingJob(kit.Parallel(t, 2), tagged(3))
		kit.Destroy(t, job.Variables...)
		var before []*tensor.Tensor
		for _, v := range job.Variables {
			before = append(before, kit.Must(ops.Eval(t.Context(), nil, v.Read)))
		}
		job.Steps, job.MicroBatch = 1, microBatch
		kit.Equal(t, endingOf(job), ending{train.Progress{Steps: 1, Examples: 3, BatchSize: 3, Rate: job.Schedule(0), Metrics: map[string]float64{}}, before})
	}
}

func TestMetricsAndEvaluationHaveOneDenominator(t *testing.T) {
	const want = (1*2 + 3*1 + 2*1 + 2*1 + 4*2 + 0*2) / 9.0 // each token times its tag
	byTag := func(s *ops.Scope, in []ops.Handle) nn.Weighted {
		return nn.Weigh(s, in[0], ops.Maximum(s, in[1], ops.Const(s, 0)))
	}
	for _, size := range []int{1, 3, 7} {
		d := kit.Over(t, cpu.Devices(2)...)
		kit.Equal(t, kit.Must(train.Job{Device: d, WeightedLoss: byTag}.Evaluate(t.Context(), tagged(size))), map[string]float64{"loss": want})

		job := taggingJob(d, tagged(7))
		job.MicroBatch, job.WeightedLoss, job.Loss = size, nil, func(s *ops.Scope, in []ops.Handle) ops.Handle {
			train.ReportWeighted(s, "weighted", byTag(s, in))
			train.Report(s, "plain", in[0])
			return ops.Gather(s, job.Variables[0].Read(s), 0, in[0])
		}
		kit.Equal(t, endingOf(job).Progress.Metrics, map[string]float64{"weighted": want, "plain": 38.0 / 21})
	}
	_, err := train.Job{Device: cpu.New(0), WeightedLoss: byTag}.Evaluate(t.Context(), kit.Must(dataset.NewTable([]any{tokens[:3], tags[:3]}, 2)))
	kit.Error(t, err, tensor.InvalidArgument, "no value has any weight")
	_, err = train.Job{Device: cpu.New(0)}.Evaluate(t.Context(), tagged(2))
	kit.Error(t, err, tensor.InvalidArgument, "a function")
}

func TestMistakesWithAWeightedLossAreExplained(t *testing.T) {
	type change func(s *ops.Scope, in []ops.Handle, loss nn.Weighted) nn.Weighted
	for words, spoil := range map[string]change{
		"train.ReportWeighted": func(s *ops.Scope, in []ops.Handle, loss nn.Weighted) nn.Weighted {
			train.Report(s, "plain", in[0])
			return loss
		},
		"spans one micro-batch": func(s *ops.Scope, _ []ops.Handle, loss nn.Weighted) nn.Weighted { return loss.Add(s, loss.Mean(s)) },
		"AllowPartStatistics": func(s *ops.Scope, in []ops.Handle, loss nn.Weighted) nn.Weighted { // parts do not weigh what their sizes do
			return nn.Weigh(s, ops.Add(s, loss.Terms(), parallel.Mean(s, loss.Terms())), in[0])
		},
		"the job's WeightedLoss": func(s *ops.Scope, _ []ops.Handle, loss nn.Weighted) nn.Weighted {
			return nn.Weigh(s, loss.Terms(), parallel.Sum(s, loss.Weights()))
		},
		"without reducing them": func(s *ops.Scope, _ []ops.Handle, _ nn.Weighted) nn.Weighted {
			return nn.Weigh(s, ops.Const(s, 1.0), ops.Const(s, 1))
		},
		"the handle is zero": func(*ops.Scope, []ops.Handle, nn.Weighted) nn.Weighted { return nn.Weighted{} },
	} {
		job := taggingJob(kit.Parallel(t, 2), tagged(7))
		kit.Destroy(t, job.Variables...)
		loss := job.WeightedLoss
		job.MicroBatch, job.WeightedLoss = 4, func(s *ops.Scope, in []ops.Handle) nn.Weighted { return spoil(s, in, loss(s, in)) }
		_, err := train.Fit(t.Context(), job)
		kit.Error(t, err, tensor.InvalidArgument, words)
	}

	job := taggingJob(cpu.New(0), tagged(7))
	loss := job.WeightedLoss
	job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle {
		train.Report(s, "accuracy", in[0])
		return loss(s, in).Terms()
	}
	_, err := train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.InvalidArgument, "both a Loss and a WeightedLoss")
	job.WeightedLoss = nil
	_, err = train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.InvalidArgument, "both without weights and with weights")

	job.Loss, job.WeightedLoss = nil, func(s *ops.Scope, in []ops.Handle) nn.Weighted { return loss(s, in).Add(s, ops.Const(s, math.NaN())) }
	_, err = train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.OutOfRange, "the loss is NaN")
}

func TestAWeightedLossDoesNotLookLikeAnOverflow(t *testing.T) {
	for _, microBatch := range []int{0, 3} {
		job := taggingJob(testutil.StopAtNonFinite(cpu.New(0)), tagged(7))
		job.MicroBatch = microBatch
		_, err := train.Fit(t.Context(), job)
		kit.OK(t, err)
	}
}
