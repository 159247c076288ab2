package train_test

import (
	"log/slog"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp/cmpopts"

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

func TestSparseOptimizersAgreeWithPyTorch(t *testing.T) {
	expected := kit.Must(dataset.ReadFile("testdata/sparse.safetensors", dataset.ReadSafetensors)) // from bench/fixtures_sparse.py
	for name, r := range map[string]recipe{
		"sparse sgd": {optimizer: train.NewSGD}, "sparse adagrad": {optimizer: train.NewAdagrad},
		"sparse adam":   {optimizer: train.NewAdam, options: []train.Option{train.WithEpsilon(0.01)}},
		"dense adagrad": {optimizer: train.NewAdagrad, options: []train.Option{train.WithEpsilon(0.01), train.WithWeightDecay(0.3)}},
	} {
		t.Run(name, func(t *testing.T) {
			d := kit.Parallel(t, 4)
			table := kit.Variable(t, d, "table", expected["first"])
			optimizer := kit.Must(r.optimizer(t.Context(), []*variable.Variable{table}, r.options...)).(train.SparseOptimizer)
			kit.Destroy(t, optimizer.State()...)
			for step := range 5 {
				kit.Run(t, d, func(s *ops.Scope) {
					own := func(name string) ops.Handle {
						return parallel.Scatter(s, ops.Gather(s, ops.Const(s, expected[name]), 0, ops.Const(s, step)), 0)
					}
					tape := autodiff.Record(s)
					loss := parallel.Sum(s, ops.Mul(s, ops.Gather(s, table.Read(s), 0, own("ids")), own("factors")))
					if strings.HasPrefix(name, "sparse") {
						optimizer.UpdateSparse(s, autodiff.SparseGradients(tape, loss, table), ops.Const(s, 0.1))
					} else {
						optimizer.Update(s, autodiff.Gradients(tape, loss, table), ops.Const(s, 0.1))
					}
				})
			}
			kit.Equal(t, kit.Must(ops.Eval(t.Context(), d, table.Read)), expected[name], testutil.TensorsWithin(2e-6, 1e-6))
		})
	}
}

const clickRows = 1300 // of 12 elements: four blocks, the last short, and enough to be updated in place

// clickData has bags of ids, most of them from a few rows, and labels, in batches of 11.
func clickData(examples int) *dataset.Table {
	random := rand.New(rand.NewPCG(1, 2))
	ids, labels := make([][5]int, examples), make([]int, examples)
	for i := range ids {
		for j := range random.IntN(6) {
			ids[i][j] = random.IntN([]int{4, clickRows}[j%2])
		}
		labels[i] = random.IntN(10)
	}
	return kit.Must(dataset.NewTable([]any{ids, labels}, 11, dataset.WithShuffle(1)))
}

// clickJob returns three steps of a recommender, with batches of 11, 2 and 11. It looks its table up three times: in bags, one by
// one, and at rows that are the same for all examples.
func (r recipe) clickJob(d customdevice.Device, eager bool, between ...nn.Layer) train.Job {
	job := r.jobOf(d, eager, clickData(13), func(b *nn.Builder) nn.Layer {
		bag := nn.NewEmbeddingBag(b, "table", clickRows, 12)
		bag.Padding, bag.Mean = new(0), true
		lookUp := nn.Func(func(s *ops.Scope, ids ops.Handle) ops.Handle {
			each := nn.Flatten().Forward(s, bag.Embedding.Forward(s, ids))
			fixed := ops.Reshape(s, bag.Embedding.Forward(s, ops.Const(s, []int{1, 1299, 1, 700, 2})), 60)
			return ops.Concat(s, 1, ops.Add(s, each, fixed), bag.Forward(s, ids))
		})
		return nn.Sequential{nn.Recompute(lookUp), nn.Sequential(between), nn.NewDense(b, "in", 72, 131), nn.Tanh(), nn.NewDense(b, "out", 131, 10)}
	})
	job.Sparse = true
	return job
}

var sparseRecipes = []recipe{
	withAdam,
	{name: "AdamW, clipped, in parts", optimizer: train.NewAdamW, clip: 0.1, microBatch: 4},
	{name: "Adagrad, clipped", optimizer: train.NewAdagrad, clip: 0.1},
	withMomentum,
}

func TestSparseStepsHaveTheSameBitsHoweverReplicasAreArranged(t *testing.T) {
	for i, r := range kit.Size(sparseRecipes, sparseRecipes[:2]) {
		replicas := []int{3, 5, 2, 1}[i]
		t.Run(r.name, func(t *testing.T) {
			want := finished(t, r.clickJob(kit.Over(t, wrapEvery(1, cpus(t, replicas, cpu.WithThreads(1)))...), true))
			for j, a := range kit.Size(arrangements, arrangements[:2]) {
				for _, eager := range []bool{false, true}[:2-min(j/2, 1)] {
					if got := finished(t, r.clickJob(a.make(t, replicas), eager)); got != want {
						t.Errorf("%s, eager %v: got %s, want %s", a.name, eager, got, want)
					}
				}
			}
		})
	}
}

// Plain SGD and Adagrad leave a row alone if its gradient is zero, so for them being sparse changes only the rounding.
func TestSparseStepsAgreeWithDenseOnes(t *testing.T) {
	for _, r := range []recipe{{optimizer: train.NewSGD, clip: 0.3}, {optimizer: train.NewAdagrad, options: []train.Option{train.WithEpsilon(0.01)}, microBatch: 3}} {
		for _, weighted := range []bool{false, true} {
			sparse, dense := r.clickJob(kit.Parallel(t, 3), false), r.clickJob(kit.CPU(t, 0), false)
			dense.Sparse, dense.MicroBatch = false, 0
			if losses := sparse.Loss; weighted {
				sparse.Loss, sparse.WeightedLoss = nil, func(s *ops.Scope, in []ops.Handle) nn.Weighted { return nn.Weigh(s, losses(s, in), ops.Const(s, 2)) }
			}
			got, want := kit.Must(train.Fit(t.Context(), sparse)), kit.Must(train.Fit(t.Context(), dense))
			kit.Equal(t, got.GradientNorm, want.GradientNorm, cmpopts.EquateApprox(1e-5, 0))
			kit.Equal(t, weights(t, sparse), weights(t, dense), testutil.TensorsWithin(1e-5, 1e-6))
			destroy(sparse)
			destroy(dense)
		}
	}
}

// A step that copied the table, or made a gradient as large, would need more than the table and its state.
func TestASparseStepNeedsNoMemoryForRowsThatItDoesNotTouch(t *testing.T) {
	const rows, width, replicas = 8192, 16, 2 // half a MiB, so that the device has its own copy from the start
	const limit = (3*rows*width*4 + 400<<10) / replicas
	for _, c := range []struct{ eager, sharded, wrapped bool }{{}, {eager: true}, {sharded: true}, {eager: true, sharded: true}, {eager: true, sharded: true, wrapped: true}} {
		devices := cpus(t, replicas, cpu.WithMemoryLimit(limit))
		if c.wrapped {
			devices = wrapEvery(1, devices)
		}
		d := kit.Over(t, devices...)
		if c.sharded {
			d = kit.Sharding(t, devices...)
		}
		job := withAdam.jobOf(d, c.eager, clickData(13), func(b *nn.Builder) nn.Layer { return nn.NewEmbeddingBag(b, "table", rows, width) })
		_, err := train.Fit(t.Context(), job)
		kit.Error(t, err, tensor.ResourceExhausted)
		job.Sparse = true
		if _, err := train.Fit(t.Context(), job); err != nil {
			t.Errorf("%+v: %v", c, err)
		}
		destroy(job)
	}
}

func TestReadersKeepTheirSnapshotsOfATable(t *testing.T) {
	for _, eager := range []bool{false, true} {
		for _, d := range []customdevice.Device{kit.CPU(t, 0), kit.Parallel(t, 2), kit.Sharding(t, cpus(t, 2)...)} {
			job := withAdam.clickJob(d, eager)
			table := job.Optimizer.Parameters()[0]
			before := kit.Must(ops.Eval(t.Context(), d, table.Read))
			kit.Run(t, d, func(s *ops.Scope) {
				old := table.Read(s)
				kit.Must(train.Fit(t.Context(), job))
				kit.Equal(t, kit.Must(ops.Eval(t.Context(), d, table.Read)).Equal(before), false)
				kit.Is(t, old, before)
			})
			destroy(job)
		}
	}
}

func TestASparseGradientThatIsNotFiniteStopsOrSkipsTheStep(t *testing.T) {
	for _, d := range []customdevice.Device{kit.Parallel(t, 2), kit.Sharding(t, cpus(t, 3)...)} {
		table := kit.Variable(t, d, "table", [clickRows][12]float32{})
		job := train.Job{
			Data: clickData(13), Optimizer: sgd(t, 0.5, table), Schedule: train.Constant(0.1), Steps: 2, Sparse: true,
			Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
				return ops.Sqrt(s, ops.Gather(s, table.Read(s), 0, in[0]))
			},
		}
		want := digestOf(t, job)
		_, err := train.Fit(t.Context(), job)
		kit.Error(t, err, tensor.OutOfRange, "a gradient is not finite")
		job.SkipNonFinite = true
		kit.Equal(t, kit.Must(train.Fit(t.Context(), job)).Skipped, 2)
		kit.Equal(t, digestOf(t, job), want)
	}
}

