package train_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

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

// A stack is a job of equal dense layers.
type stack struct {
	layers, width, batch int
	replicas             int // of each rank, or 0 for one
	edit                 func(*train.Job)
}

const measuredSteps = 2

// simulate measures the steady steps of the job, in which each rank reads its own rows.
func (m stack) simulate(t *testing.T, cluster testutil.Cluster) testutil.Measurement {
	t.Helper()
	const warmSteps = 2
	inputs := kit.Must(tensor.Zeros(tensor.Float32, m.batch*(warmSteps+measuredSteps+1), m.width))
	simulation, err := testutil.Simulate(t, cluster, func(ctx context.Context, rank *testutil.Rank) error {
		var devices []customdevice.Device
		for i := range max(m.replicas, 1) {
			devices = append(devices, rank.Device(cpu.New(i)))
		}
		d := kit.Must(parallel.Join(ctx, rank.Transport(), devices))
		defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
		job := m.job(ctx, d, inputs)
		job.AfterStep = func(p train.Progress) error {
			rank.Mark(fmt.Sprint(p.Steps))
			return nil
		}
		_, err := train.Fit(ctx, job)
		return err
	})
	kit.OK(t, err)
	return kit.Must(simulation.Between(fmt.Sprint(warmSteps), fmt.Sprint(warmSteps+measuredSteps)))
}

func (m stack) job(ctx context.Context, d customdevice.Device, inputs *tensor.Tensor) train.Job {
	model, variables, err := nn.Build(ctx, d, 0, func(b *nn.Builder) (layers nn.Sequential) {
		for i := range m.layers {
			layers = append(layers, nn.NewDense(b, fmt.Sprint("layer", i), m.width, m.width), nn.Tanh())
		}
		return layers
	})
	kit.Must(0, err)
	start, stop := customdevice.Span(d)
	job := train.Job{
		Data: kit.Must(dataset.NewTable([]any{inputs}, m.batch, dataset.WithPartition(start, stop, customdevice.Replicas(d)))),
		Loss: func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			y := model.Forward(s, fields[0])
			return ops.Sum(s, ops.Mul(s, y, y), 1)
		},
		Optimizer: kit.Must(train.NewSGD(ctx, variables)), Schedule: train.Constant(0.01), Epochs: 1,
	}
	if m.edit != nil {
		m.edit(&job)
	}
	return job
}

func TestASteadyStepWaitsForOneAgreementOneSumAndOneVote(t *testing.T) {
	const latency = 50 * time.Microsecond
	small, large := stack{layers: 2, width: 16, batch: 130}, stack{layers: 3, width: 256, batch: 130}
	whole, parts, pairs := small, small, large
	whole.edit = func(job *train.Job) {
		job.Data = kit.Must(dataset.NewTable([]any{kit.Must(tensor.Zeros(tensor.Float32, 5*small.batch, small.width))}, small.batch))
	}
	parts.edit = func(job *train.Job) { whole.edit(job); job.MicroBatch = 40 }
	pairs.replicas = 2
	for name, c := range map[string]struct {
		stack
		latencies map[int]int // by ranks
	}{
		"small":               {small, map[int]int{2: 3, 8: 9, 64: 18}},
		"large":               {large, map[int]int{2: 4, 8: 11, 64: 20}},
		"whole batches":       {whole, map[int]int{2: 3, 8: 9}},
		"micro-batches":       {parts, map[int]int{2: 3, 8: 9}},
		"two replicas a rank": {pairs, map[int]int{2: 4, 8: 11}},
	} {
		for ranks, most := range c.latencies {
			if ranks > 8 && (testing.Short() || name == "large" && !kit.Long()) {
				continue
			}
			m := c.simulate(t, testutil.Cluster{Ranks: ranks, MachineLink: testutil.Link{Latency: latency / 2}})
			waited := float64(m.Time) / float64(measuredSteps*latency)
			t.Logf("%s on %d ranks: %v latencies, and %d messages a rank", name, ranks, waited, int(m.Messages)/ranks/measuredSteps)
			if waited == 0 || waited > float64(most) {
				t.Errorf("%s on %d ranks: a step waited for %v latencies, want at most %d", name, ranks, waited, most)
			}
		}
	}
}

func TestTrafficFollowsMachinesAndNotReplicas(t *testing.T) {
	bytes := func(replicas int) float64 {
		return float64(stack{layers: 2, width: 256, batch: 32, replicas: replicas}.simulate(t, testutil.Cluster{Ranks: 4}).Bytes)
	}
	one := bytes(1)
	for replicas, most := range map[int]float64{8: 1.001, 3: 1.501} { // three do not make a subtree
		if got := bytes(replicas) / one; got > most {
			t.Errorf("%d replicas a rank send %.3f times the bytes of one", replicas, got)
		}
	}
}

