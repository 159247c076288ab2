package train_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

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

// inProcesses runs a program in a process for each width, with that many replicas, and returns the first one's result.
func inProcesses[T any](t *testing.T, widths []int, program func(process int, d customdevice.Device) T, options ...parallel.Option) T {
	results := make([]T, len(widths))
	t.Context().Done() // which makes its channel outside any bubble, so that programs in several can use the context
	synctest.Test(t, func(t *testing.T) {
		var processes sync.WaitGroup
		for process, transport := range testutil.MemoryTransports(len(widths)) {
			processes.Go(func() {
				d := kit.Must(parallel.Join(t.Context(), transport, cpu.Devices(widths[process]), options...))
				defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
				results[process] = program(process, d)
			})
		}
		processes.Wait()
	})
	return results[0]
}

// examples returns the rows from start up to stop of an endless table, in which all differ.
func examples(start, stop int) []any {
	var values []float32
	for i := 3 * start; i < 3*stop; i++ {
		values = append(values, float32(i*i%17)/8-1)
	}
	return []any{kit.Must(tensor.New(values, stop-start, 3))}
}

// noisyJob draws twice for each example, and may normalize between the draws.
func noisyJob(d customdevice.Device, data dataset.Source, microBatch int, normalized bool) train.Job {
	model, variables, err := nn.Build(context.Background(), d, 1, func(b *nn.Builder) nn.Layer {
		layers := nn.Sequential{nn.NewDense(b, "in", 3, 5), nn.Dropout(0.4), nn.Tanh(), nn.NewDense(b, "out", 5, 3)}
		if normalized {
			layers[2] = nn.NewBatchNorm(b, "norm", 5)
		}
		return layers
	})
	return train.Job{
		Device: d, Data: data, Epochs: 2, Seed: 3, Schedule: train.Constant(0.1), MicroBatch: microBatch, Variables: kit.Must(variables, err),
		Optimizer: kit.Must(train.NewSGD(context.Background(), variables)),
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			target := ops.Add(s, in[0], ops.RandomNormal(s, in[0]))
			train.Report(s, "target", target)
			return nn.SquaredError(s, model.Forward(s, in[0]), target)
		},
	}
}

// An ending is where a job has come to.
type ending struct {
	Progress  train.Progress
	Variables []*tensor.Tensor
}

func endingOf(job train.Job) (e ending) {
	e.Progress = kit.Must(train.Fit(context.Background(), job))
	for _, v := range job.Variables {
		e.Variables = append(e.Variables, kit.Must(ops.Eval(context.Background(), nil, v.Read)))
	}
	return e
}

func TestMicroBatchesGiveTheSameBitsWhereverTheRowsAreRead(t *testing.T) {
	type layout struct {
		rows, batch, microBatch int
		widths                  []int
		normalized, eager       bool
	}
	layouts := []layout{{8, 8, 4, []int{1, 1}, false, false}, {21, 12, 4, []int{2, 1}, true, false}, {3, 2, 1, []int{1, 2, 1}, false, true}}
	random := rand.New(rand.NewPCG(1, 2))
	for range kit.Size(12, 1) {
		widths := []int{1 + random.IntN(3), 1 + random.IntN(2), 1}[:2+random.IntN(2)]
		layouts = append(layouts, layout{1 + random.IntN(20), 1 + random.IntN(13), 1 + random.IntN(5), widths, false, random.IntN(2) == 0})
	}
	for _, l := range layouts {
		t.Run(fmt.Sprint(l), func(t *testing.T) {
			table := func(options ...dataset.Option) dataset.Source {
				return kit.Must(dataset.NewTable(examples(0, l.rows), l.batch, append(options, dataset.WithShuffle(1))...))
			}
			replicas := 0
			for _, width := range l.widths {
				replicas += width
			}
			together := kit.Over(t, cpu.Devices(replicas)...)
			want := endingOf(noisyJob(together, table(), l.microBatch, l.normalized))
			kit.Equal(t, want, inProcesses(t, l.widths, func(_ int, d customdevice.Device) ending {
				start, stop := customdevice.Span(d)
				job := noisyJob(d, table(dataset.WithPartition(start, stop, replicas)), l.microBatch, l.normalized)
				job.Eager = l.eager
				return endingOf(job)
			}))
			alone := noisyJob(cpu.New(0), table(), 0, l.normalized)
			if l.normalized {
				alone.MicroBatch = l.microBatch
			}
			kit.Equal(t, want, endingOf(alone), testutil.TensorsWithin(1e-4, 1e-5))
		})
	}
}