func TestAnOptimizerThatCannotTakeRowsIsRefused(t *testing.T) {
	job := recipe{optimizer: train.NewSGD, average: true}.clickJob(kit.Parallel(t, 2), false)
	defer destroy(job)
	_, err := train.Fit(t.Context(), job)
	kit.Error(t, err, tensor.InvalidArgument, `"table.weight"`, "UpdateSparse")
}

// BenchmarkLargeTable reports how much longer a step takes with a table ten times as large.
func BenchmarkLargeTable(b *testing.B) {
	speed := func(rows int) func() float64 {
		d, random := kit.Parallel(b, 2), rand.New(rand.NewPCG(1, 2))
		ids, labels := make([][12]int, 16*1024), make([]int, 16*1024)
		for i := range ids {
			for j := range ids[i] {
				ids[i][j] = int(math.Pow(random.Float64(), 3) * float64(rows))
			}
		}
		job := withAdam.jobOf(d, false, kit.Must(dataset.NewTable([]any{ids, labels}, 1024)), func(b *nn.Builder) nn.Layer {
			return nn.Sequential{nn.NewEmbedding(b, "table", rows, 32), nn.Flatten(), nn.NewDense(b, "in", 384, 128), nn.ReLU(), nn.NewDense(b, "out", 128, 2)}
		})
		kit.Destroy(b, variablesOf(job)...)
		job.Sparse, job.Steps, job.Schedule = true, 200, train.Constant(1e-3)
		return func() float64 { return kit.StepsPerSecond(b, job, 20) }
	}
	b.ReportMetric(kit.Ratios(b, speed(2_000_000), speed(200_000))[1], "time/smaller")
}

func TestASparseJobWithoutATableSaysSo(t *testing.T) {
	for warnings, job := range []train.Job{withAdam.clickJob(kit.Parallel(t, 2), false), withAdam.job(kit.Parallel(t, 2), false)} {
		var log strings.Builder
		job.Sparse, job.Logger = true, slog.New(slog.NewTextHandler(&log, nil))
		finished(t, job)
		kit.Equal(t, strings.Count(log.String(), "no gradient is sparse"), warnings)
	}
}

func TestRowsThatHaveNotBeenSummedAreRefused(t *testing.T) {
	d := kit.Parallel(t, 2)
	optimizer := kit.Must(train.NewSGD(t.Context(), []*variable.Variable{kit.Variable(t, d, "table", []float32{1, 2})})).(train.SparseOptimizer)
	kit.Refused(t, d, func(s *ops.Scope) {
		own := autodiff.Rows{Indices: parallel.Shard(s, []int{1, 1}), Values: parallel.Shard(s, []float32{1, 1})}
		optimizer.UpdateSparse(s, []autodiff.Rows{own}, ops.Const(s, 0.1))
	}, "autodiff.SparseGradients")
}
