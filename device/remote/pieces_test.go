package remote_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

// callAroundASum has one piece on each side of an all-reduce and an all-gather after them. Its third replica has no rows.
func callAroundASum(t *testing.T, d device) {
	f := function.New("around", func(s scope, in []ops.Handle) []ops.Handle {
		total := parallel.Sum(s, ops.Neg(s, in[0]))
		return []ops.Handle{parallel.AllGather(s, ops.Abs(s, ops.Add(s, in[0], total)))}
	})
	kit.Run(t, d, func(s scope) { kit.Is(t, f.Call(s, parallel.Shard(s, []float32{1, 2}))[0], []float32{2, 1}) })
}

func TestAnOlderWorkerGetsThePiecesThatItKnows(t *testing.T) {
	t.Parallel()
	var calls atomic.Int32
	counted := customdevice.Intercept(cpu.New(0), func(ctx context.Context, c customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if c.Op.Name == customdevice.OpCall {
			calls.Add(1)
		}
		return next(ctx, c)
	}, customdevice.WithWholeCalls())
	older := task(connect(t, listen(t, counted, remote.AsFirstRelease("Abs"))), 0)
	callAroundASum(t, kit.Over(t, cpu.New(0), older, older))
	kit.Equal(t, calls.Load(), 2)
}

func TestNoCollectiveIsNativeBesideAWorker(t *testing.T) {
	t.Parallel()
	for _, release := range []remote.Option{nil, remote.AsFirstRelease()} {
		fabric := &kit.Fabric{}
		worker := task(connect(t, listen(t, fabric.Attach(cpu.New(0), "fabric"), release)), 0)
		callAroundASum(t, kit.Over(t, fabric.Attach(cpu.New(0), "fabric"), worker, worker))
		kit.Equal(t, fabric.Calls.Load(), 0)
	}
}
