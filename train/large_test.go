package train_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// The jobs in this file have weights so large that CPU devices share them, update them in place, stack their products and
// sum their gradients block by block.

// A recipe is a way to train.
type recipe struct {
	name      string
	optimizer func(context.Context, []*variable.Variable, ...train.Option) (train.Optimizer, error)
	options   []train.Option

	clip          float64
	microBatch    int
	tied, average bool
}

var (
	withMomentum = recipe{name: "momentum", optimizer: train.NewSGD, options: []train.Option{train.WithMomentum(0.9)}}
	withAdam     = recipe{name: "Adam", optimizer: train.NewAdam}
	withAll      = recipe{name: "all at once", optimizer: train.NewAdamW, clip: 0.5, microBatch: 6, tied: true, average: true}

	recipes = []recipe{
		withMomentum, withAdam, withAll,
		{name: "Nesterov, tied", optimizer: train.NewSGD, tied: true, options: []train.Option{
			train.WithMomentum(0.8), train.WithNesterov(), train.WithWeightDecay(0.01),
		}},
		{name: "AdamW, clipped", optimizer: train.NewAdamW, clip: 0.1},
		{name: "SGD, averaged", optimizer: train.NewSGD, average: true},
	}
)

// averaging is an optimizer that keeps a moving average of each parameter.
type averaging struct {
	train.Optimizer
	means []*variable.Variable
}

func (a averaging) State() []*variable.Variable { return slices.Concat(a.Optimizer.State(), a.means) }

func (a averaging) Update(s *ops.Scope, gradients []ops.Handle, rate ops.Handle) {
	a.Optimizer.Update(s, gradients, rate)
	for i, p := range a.Parameters() {
		a.means[i].AssignAdd(s, ops.Scale(s, ops.Sub(s, p.Read(s), a.means[i].Read(s)), 0.1))
	}
}

// randomExamples returns inputs of the given shape and their labels, in batches of 11.
func randomExamples(shape ...int) *dataset.Table {
	source, values, labels := rand.NewPCG(1, 2), make([]float32, tensor.Shape(shape).Len()), make([]int, shape[0])
	for i := range values {
		values[i] = float32(int16(source.Uint64())) / (1 << 15)
	}
	for i := range labels {
		labels[i] = int(source.Uint64() % 10)
	}
	return kit.Must(dataset.NewTable([]any{kit.Must(tensor.New(values, shape...)), labels}, 11, dataset.WithShuffle(1)))
}

// job returns three steps of a perceptron, with batches of 11, 2 and 11. The layers that are given go between its own.
func (r recipe) job(d customdevice.Device, eager bool, between ...nn.Layer) train.Job {
	return r.jobOf(d, eager, randomExamples(13, 64), func(b *nn.Builder) nn.Layer {
		wide, joint := nn.NewDense(b, "wide", 131, 136), nn.Sequential(between)
		layers := nn.Sequential{nn.NewDense(b, "in", 64, 131), nn.ReLU(), joint, nn.Dropout(0.25), wide, nn.Tanh(), joint}
		if !r.tied {
			return append(layers, nn.NewDense(b, "out", 136, 10))
		}
		back := nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.MatMul(s, x, wide.Weight.Read(s)) })
		return append(layers, back, nn.NewDense(b, "out", 131, 10))
	})
}

func (r recipe) jobOf(d customdevice.Device, eager bool, data dataset.Source, build func(*nn.Builder) nn.Layer) train.Job {
	ctx := context.Background()
	model, parameters, err := nn.Build(ctx, d, 1, build)
	optimizer := kit.Must(r.optimizer(ctx, kit.Must(parameters, err), r.options...))
	if r.average {
		a := averaging{Optimizer: optimizer}
		for _, p := range parameters {
			zeros := kit.Must(tensor.Zeros(p.Type().DType, p.Type().Shape()...))
			a.means = append(a.means, kit.Must(variable.New(ctx, d, "mean of "+p.Name(), zeros, variable.WithoutTraining())))
		}
		optimizer = a
	}
	return train.Job{
		Device: d, Data: data, Optimizer: optimizer, Schedule: train.Cosine(0.02, 5), Steps: 3, Seed: 7,
		Eager: eager, MaxGradientNorm: r.clip, MicroBatch: r.microBatch,
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			return ops.CrossEntropy(s, model.Forward(s, in[0]), in[1])
		},
	}
}

