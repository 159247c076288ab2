package train_test

import (
	"context"
	"fmt"
	"testing"
	"time"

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
	t.Parallel()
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
		"small":               {small, map[int]int{2: 3, 5: 9, 8: 9, 64: 18}},
		"large":               {large, map[int]int{2: 4, 8: 11, 64: 20}},
		"whole batches":       {whole, map[int]int{2: 3, 8: 9}},
		"micro-batches":       {parts, map[int]int{2: 3, 8: 9}},
		"two replicas a rank": {pairs, map[int]int{2: 4, 8: 11}},
	} {
		for ranks, most := range c.latencies {
			if ranks > 8 && testing.Short() {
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
	t.Parallel()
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
	t.Parallel()
	const flops = 1e9
	for name, c := range map[string]struct {
		ranks, bytesEach int
		edit             func(*train.Job)
	}{
		"plain":    {ranks: 2, bytesEach: 4},
		"on four":  {ranks: 4, bytesEach: 4},
		"bfloat16": {ranks: 2, bytesEach: 2, edit: func(job *train.Job) { job.Reducer = train.BFloat16Reducer() }},
	} {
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
