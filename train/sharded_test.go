package train_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// A maker returns a job on a device.
type maker func(d customdevice.Device, eager bool, between ...nn.Layer) train.Job

// largeJobs are dense and sparse ones whose weights have several blocks.
func largeJobs() map[string]maker {
	jobs := map[string]maker{}
	for _, r := range kit.Size(recipes, recipes[1:3]) {
		jobs[r.name] = r.job
	}
	for _, r := range kit.Size(sparseRecipes, sparseRecipes[1:2]) {
		jobs["sparse "+r.name] = r.clickJob
	}
	jobs["a dense table"] = func(d customdevice.Device, eager bool, between ...nn.Layer) train.Job {
		job := sparseRecipes[1].clickJob(d, eager, between...)
		job.Sparse = false
		return job
	}
	return jobs
}

func TestShardingChangesNoBit(t *testing.T) {
	for name, job := range largeJobs() {
		t.Run(name, func(t *testing.T) {
			const replicas = 5 // so that some hold no rows of a weight, and some no examples
			want := finished(t, job(kit.Parallel(t, replicas), false))
			devices := map[string]func() customdevice.Device{
				"unwrapped": func() customdevice.Device { return kit.Sharding(t, cpus(t, replicas)...) },
				"nested and wrapped": func() customdevice.Device {
					all := wrapEvery(3, cpus(t, replicas))
					return logging.New(kit.Sharding(t, all[0], kit.Over(t, all[1:4]...), all[4]))
				},
			}
			for arrangement, newDevice := range devices {
				for _, eager := range []bool{false, true} {
					own := job(newDevice(), eager)
					kit.Equal(t, own.Optimizer.Parameters()[0].Sharded(), true)
					if got := finished(t, own); got != want {
						t.Errorf("%s, eager %v: got %s, want %s", arrangement, eager, got, want)
					}
				}
			}
		})
	}
}

func TestLayersWhoseWeightsAreTransposedOrRecomputedCanBeSharded(t *testing.T) {
	job := func(d customdevice.Device, eager bool) train.Job {
		return sparseRecipes[1].jobOf(d, eager, randomExamples(13, 4, 4, 24), func(b *nn.Builder) nn.Layer {
			turned := b.Parameter("turned", nn.Normal(0.1), 96, 64)
			turn := nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
				return ops.MatMul(s, x, ops.Transpose(s, ops.Tanh(s, turned.Read(s)), 1, 0))
			})
			frozen := nn.NewDense(b.Frozen(tensor.BFloat16), "frozen", 128, 64)
			kit.Destroy(t, frozen.Weight, frozen.Bias)
			return nn.Sequential{
				nn.Recompute(nn.NewConv2D(b, "conv", 24, 32, 3)), nn.Flatten(), frozen,
				turn, nn.Recompute(nn.Sequential{nn.NewDense(b, "back", 96, 64), turn}), nn.NewDense(b, "out", 96, 10),
			}
		})
	}
	want := finished(t, job(kit.Parallel(t, 3), false))
	for _, eager := range []bool{false, true} {
		kit.Equal(t, finished(t, job(kit.Sharding(t, cpus(t, 3)...), eager)), want)
	}
}

func shardingIf(sharded bool) parallel.Option {
	if sharded {
		return parallel.WithSharding(0)
	}
	return nil
}

func TestAJobEndsOnTheSameBitsWhereverItResumes(t *testing.T) {
	type placement struct {
		widths  []int
		sharded bool
	}
	placements := []placement{{[]int{1, 1, 1, 1}, true}, {[]int{2, 1, 1}, true}, {[]int{2, 2}, false}, {[]int{4}, true}, {[]int{1, 3}, true}}
	for name, job := range map[string]maker{"dense": withAll.job, "sparse": sparseRecipes[1].clickJob} {
		t.Run(name, func(t *testing.T) {
			whole, folder, got := job(kit.Parallel(t, 4), false), t.TempDir(), ""
			whole.Steps = 2 * len(placements)
			for i, p := range placements {
				got = inProcesses(t, p.widths, func(_ int, d customdevice.Device) string {
					own := job(d, i == 1)
					own.Steps, own.Checkpoints = 2*(i+1), variable.NewCheckpoints(variable.Folder(folder))
					own.CheckpointEvery, own.SaveInBackground = 1, i%2 == 0
					kit.Equal(t, kit.Must(train.Fit(t.Context(), own)).ResumedAt, 2*i)
					return digestOf(t, own)
				}, shardingIf(p.sharded))
			}
			kit.Equal(t, got, finished(t, whole))
		})
	}
}