func variablesOf(job train.Job) []*variable.Variable {
	all := slices.Concat(job.Optimizer.Parameters(), job.Optimizer.State())
	if job.Reducer != nil {
		all = append(all, job.Reducer.State()...)
	}
	return all
}

func destroy(job train.Job) {
	for _, v := range variablesOf(job) {
		v.Destroy(context.Background())
	}
}

// digestOf hashes a job's variables, once it has checked that all replicas agree on them.
func digestOf(t *testing.T, job train.Job) string {
	t.Helper()
	hash, ctx := sha256.New(), context.Background()
	if err := variable.CheckMirrored(ctx, variablesOf(job)); err != nil {
		t.Error(err)
	}
	if err := variable.WriteWeights(ctx, hash, variablesOf(job)); err != nil {
		t.Error(err)
	}
	return fmt.Sprintf("%.8x", hash.Sum(nil))
}

// finished runs a job to its end, and returns the digest of its variables, which it destroys.
func finished(t *testing.T, job train.Job) string {
	t.Helper()
	defer destroy(job)
	if _, err := train.Fit(context.Background(), job); err != nil {
		t.Error(err)
	}
	return digestOf(t, job)
}

func cpus(t *testing.T, n int, options ...cpu.Option) (devices []customdevice.Device) {
	for i := range n {
		devices = append(devices, kit.CPU(t, i, options...))
	}
	return devices
}

// wrapEvery wraps the first device and each nth after it, so that those share nothing.
func wrapEvery(nth int, devices []customdevice.Device) []customdevice.Device {
	for i := 0; i < len(devices); i += nth {
		devices[i] = kit.Failing(devices[i], "none", nil)
	}
	return devices
}

// plainDigest is that of a job whose replicas each do all of their own work, op by op and on one core.
func (r recipe) plainDigest(t *testing.T, replicas int) string {
	return finished(t, r.job(kit.Over(t, wrapEvery(1, cpus(t, replicas, cpu.WithThreads(1)))...), true))
}

var arrangements = []struct {
	name string
	make func(t *testing.T, replicas int) customdevice.Device
}{
	{"unwrapped", func(t *testing.T, n int) customdevice.Device { return kit.Parallel(t, n) }},
	{"wrapped", func(t *testing.T, n int) customdevice.Device { return kit.Over(t, wrapEvery(1, cpus(t, n))...) }},
	{"mixed", func(t *testing.T, n int) customdevice.Device { return kit.Over(t, wrapEvery(3, cpus(t, n))...) }},
	{"nested", func(t *testing.T, n int) customdevice.Device {
		all := cpus(t, n)
		start, stop := n/4, n/4+(n+1)/2
		return kit.Over(t, slices.Concat(all[:start], []customdevice.Device{kit.Over(t, all[start:stop]...)}, all[stop:])...)
	}},
	{"listed twice", func(t *testing.T, n int) customdevice.Device {
		return kit.Over(t, slices.Repeat(cpus(t, (n+1)/2), 2)[:n]...)
	}},
	{"logged", func(t *testing.T, n int) customdevice.Device {
		all := cpus(t, n)
		all[n-1] = logging.New(all[n-1]) // which times each op, and so has no update put off
		return logging.New(kit.Over(t, all...))
	}},
}

func TestLargeWeightsHaveTheSameBitsHoweverReplicasAreArranged(t *testing.T) {
	for i, r := range kit.Size(recipes, recipes[:3]) {
		counts := kit.Size([]int{1, 2, 3, 5}, []int{3, 5, 2}[i%3:][:1])
		if i == 0 && !testing.Short() {
			counts = append(counts, 16)
		}
		for _, replicas := range counts {
			t.Run(fmt.Sprint(r.name, " on ", replicas), func(t *testing.T) {
				want := r.plainDigest(t, replicas)
				for j, a := range arrangements {
					turn := i + j + replicas
					for _, eager := range []bool{false, true} {
						// Traced steps on unwrapped devices have the most paths of their own, so they always run.
						if (eager || j > 0) && (eager && turn%2 == 0 || testing.Short() && turn%3 > 0) {
							continue
						}
						if got := finished(t, r.job(a.make(t, replicas), eager)); got != want {
							t.Errorf("%s, eager %v: got %s, want %s", a.name, eager, got, want)
						}
					}
				}
			})
		}
	}
}

