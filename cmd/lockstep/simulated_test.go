package main

import (
	"context"
	"crypto/sha256"
	"flag"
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
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

var mostRanks = flag.Int("ranks", 4, "the largest cluster on which to simulate a step")

// A simulatedMLP is the command's default job, with one replica a rank.
type simulatedMLP struct {
	steps int
	data  func(fields []any, rank, ranks int) (*dataset.Table, error)
}

// run returns the time of a step, from the end of the first to that of the last but one, which also compares the traces.
func (m simulatedMLP) run(t *testing.T, cluster testutil.Cluster) (step time.Duration, weights string) {
	training, _ := sampleExamples(t)
	s, err := testutil.Simulate(t, cluster, func(ctx context.Context, rank *testutil.Rank) error {
		d := kit.Must(parallel.Join(ctx, rank.Transport(), []customdevice.Device{rank.Device(cpu.New(0, cpu.WithThreads(1)))}))
		defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
		network, parameters, err := nn.Build(ctx, d, 0, mlp)
		kit.Must(0, err)
		kit.Must(train.Fit(ctx, train.Job{
			Data: kit.Must(m.data(training.fields(), rank.Index(), cluster.Ranks)), Steps: m.steps,
			Optimizer: kit.Must(train.NewSGD(ctx, parameters, train.WithMomentum(0.9))), Schedule: train.Constant(0.05),
			Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
				return ops.CrossEntropy(s, network.Forward(s, in[0]), in[1])
			},
			AfterStep: func(p train.Progress) error {
				rank.Mark(fmt.Sprint(p.Steps))
				return nil
			},
		}))
		hash := sha256.New()
		kit.Must(0, variable.WriteWeights(ctx, hash, parameters))
		if rank.Index() == 0 {
			weights = fmt.Sprintf("%x", hash.Sum(nil))
		}
		time.Sleep(time.Second) // until all are done, so that none needs the message that each would send to each
		return rank.Transport().Close()
	})
	kit.OK(t, err)
	return kit.Must(s.Between("1", fmt.Sprint(m.steps-1))).Time / time.Duration(m.steps-2), weights
}

func TestSimulatedScaling(t *testing.T) {
	kit.SkipIfShort(t)
	const us = time.Microsecond
	job := simulatedMLP{steps: 3, data: func(fields []any, _, _ int) (*dataset.Table, error) {
		return dataset.NewTable(fields, 256, dataset.WithLocalData())
	}}
	for name, cluster := range map[string]testutil.Cluster{
		"10 Gb/s": {MachineLink: testutil.Link{Latency: 25 * us, Bandwidth: 1.25e9}},
		"100 Gb/s": {
			RanksPerMachine: 8,
			RankLink:        testutil.Link{Latency: us / 2, Bandwidth: 10e9},
			MachineLink:     testutil.Link{Latency: 2 * us, Bandwidth: 12.5e9},
		},
	} {
		cluster.Processor = testutil.Processor{FLOPS: 100e9, Bandwidth: 10e9}
		var alone time.Duration
		for cluster.Ranks = 1; cluster.Ranks <= *mostRanks; cluster.Ranks *= 2 {
			step, _ := job.run(t, cluster)
			if cluster.Ranks == 1 {
				alone = step
			}
			efficiency := alone.Seconds() / step.Seconds()
			t.Logf("%s, %d ranks: %v a step, and an efficiency of %.0f%%", name, cluster.Ranks, step.Round(us), 100*efficiency)
			if cluster.Ranks > 1 && (efficiency >= 1 || efficiency < 0.4) {
				t.Errorf("%s, %d ranks: the efficiency is %.2f", name, cluster.Ranks, efficiency)
			}
		}
	}
}
