package testutil_test

import (
	"bytes"
	"context"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

func TestTheJobOfTheManualRecovers(t *testing.T) {
	kit.SkipIfShort(t)
	program := func(ctx context.Context, rank *testutil.Rank) ([]byte, error) {
		device, err := parallel.Join(ctx, rank.Transport(), []customdevice.Device{rank.Device(cpu.New(0))})
		if err != nil {
			return nil, err
		}
		defer device.Close() //nolint:errcheck // over CPU devices, it cannot fail
		job, err := newJob(ctx, device)
		if err != nil {
			return nil, err
		}
		job.Checkpoints, job.CheckpointEvery = variable.NewCheckpoints(rank.Store()), 3
		job.AfterStep = func(p train.Progress) error { return rank.Record(p.Steps, job.Variables) }
		if _, err := train.Fit(ctx, job); err != nil {
			return nil, err
		}
		var weights bytes.Buffer
		err = variable.WriteWeights(ctx, &weights, job.Variables)
		return weights.Bytes(), err
	}
	if err := testutil.CheckRecovery(t, testutil.Cluster{Ranks: 3}, program, testutil.WithSeeds(20)); err != nil {
		t.Error(err)
	}
}