// A countingTransport adds up the bytes that it sends.
type countingTransport struct {
	collective.Transport
	sent *atomic.Int64
}

func (c countingTransport) Send(ctx context.Context, to int, header, payload []byte) error {
	c.sent.Add(int64(len(header) + len(payload)))
	return c.Transport.Send(ctx, to, header, payload)
}

// trafficOf returns the bytes that four processes send in a steady step.
func trafficOf(t testing.TB, sharded bool, job func(customdevice.Device) train.Job) int64 {
	var inAStep atomic.Int64
	var processes sync.WaitGroup
	for _, transport := range testutil.MemoryTransports(4) {
		processes.Go(func() {
			var own atomic.Int64
			d := kit.Must(parallel.Join(t.Context(), countingTransport{transport, &own}, cpu.Devices(1), shardingIf(sharded)))
			defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
			j := job(d)
			j.Steps, j.AfterStep = 2, func(p train.Progress) error {
				if p.Steps == 2 {
					inAStep.Add(own.Load())
				}
				own.Store(0)
				return nil
			}
			kit.Must(train.Fit(t.Context(), j))
		})
	}
	processes.Wait()
	return inAStep.Load()
}

// deepJob has layers of the given width, with batches of 11.
func deepJob(d customdevice.Device, layers, width int) train.Job {
	return withAdam.jobOf(d, false, randomExamples(22, width), func(b *nn.Builder) nn.Layer {
		var all nn.Sequential
		for i := range layers {
			all = append(all, nn.NewDense(b, fmt.Sprint("fc", i), width, width), nn.Tanh())
		}
		return all
	})
}

// An all-reduce sends each element twice. A sharded step sends it in two gathers at most, and once as a gradient.
func TestAShardedStepSendsAtMostHalfAsMuchAgain(t *testing.T) {
	kit.SkipIfShort(t)
	job := func(d customdevice.Device) train.Job { return deepJob(d, 8, 1024) }
	if times := float64(trafficOf(t, true, job)) / float64(trafficOf(t, false, job)); times < 1.1 || times > 1.5 {
		t.Errorf("it sends %.2f times as much", times)
	}
}

func TestReplicasExchangeOnlyTheRowsThatTheyLookUp(t *testing.T) {
	const width, lookups = 256, 11 * 5
	job := func(d customdevice.Device) train.Job {
		job := withAdam.jobOf(d, false, clickData(22), func(b *nn.Builder) nn.Layer { return nn.NewEmbeddingBag(b, "table", clickRows, width) })
		job.Sparse = true
		return job
	}
	// A gradient's row goes to the three other processes; or if it is sharded, a row comes from one at most and goes back.
	for sharded, journeys := range map[bool]int64{false: 3, true: 2} {
		const agreements = 40 << 10
		if sent, most := trafficOf(t, sharded, job), journeys*lookups*width*4+agreements; sent > most {
			t.Errorf("sharded %v: a step sends %d bytes, want at most %d", sharded, sent, most)
		}
	}
}

func TestATableMakesNoDenseGradientTravelFurther(t *testing.T) {
	traffic := func(sparse bool) int64 {
		return trafficOf(t, true, func(d customdevice.Device) train.Job {
			job := withAdam.jobOf(d, false, clickData(22), func(b *nn.Builder) nn.Layer {
				return nn.Sequential{nn.NewEmbeddingBag(b, "table", clickRows, 8), nn.NewDense(b, "in", 8, 512), nn.NewDense(b, "out", 512, 512)}
			})
			job.Sparse = sparse
			return job
		})
	}
	if sparse, dense := traffic(true), traffic(false); sparse > dense {
		t.Errorf("a sparse step sends %d bytes, and a dense one %d", sparse, dense)
	}
}

