package testutil_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
)

// newJob returns ten steps of a small model.
func newJob(ctx context.Context, device customdevice.Device) (train.Job, error) {
	inputs, labels := slices.Repeat([][]float32{{0, 0}, {0, 1}, {1, 0}, {1, 1}}, 512), slices.Repeat([]int{0, 1, 1, 0}, 512)
	model, variables, err := nn.Build(ctx, device, 0, func(b *nn.Builder) nn.Layer {
		return nn.Sequential{nn.NewDense(b, "hidden", 2, 16), nn.Tanh(), nn.NewDense(b, "out", 16, 2)}
	})
	if err != nil {
		return train.Job{}, err
	}
	optimizer, err := train.NewAdam(ctx, variables)
	return train.Job{
		Data: kit.Must(dataset.NewTable([]any{inputs, labels}, 128)),
		Loss: func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			return nn.CrossEntropy(s, model.Forward(s, fields[0]), fields[1])
		},
		Optimizer: optimizer,
		Variables: variables,
		Schedule:  train.Constant(0.05),
		Steps:     10,
	}, err
}

// steadySteps measures five steps of Fit.
func steadySteps(t *testing.T, cluster testutil.Cluster) (testutil.Measurement, error) {
	simulation, err := testutil.Simulate(t, cluster, func(ctx context.Context, rank *testutil.Rank) error {
		device, err := parallel.Join(ctx, rank.Transport(), []customdevice.Device{rank.Device(cpu.New(0))})
		if err != nil {
			return err
		}
		defer device.Close() //nolint:errcheck // over CPU devices, it cannot fail
		job, err := newJob(ctx, device)
		if err != nil {
			return err
		}
		job.AfterStep = func(p train.Progress) error {
			rank.Mark(fmt.Sprint("step ", p.Steps))
			return nil
		}
		_, err = train.Fit(ctx, job)
		return err
	})
	if err != nil {
		return testutil.Measurement{}, err
	}
	return simulation.Between("step 3", "step 8")
}

func TestWithLatencyAloneAStepTakesItsRounds(t *testing.T) {
	for _, ranks := range []int{2, 8} {
		m, err := steadySteps(t, testutil.Cluster{Ranks: ranks, MachineLink: testutil.Link{Latency: 25 * us}})
		kit.OK(t, err)
		t.Logf("a step on %d ranks takes %v rounds", ranks, float64(m.Rounds)/5)
		if m.Rounds == 0 || m.Time != time.Duration(m.Rounds)*50*us {
			t.Errorf("on %d ranks, %d rounds of 50µs took %v", ranks, m.Rounds, m.Time)
		}
	}
}

func TestAStragglerHoldsUpEveryStep(t *testing.T) {
	cluster := testutil.Cluster{
		Ranks: 8, RanksPerMachine: 2, MachinesPerRack: 2,
		RankLink:    testutil.Link{Latency: time.Microsecond, Bandwidth: 50e9},
		MachineLink: testutil.Link{Latency: 10 * time.Microsecond, Bandwidth: 3e9, Jitter: time.Microsecond},
		RackLink:    testutil.Link{Latency: 20 * time.Microsecond, Bandwidth: 3e9},
		Processor:   testutil.Processor{FLOPS: 100e9, Bandwidth: 10e9},
	}
	even, err := steadySteps(t, cluster)
	kit.OK(t, err)
	cluster.Slowdowns = map[int]float64{3: 1000}
	uneven, err := steadySteps(t, cluster)
	kit.OK(t, err)
	if uneven.Time < even.Time*5/4 || uneven.Bytes != even.Bytes {
		t.Errorf("with a straggler, %d bytes took %v; without, %d took %v", uneven.Bytes, uneven.Time, even.Bytes, even.Time)
	}
}