func TestMostOfAReductionHidesBehindTheBackwardPass(t *testing.T) {
	kit.SkipIfShort(t)
	const flops = 1e9
	for name, c := range map[string]struct {
		ranks, bytesEach int
		edit             func(*train.Job)
	}{
		"plain":    {ranks: 2, bytesEach: 4},
		"on four":  {ranks: 4, bytesEach: 4},
		"bfloat16": {ranks: 2, bytesEach: 2, edit: func(job *train.Job) { job.Reducer = train.BFloat16Reducer() }},
	} {
		if c.ranks > 2 && !kit.Long() {
			continue
		}
		model := stack{layers: 16, width: 512, batch: 4 * c.ranks, edit: c.edit}
		weights := float64(model.layers * model.width * model.width)
		backward := 2 * 2 * 4 * weights / flops // two products for each layer, of four rows
		sent := float64(c.bytesEach) * weights * 2 * float64(c.ranks-1) / float64(c.ranks)
		link, processor := testutil.Link{Bandwidth: sent / backward}, testutil.Processor{FLOPS: flops}
		seconds := func(cluster testutil.Cluster) float64 {
			cluster.Ranks = c.ranks
			return model.simulate(t, cluster).Time.Seconds() / measuredSteps
		}
		computing, reducing := seconds(testutil.Cluster{Processor: processor}), seconds(testutil.Cluster{MachineLink: link})
		hidden := (computing + reducing - seconds(testutil.Cluster{Processor: processor, MachineLink: link})) / reducing
		t.Logf("%s: reducing takes %.2f of the backward pass, and %.0f%% of it is hidden", name, reducing/backward, 100*hidden)
		if hidden < 0.6 || reducing < 0.95*backward || reducing > 1.05*backward {
			t.Errorf("%s: of %v s of reducing, %.0f%% are hidden behind a backward pass of %v s", name, reducing, 100*hidden, backward)
		}
	}
}

// bucketedJob has gradients for six buckets, and may put a layer between them.
func bucketedJob(d customdevice.Device, eager bool, between func(*nn.Builder, string) nn.Layer) train.Job {
	const width = 520
	job := withAdam.jobOf(d, eager, randomExamples(13, width), func(b *nn.Builder) nn.Layer {
		var layers nn.Sequential
		for i := range 6 {
			layers = append(layers, nn.NewDense(b, fmt.Sprint("dense", i), width, width), between(b, fmt.Sprint("between", i)))
		}
		return layers
	})
	job.Steps = 2 // of 11 examples, and of 2
	return job
}

func TestBucketsInTheBackgroundChangeNoBit(t *testing.T) {
	for name, between := range map[string]func(*nn.Builder, string) nn.Layer{
		"plain": func(*nn.Builder, string) nn.Layer { return nn.Tanh() },
		"with collectives between": func(*nn.Builder, string) nn.Layer {
			return nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Sub(s, ops.Tanh(s, x), parallel.Mean(s, x, 0)) })
		},
	} {
		want := finished(t, bucketedJob(kit.Parallel(t, 4), true, between))
		for _, widths := range kit.Size([][]int{{1, 3}, {2, 1, 1}}, [][]int{{1, 3}}) {
			got := inProcesses(t, widths, func(_ int, d customdevice.Device) string { return finished(t, bucketedJob(d, false, between)) })
			if got != want {
				t.Errorf("%s on %v replicas: got %s, want %s", name, widths, got, want)
			}
		}
	}
}

// A cutTransport fails one of its large sends.
type cutTransport struct {
	collective.Transport
	left atomic.Int64
}

func (c *cutTransport) Send(ctx context.Context, to int, header, payload []byte) error {
	if len(payload) > 100_000 && c.left.Add(-1) == 0 {
		return errors.New("the cable is cut")
	}
	return c.Transport.Send(ctx, to, header, payload)
}

func TestABucketThatFailsInTheBackgroundFailsOnlyItsStep(t *testing.T) {
	tanh := func(*nn.Builder, string) nn.Layer { return nn.Tanh() }
	want := finished(t, bucketedJob(kit.Parallel(t, 3), false, tanh))
	for _, send := range kit.Size([]int64{1, 5, 12}, []int64{5}) {
		synctest.Test(t, func(t *testing.T) {
			var processes sync.WaitGroup
			for process, transport := range testutil.MemoryTransports(2) {
				processes.Go(func() {
					own := &cutTransport{Transport: transport}
					d := kit.Must(parallel.Join(t.Context(), own, cpu.Devices(2-process)))
					defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
					job := bucketedJob(d, false, tanh)
					own.left.Store(send * int64(process))
					_, err := train.Fit(t.Context(), job)
					kit.Error(t, err, tensor.Unavailable, "step 1", "the cable is cut")
					kit.Equal(t, finished(t, job), want)
				})
			}
			processes.Wait()
		})
	}
}

