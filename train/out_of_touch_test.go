package train_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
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

// A call whose message is late times out in one rank, and may succeed in the other.
func TestWhicheverMessageIsLateBothRanksBlameTheTimeout(t *testing.T) {
	f := faultedJob{sharded: true}
	run := func(slow int, late int64) (errs [2]error, sent int64) {
		_, err := testutil.Simulate(t, testutil.Cluster{Ranks: 2}, func(ctx context.Context, rank *testutil.Rank) error {
			own := &lossyTransport{Transport: rank.Transport(), lost: late, delay: 90 * time.Second}
			waiting := parallel.WithCollectives(collective.WithTimeout(time.Minute), collective.WithStallWarning(time.Hour, quiet))
			d := kit.Must(parallel.Join(ctx, own, []customdevice.Device{rank.Device(cpu.New(0))}, waiting, shardingIf(true)))
			defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
			job := kit.Must(f.job(ctx, d))
			job.Steps, job.Checkpoints = 2, variable.NewCheckpoints(rank.Store())
			own.armed.Store(rank.Index() == slow)
			_, errs[rank.Index()] = train.Fit(ctx, job)
			if own.armed.Swap(false) {
				sent = own.sent.Load()
			}
			return nil
		})
		kit.OK(t, err)
		return errs, sent
	}
	for slow := range 2 {
		_, messages := run(slow, 0)
		for late := int64(1); late <= messages; late += kit.Size[int64](1, 7) {
			errs, _ := run(slow, late)
			blamesOther := func(err error) bool { return err != nil && !strings.Contains(err.Error(), "waited 1m0s") }
			if slices.ContainsFunc(errs[:], blamesOther) {
				t.Errorf("with message %d of rank %d late: %q", late, slow, errs)
			}
		}
	}
}

func TestAnInitializerThatFailsInOneProcessFailsTheBuildInAll(t *testing.T) {
	inProcesses(t, []int{1, 2}, func(process int, d customdevice.Device) any {
		_, _, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) any {
			b.Parameter("first", nil, 2)
			return b.Parameter("second", func(s *ops.Scope, zeros ops.Handle) ops.Handle {
				if process == 1 {
					return s.Fail("draw", tensor.ResourceExhausted)
				}
				return zeros
			}, 2)
		})
		kit.Error(t, err, tensor.ResourceExhausted, `parameter "second"`)
		return kit.Must(variable.New(t.Context(), d, "next", 1)).Name()
	})
}

func TestOneProcessCanDestroyAVariableAlone(t *testing.T) {
	inProcesses(t, []int{1, 2}, func(process int, d customdevice.Device) any {
		v := kit.Must(variable.New(t.Context(), d, "v", make([]float32, 10_000)))
		if process == 1 {
			v.Destroy(t.Context())
		}
		return fmt.Sprint(kit.Must(variable.New(t.Context(), d, "next", 1)).Type())
	}, shardingIf(true))
}