// rowWiseAdagrad has one sum for each row, and those are dealt out otherwise than the table's rows are.
type rowWiseAdagrad struct {
	train.Optimizer
	sums *variable.Variable
}

func (o rowWiseAdagrad) State() []*variable.Variable { return []*variable.Variable{o.sums} }

func (o rowWiseAdagrad) UpdateSparse(s *ops.Scope, gradients []autodiff.Rows, rate ops.Handle) {
	table, indices, g := o.Parameters()[0], gradients[0].Indices, gradients[0].Values
	sums := ops.Add(s, o.sums.ReadRows(s, indices), ops.Mean(s, ops.Mul(s, g, g), 1))
	o.sums.AssignRows(s, indices, sums)
	step := ops.Div(s, g, ops.ExpandDims(s, ops.Add(s, ops.Sqrt(s, sums), ops.Scalar(s, sums, 1e-8)), 1))
	table.AssignRows(s, indices, ops.Sub(s, table.ReadRows(s, indices), ops.Mul(s, step, ops.Cast(s, rate, tensor.Float32))))
}

func TestAnOptimizersStateMayHaveAnotherShapeThanItsTable(t *testing.T) {
	for _, rows := range []int{clickRows, 9000} { // too few sums to shard, and enough
		job := func(d customdevice.Device, eager bool) train.Job {
			job := recipe{optimizer: train.NewSGD}.jobOf(d, eager, clickData(22), func(b *nn.Builder) nn.Layer { return nn.NewEmbeddingBag(b, "table", rows, 16) })
			job.Sparse, job.Optimizer = true, rowWiseAdagrad{job.Optimizer, kit.Variable(t, d, "sums", make([]float32, rows))}
			job.Variables = append(job.Variables, job.Optimizer.State()...)
			return job
		}
		want := finished(t, job(kit.Parallel(t, 9), false))
		for _, eager := range []bool{false, true} {
			kit.Equal(t, finished(t, job(kit.Sharding(t, cpus(t, 9)...), eager)), want)
		}
	}
}

func TestProcessesThatWouldCallOtherCollectivesAreToldAtOnce(t *testing.T) {
	inProcesses(t, []int{1, 1}, func(rank int, d customdevice.Device) bool {
		job := withAdam.clickJob(d, false)
		job.Sparse, job.SaveInBackground = rank == 0, rank == 1
		job.Settings = []map[string]string{{"a": "", "b": "\xff"}, {"b": "\xfe"}}[rank]
		_, err := train.Fit(t.Context(), job)
		kit.Error(t, err, tensor.InvalidArgument, `sparse gradients is "true" in process 0, and "false" in process 1`, "saving in the background",
			`a is "" in process 0, and not set in`, `b is "\xff" in process 0, and "\xfe" in`)
		return true
	})
}

// Each process has less room than the model takes, for its share of Adam's state and for a few layers.
func TestNoProcessHoldsTheWholeModel(t *testing.T) {
	kit.SkipIfShort(t)
	const layers, width = 16, 1024
	var processes sync.WaitGroup
	for _, transport := range testutil.MemoryTransports(8) {
		processes.Go(func() {
			d := kit.Must(parallel.Join(t.Context(), transport, cpu.Devices(1, cpu.WithMemoryLimit(layers*width*width*4-1)), parallel.WithSharding(0)))
			defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
			job := deepJob(d, layers, width)
			job.Steps = 2
			kit.Must(train.Fit(t.Context(), job))
			kit.Must(train.Evaluate(t.Context(), d, job.Data, job.Loss))
		})
	}
	processes.Wait()
}

// BenchmarkShardedTraffic reports what a model of 256 MiB sends on four processes, over what it does unsharded.
func BenchmarkShardedTraffic(b *testing.B) {
	job := func(d customdevice.Device) train.Job { return deepJob(d, 16, 2048) }
	for b.Loop() {
		b.ReportMetric(float64(trafficOf(b, true, job))/float64(trafficOf(b, false, job)), "bytes/unsharded")
	}
}