func TestMicroBatchesOfLocalDataDrawWhatTheWholeBatchWouldAndStayInTheirProcess(t *testing.T) {
	for _, bounds := range [][]int{{0, 8, 16, 24}, {0, 11, 11, 14}, {0, 1, 8, 17}} {
		run := func(microBatch int, eager bool) ending {
			return inProcesses(t, []int{1, 2, 1}, func(process int, d customdevice.Device) ending {
				job := noisyJob(d, kit.Must(dataset.NewTable(examples(bounds[process], bounds[process+1]), 4, dataset.WithLocalData())), microBatch, false)
				seen, loss := kit.Must(variable.New(context.Background(), d, "seen", float32(0), variable.WithValuePerDevice())), job.Loss
				job.Eager, job.Loss = eager, func(s *ops.Scope, in []ops.Handle) ops.Handle {
					seen.AssignAdd(s, ops.Sum(s, in[0]))
					return loss(s, in)
				}
				e := endingOf(job)
				ofFirst := func(s *ops.Scope) ops.Handle { return parallel.Broadcast(s, seen.Read(s), 0) }
				e.Variables = append(e.Variables, kit.Must(ops.Eval(context.Background(), d, ofFirst)))
				return e
			})
		}
		whole := run(0, false)
		for _, microBatch := range kit.Size([]int{1, 5}, []int{5}) {
			traced := run(microBatch, false)
			kit.Equal(t, traced, whole, testutil.TensorsWithin(1e-4, 1e-5))
			kit.Equal(t, traced, run(microBatch, true))
		}
	}
}

func TestMicroBatchesAreEven(t *testing.T) {
	job := noisyJob(kit.Over(t, cpu.Devices(2)...), kit.Must(dataset.NewTable(examples(0, 10), 9, dataset.WithoutShortBatch())), 4, true)
	loss, rows := job.Loss, []int{}
	job.Eager, job.Loss = true, func(s *ops.Scope, in []ops.Handle) ops.Handle {
		rows = append(rows, in[0].Len()/3)
		return loss(s, in)
	}
	_, err := train.Fit(t.Context(), job)
	kit.OK(t, err)
	kit.Equal(t, rows, slices.Repeat([]int{3}, 6))
}

func TestManyMicroBatchesCostWhatFewDoForEach(t *testing.T) {
	kit.SkipIfShort(t)
	type cost struct {
		allocated, live int64 // on the host, and what is left of that when the update begins
		largestGraph    int
		allReduces      int64
		ending          ending
	}
	measure := func(parts int, eager bool) (c cost) {
		var allReduces atomic.Int64
		counting := customdevice.Intercept(cpu.New(0, cpu.WithMemoryLimit(64<<10)), func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
			names := []string{call.Name()}
			if g := call.Op.Graph(); g != nil {
				c.largestGraph = max(c.largestGraph, len(g.Nodes()))
				for _, n := range g.Nodes() {
					names = append(names, n.Op.Name)
				}
			}
			for _, name := range names {
				if name == "AllReduce" {
					allReduces.Add(1)
				}
			}
			return next(ctx, call)
		}, customdevice.WithWholeCalls())
		job := noisyJob(counting, kit.Must(dataset.NewTable(examples(0, parts), parts)), 1, false)
		var before, during runtime.MemStats
		job.Epochs, job.Eager, job.Optimizer = 1, eager, hooked{job.Optimizer, func() {
			runtime.GC()
			runtime.ReadMemStats(&during)
		}}
		runtime.GC()
		runtime.ReadMemStats(&before)
		c.ending = endingOf(job)
		c.allocated, c.live, c.allReduces = int64(during.TotalAlloc-before.TotalAlloc), int64(during.HeapAlloc)-int64(before.HeapAlloc), allReduces.Load()
		return c
	}
	var endings []ending
	for _, eager := range []bool{false, true} {
		few, many := measure(400, eager), measure(4000, eager)
		if many.allocated > 11*few.allocated || many.live > 2<<20 || many.largestGraph != few.largestGraph || many.allReduces > 2 {
			t.Errorf("eager is %v: ten times the parts allocate %d bytes for %d, keep %d, have a graph of %d ops for %d, and make %d all-reduces",
				eager, many.allocated, few.allocated, many.live, many.largestGraph, few.largestGraph, many.allReduces)
		}
		endings = append(endings, many.ending)
	}
	kit.Equal(t, endings[0], endings[1])
}

func TestVeryManyMicroBatchesKeepTheirPrecision(t *testing.T) {
	kit.SkipIfShort(t)
	const parts = 30_000
	job, w := slopeJob(kit.CPU(t, 0), nil)
	kit.Destroy(t, w)
	loss := job.Loss
	job.Data, job.Steps, job.MicroBatch = kit.Must(dataset.NewTable([]any{slices.Repeat([]float32{parts / 10}, parts)}, parts)), 1, 1
	job.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle {
		train.Report(s, "x", in[0])
		return loss(s, in)
	}
	kit.Equal(t, kit.Must(train.Fit(t.Context(), job)).Metrics["x"], parts/10)
	kit.Equal(t, scalarOf(w), -parts/10, testutil.TensorsWithin(1e-4, 0))
}

// hooked is an optimizer that calls a function before each update.
type hooked struct {
	train.Optimizer
	hook func()
}

func (h hooked) Update(s *ops.Scope, gradients []ops.Handle, rate ops.Handle) {
	h.hook()
	h.Optimizer.Update(s, gradients, rate)
}
