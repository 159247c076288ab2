package train_test

import (
	"path/filepath"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

func TestAJobSaysWhatItLacks(t *testing.T) {
	d := kit.Parallel(t, 2)
	for words, change := range map[string]func(*train.Job){
		"no Data":                func(j *train.Job) { j.Data = nil },
		"no Loss":                func(j *train.Job) { j.Loss = nil },
		"no Optimizer":           func(j *train.Job) { j.Optimizer = nil },
		"no Schedule":            func(j *train.Job) { j.Schedule = train.WarmUp(3, nil) },
		"at least one step":      func(j *train.Job) { j.Schedule = train.Cosine(0.1, 0) },
		"after wrapping it":      func(j *train.Job) { j.Device = logging.New(d) },
		"takes 2 features along": func(j *train.Job) { j.Data = kit.Must(dataset.NewTable([]any{[][3]float32{{}}, []int{0}}, 1)) },
	} {
		job, _ := xorJob(t, d)
		change(&job)
		_, err := train.Fit(t.Context(), job)
		kit.Error(t, err, tensor.InvalidArgument, words)
	}
}

func TestEvaluatingRefusesDataThatLeavesExamplesOut(t *testing.T) {
	data := kit.Must(dataset.NewTable([]any{[]float32{0, 0, 3}}, 2, dataset.WithoutShortBatch()))
	_, err := train.Evaluate(t.Context(), kit.CPU(t, 0), data, func(_ *ops.Scope, in []ops.Handle) ops.Handle { return in[0] })
	kit.Error(t, err, tensor.InvalidArgument, "WithoutShortBatch")
}

func TestACheckpointKnowsItsTableAndItsMetricsAndLoadsAsWeights(t *testing.T) {
	folder := t.TempDir()
	job, _ := xorJob(t, kit.CPU(t, 0))
	loss := job.Loss
	job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle { train.Report(s, "label", in[1]); return loss(s, in) }
	job.Data = kit.Must(dataset.NewTable(xor, 4))
	job.Checkpoints, job.Steps = variable.NewCheckpoints(variable.Folder(folder)), 1
	kit.Equal(t, kit.Must(train.Fit(t.Context(), job)).Metrics, kit.Must(train.Fit(t.Context(), job)).Metrics)

	path, parameters := filepath.Join(folder, "checkpoint-000000001.safetensors"), job.Optimizer.Parameters()
	kit.OK(t, variable.LoadWeights(t.Context(), path, parameters))
	kit.Error(t, variable.LoadWeights(t.Context(), path, parameters[1:]), tensor.InvalidArgument, `no variable takes ["hidden.weight"`)
	kit.Error(t, variable.LoadWeights(t.Context(), folder, parameters), tensor.InvalidArgument, "Checkpoints.Restore")

	job.Data, job.Steps = kit.Must(dataset.NewTable([]any{[6][2]float32{}, [6]int{}}, 4)), 2
	_, err := train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.FailedPrecondition, `"5" examples, and this has 6`)
}

func TestMistakesThatWouldBeSilentAreErrors(t *testing.T) {
	type opaque struct{ customdevice.Device }
	d := kit.Parallel(t, 2)
	w := kit.Variable(t, d, "w", float32(1))
	kit.Refused(t, &opaque{d}, func(s *ops.Scope) { parallel.Mean(s, parallel.Shard(s, []float32{1, 2, 3})) }, "Unwrap()")
	kit.Refused(t, d, func(s *ops.Scope) { parallel.Sum(s, parallel.Shard(s, kit.M), 1) }, "leave out axis 0")
	kit.Refused(t, d, func(s *ops.Scope) {
		loss := ops.Neg(s, w.Read(s))
		autodiff.Record(s).Gradient(loss, w)
	}, "before the forward pass")
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { nn.Sequential{nn.Dropout(0.5)}.Forward(s.In(ops.Training), w.Read(s)) }), tensor.FailedPrecondition, "mistakes_test.go")
}