func TestOneProcessEndsTheJobForAllAfterTheSameStep(t *testing.T) {
	for _, cause := range []error{train.ErrStop, context.Canceled} {
		for after := 1; after <= 3; after++ { // within an epoch, at its end, and at the job's
			folder := t.TempDir()
			inProcesses(t, []int{1, 2, 1}, func(process int, d customdevice.Device) any {
				job := withAdam.job(d, false)
				defer destroy(job)
				job.Checkpoints = variable.NewCheckpoints(variable.Folder(folder))
				job.AfterStep = func(p train.Progress) error {
					return map[bool]error{true: cause}[process == 1 && p.Steps == after]
				}
				p, err := train.Fit(context.Background(), job)
				kit.Equal(t, p.Steps, after)
				saved, restoreErr := job.Checkpoints.Restore(context.Background(), variablesOf(job))
				if errors.Is(cause, train.ErrStop) {
					kit.Equal(t, errors.Join(err, restoreErr), nil)
					kit.Equal(t, saved.Step, after)
				} else {
					kit.Equal(t, tensor.CodeOf(err), tensor.Canceled)
					kit.Error(t, restoreErr, variable.ErrNoCheckpoint)
				}
				return nil
			})
		}
	}
}

func TestWhatOnlyTheVoteComparesChangesNoVariable(t *testing.T) {
	for want, edit := range map[string]func(job *train.Job, process int){
		"the learning rate, but process 0 has 1, and process 1 has 2": func(job *train.Job, process int) {
			job.Schedule = train.Constant(float64(1 + process))
		},
		"the whole batch": func(job *train.Job, process int) {
			job.Data = kit.Must(dataset.NewTable([]any{kit.Must(tensor.Zeros(tensor.Float32, 2, 64)), []int{0, process}}, 2))
		},
		"such as the whole batch": func(job *train.Job, process int) { // in a part whose claim is not spelt out
			labels := append(make([]int, 19), process)
			job.Data, job.MicroBatch = kit.Must(dataset.NewTable([]any{kit.Must(tensor.Zeros(tensor.Float32, 20, 64)), labels}, 20)), 1
		},
	} {
		for _, sharded := range []bool{false, true} {
			inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) any {
				job := withAdam.job(d, false)
				defer destroy(job)
				edit(&job, process)
				before := digestOf(t, job)
				_, err := train.Fit(context.Background(), job)
				kit.Error(t, err, tensor.InvalidArgument, want)
				kit.Equal(t, strings.Contains(err.Error(), "network_test.go:"), job.MicroBatch == 0)
				kit.Equal(t, digestOf(t, job), before)
				return nil
			}, shardingIf(sharded))
		}
	}
}

func TestEvaluatingInOneProcessAloneIsRefused(t *testing.T) {
	inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) any {
		job := withAdam.job(d, false)
		if process == 0 {
			job.AfterStep = func(train.Progress) error {
				_, err := train.Evaluate(context.Background(), d, job.Data, job.Loss)
				return err
			}
		}
		_, err := train.Fit(context.Background(), job)
		kit.Error(t, err, tensor.InvalidArgument, "gone different ways", "to evaluate")
		return nil
	})
}

// A stalling source gives one batch, and then waits for more, as a queue does.
type stalling struct{ dataset.Source }

func (s stalling) Epoch(ctx context.Context, from dataset.Cursor) iter.Seq2[dataset.Batch, error] {
	return func(yield func(dataset.Batch, error) bool) {
		for batch, err := range s.Source.Epoch(ctx, from) {
			if yield(batch, err) {
				<-ctx.Done()
				yield(dataset.Batch{}, ctx.Err())
			}
			return
		}
	}
}

func TestAStopDoesNotWaitForTheOthersNextBatch(t *testing.T) {
	inProcesses(t, []int{1, 1, 1}, func(process int, d customdevice.Device) any {
		job, start := withAdam.job(d, false), time.Now()
		job.Data = stalling{job.Data}
		job.AfterStep = func(train.Progress) error { return map[int]error{1: train.ErrStop}[process] }
		p, err := train.Fit(context.Background(), job)
		kit.Equal(t, []any{p.Steps, err, time.Since(start)}, []any{1, nil, time.Duration(0)})
		return nil
	})
}

func TestProcessesOfDifferentJobsAreToldWhatDiffers(t *testing.T) {
	for want, edit := range map[string]func(job *train.Job, process int){
		"process 0 has come to a checkpoint or to the job's end": func(job *train.Job, process int) { job.Steps = 1 + process },
		"micro-batches": func(job *train.Job, process int) { job.MicroBatch = 4 * process },
		"eager":         func(job *train.Job, process int) { job.Eager = process == 1 },
	} {
		inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) any {
			job := withAdam.job(d, false)
			edit(&job, process)
			_, err := train.Fit(context.Background(), job)
			kit.Error(t, err, tensor.InvalidArgument, want)
			return nil
		})
	}
}

func TestBFloat16SavesAQuarterWhereProcessesAddUpTheirReplicas(t *testing.T) {
	for _, ranks := range []int{2, 4} {
		model, cluster := stack{layers: 3, width: 256, batch: 16, replicas: 2}, testutil.Cluster{Ranks: ranks}
		plain := model.simulate(t, cluster).Bytes
		model.edit = func(job *train.Job) { job.Reducer = train.BFloat16Reducer() }
		if ratio := float64(model.simulate(t, cluster).Bytes) / float64(plain); ratio > 0.755 {
			t.Errorf("%d ranks send %.3f of the bytes", ranks, ratio)
		}
	}
}
