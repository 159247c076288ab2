package train_test

import (
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

var xor = []any{[][]float32{{0, 0}, {0, 1}, {1, 0}, {1, 1}, {0, 0}}, []int{0, 1, 1, 0, 0}}

func sgd(t *testing.T, momentum float64, parameters ...*variable.Variable) train.Optimizer {
	optimizer := kit.Must(train.NewSGD(t.Context(), parameters, train.WithMomentum(momentum)))
	kit.Destroy(t, optimizer.State()...)
	return optimizer
}

func xorJob(t *testing.T, d customdevice.Device) (train.Job, nn.Layer) {
	model, parameters, err := nn.Build(t.Context(), d, 1, func(b *nn.Builder) nn.Layer {
		return nn.Sequential{nn.NewDense(b, "hidden", 2, 8), nn.Func(ops.Tanh), nn.NewDense(b, "out", 8, 2)}
	})
	kit.OK(t, err)
	kit.Destroy(t, parameters...)
	return train.Job{
		Device: d, Data: kit.Must(dataset.NewTable(xor, 4, dataset.WithShuffle(1))), Optimizer: sgd(t, 0.9, parameters...),
		Schedule: train.Constant(0.05), Epochs: 5,
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			return ops.CrossEntropy(s, model.Forward(s, in[0]), in[1])
		},
	}, model
}

func weights(t *testing.T, job train.Job) (values []*tensor.Tensor) {
	for _, v := range slices.Concat(job.Optimizer.State(), job.Optimizer.Parameters(), job.Variables) {
		values = append(values, kit.Must(ops.Eval(t.Context(), nil, v.Read)))
	}
	return values
}

func trained(t *testing.T, d customdevice.Device) []*tensor.Tensor {
	job, _ := xorJob(t, d)
	kit.Must(train.Fit(t.Context(), job))
	return weights(t, job)
}

func TestAnyNumberOfReplicasTrainsLikeOneDevice(t *testing.T) {
	want := trained(t, kit.CPU(t, 0))
	for _, replicas := range []int{1, 2, 3, 7} {
		kit.Equal(t, trained(t, kit.Parallel(t, replicas)), want, testutil.TensorsWithin(0, 1e-6))
	}
}

func TestTheBitsDoNotDependOnHowReplicasAreArranged(t *testing.T) {
	shared := kit.Async(t, kit.CPU(t, 0))
	kit.Equal(t, trained(t, kit.Over(t, shared, kit.Over(t, kit.CPU(t, 1), shared))), trained(t, kit.Parallel(t, 3)))
}

func TestADeviceThatOnlyCopiesCanTrain(t *testing.T) {
	for _, d := range []customdevice.Device{&kit.CopyOnly{}, kit.Over(t, &kit.CopyOnly{}, &kit.CopyOnly{})} {
		job, model := xorJob(t, d)
		job.Epochs, job.Data, job.Schedule = 100, kit.Must(dataset.NewTable(xor, 5)), train.Constant(0.2)
		kit.Must(train.Fit(t.Context(), job))
		accuracy := kit.Must(train.Evaluate(t.Context(), d, job.Data, func(s *ops.Scope, in []ops.Handle) ops.Handle {
			return train.Correct(s, model.Forward(s, in[0]), in[1])
		}))
		kit.Equal(t, accuracy, 1)
	}
}

func TestCosineFallsToZero(t *testing.T) {
	rate := train.Cosine(2, 4)
	kit.Equal(t, []float64{rate(0), rate(1), rate(2), rate(4), rate(9)}, []float64{2, 1 + math.Sqrt(0.5), 1, 0, 0}, testutil.TensorsWithin(0, 1e-12))
}

func TestStepsCrossEpochsAndTheHookCanStopAJob(t *testing.T) {
	job, _ := xorJob(t, kit.CPU(t, 0))
	job.Epochs, job.Steps = 0, 5
	p := kit.Must(train.Fit(t.Context(), job))
	kit.Equal(t, []int{p.Steps, p.Examples, p.Epoch}, []int{5, 14, 2})
	enough := errors.New("enough")
	job.AfterStep = func(train.Progress) error { return enough }
	p, err := train.Fit(t.Context(), job)
	kit.Error(t, err, enough)
	kit.Equal(t, p.Steps, 1)
}

func TestAJobThatWouldGoWrongStopsWithItsWeightsIntact(t *testing.T) {
	job, _ := xorJob(t, kit.Parallel(t, 2))
	other, _ := xorJob(t, job.Device)
	before := weights(t, job)
	then := func(f func(*ops.Scope, ops.Handle) ops.Handle) train.Measure {
		return func(s *ops.Scope, in []ops.Handle) ops.Handle { return f(s, job.Loss(s, in)) }
	}
	for words, spoil := range map[string]func(*train.Job){
		"step 1: the loss is NaN": func(j *train.Job) {
			j.Loss = then(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Log(s, ops.Neg(s, x)) })
		},
		"without reducing": func(j *train.Job) {
			j.Loss = then(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Mean(s, x) })
		},
		"for 4 examples": func(j *train.Job) {
			j.Loss = then(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Mean(s, ops.ExpandDims(s, x, 1), 0) })
		},
		"none of the optimizer's": func(j *train.Job) { j.Loss = other.Loss },
		"learning rate of -1":     func(j *train.Job) { j.Schedule = train.Constant(-1) },
		"no batches":              func(j *train.Job) { j.Data = kit.Must(dataset.NewTable([]any{[]int{}}, 1)) },
		"one process's rows":      func(j *train.Job) { j.Data = kit.Must(dataset.NewTable(xor, 4, dataset.WithPartition(0, 1, 2))) },
		"Epochs or of Steps":      func(j *train.Job) { j.Epochs = 0 },
	} {
		spoiled := job
		spoil(&spoiled)
		_, err := train.Fit(t.Context(), spoiled)
		kit.Error(t, err, tensor.CodeOf(err), words)
		kit.Equal(t, weights(t, job), before)
	}
}

func TestEvaluationCountsEachExampleOnce(t *testing.T) {
	data := kit.Must(dataset.NewTable([]any{[]int{1, 2, 3, 4, 90}}, 4))
	mean, err := train.Evaluate(t.Context(), kit.Parallel(t, 3), data, func(_ *ops.Scope, in []ops.Handle) ops.Handle { return in[0] })
	kit.OK(t, err)
	kit.Equal(t, mean, 20)
}