func TestLargeWeightsHaveTheSameBitsInSeveralProcesses(t *testing.T) {
	spreads := [][]int{{2, 3}, {3, 1, 1}, {1, 2, 2}}
	for i, r := range recipes[:kit.Size(3, 1)] {
		want := r.plainDigest(t, 5)
		for _, eager := range kit.Size([]bool{false, true}, []bool{false}) {
			got := inProcesses(t, spreads[i], func(_ int, d customdevice.Device) string { return finished(t, r.job(d, eager)) })
			if got != want {
				t.Errorf("%s on %v, eager %v: got %s, want %s", r.name, spreads[i], eager, got, want)
			}
		}
	}
}

func TestLargeWeightsHaveTheSameBitsAfterAResume(t *testing.T) {
	for _, r := range recipes[kit.Size(0, 2):3] {
		folder := t.TempDir()
		first := inFolder(r.job(kit.Parallel(t, 3), false), folder)
		history(t, first, 2)
		destroy(first)
		second := inFolder(r.job(kit.Parallel(t, 3), false), folder)
		second.AfterStep = func(p train.Progress) error { kit.Equal(t, p.ResumedAt, 2); return nil }
		kit.Equal(t, finished(t, second), r.plainDigest(t, 3))
	}
}

// spreadJobs have kernels that are worth several cores.
var spreadJobs = map[string]func(customdevice.Device, bool) train.Job{
	"perceptron": func(d customdevice.Device, eager bool) train.Job {
		return withAdam.jobOf(d, eager, randomExamples(13, 1030), func(b *nn.Builder) nn.Layer {
			return nn.Sequential{nn.NewDense(b, "in", 1030, 72), nn.GELU(), nn.Dropout(0.1), nn.NewDense(b, "out", 72, 10)}
		})
	},
	"convolutions": func(d customdevice.Device, eager bool) train.Job {
		return withMomentum.jobOf(d, eager, randomExamples(13, 12, 12, 3), func(b *nn.Builder) nn.Layer {
			return nn.Sequential{
				nn.NewConv2D(b, "first", 3, 16, 3, ops.WithPadding(1)), nn.ReLU(), nn.MaxPool2D(2),
				nn.NewConv2D(b, "second", 16, 24, 3, ops.WithPadding(1)), nn.ReLU(), nn.Flatten(), nn.NewDense(b, "out", 6*6*24, 10),
			}
		})
	},
}

func TestTheNumberOfCoresChangesNoBitOfAJob(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	for name, job := range spreadJobs {
		for _, replicas := range kit.Size([]int{1, 2}, []int{2}) {
			runtime.GOMAXPROCS(1)
			want := finished(t, job(kit.Parallel(t, replicas), true))
			for i, c := range kit.Size([][2]int{{8, 0}, {2, 0}, {3, 0}, {8, 1}, {8, 2}, {8, 3}, {8, 8}}, [][2]int{{8, 0}}) {
				runtime.GOMAXPROCS(c[0])
				if got := finished(t, job(kit.Over(t, cpus(t, replicas, cpu.WithThreads(c[1]))...), i%3 == 2)); got != want {
					t.Errorf("%s on %d replicas, with GOMAXPROCS %d and WithThreads(%d): got %s, want %s", name, replicas, c[0], c[1], got, want)
				}
			}
		}
	}
}

// The hashes hold on all architectures. A new one needs a new arithmetic.Revision.
func TestWholeJobsHaveTheSameBitsEverywhere(t *testing.T) {
	want := map[string]string{"perceptron": "28a705212f70e9ed", "convolutions": "5b2d414c4bebbe29"}
	if cpu.Kernels() == "go" {
		want = map[string]string{"perceptron": "65169486b571837f", "convolutions": "604b27aeccc403b6"}
	}
	got := map[string]string{}
	for name, newJob := range spreadJobs {
		job, hash := newJob(kit.Parallel(t, 3), false), sha256.New()
		kit.Destroy(t, variablesOf(job)...)
		kit.Must(train.Fit(t.Context(), job))
		for _, value := range weights(t, job) {
			hash.Write(value.Bytes())
		}
		got[name] = fmt.Sprintf("%.8x", hash.Sum(nil))
	}
	kit.Equal(t, got, want)
}
