package parallel_test

import (
	"context"
	"math"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// leaves checks a vector on each replica, however deeply the devices are nested.
func leaves(t *testing.T, s *ops.Scope, x ops.Handle, want ...[]int) {
	t.Helper()
	joined := []int{}
	for replica, part := range want {
		kit.Equal(t, x.Type().ShapeOn(replica), tensor.Shape{len(part)})
		joined = append(joined, part...)
	}
	kit.Is(t, parallel.AllGather(s, x), joined)
}

func TestEveryCollectiveWorksOnHandlesFlatNestedAndByFallback(t *testing.T) {
	for _, d := range []customdevice.Device{kit.Parallel(t, 3), kit.Over(t, &kit.CopyOnly{}, kit.Parallel(t, 2))} {
		kit.Run(t, d, func(s *ops.Scope) {
			whole := []int{1, 2, 3, 4, 5}
			same, rows := parallel.Vary(s, ops.Const(s, whole)), parallel.Shard(s, whole)
			leaves(t, s, parallel.ReduceScatter(s, same, collective.Sum), []int{3, 6}, []int{9, 12}, []int{15})
			leaves(t, s, parallel.Reduce(s, ops.Slice(s, rows, 0, 0, 1), collective.Product, 1), []int{0}, []int{15}, []int{0})
			leaves(t, s, parallel.Gather(s, rows, 2), nil, nil, whole)
			leaves(t, s, parallel.Scatter(s, parallel.Gather(s, rows, 2), 2), whole[:2], whole[2:4], whole[4:])
			leaves(t, s, parallel.AllToAll(s, rows), []int{1, 3, 5}, []int{2, 4}, nil)
			leaves(t, s, parallel.Permute(s, rows, collective.Shift(3, -1)), whole[2:4], whole[4:], whole[:2])
			matrix := parallel.ReduceScatter(s, parallel.Vary(s, ops.Const(s, kit.M)), collective.Mean)
			kit.Is(t, parallel.AllGather(s, matrix), kit.M)
			all := parallel.AllReduceAll(s, []ops.Handle{same, parallel.DeviceIndex(s)}, collective.Max)
			kit.Is(t, all[0], whole)
			kit.Is(t, all[1], int32(2))
		})
	}
}

func TestHandlesReduceAlongTheSameTreeWhenNested(t *testing.T) {
	kit.Run(t, kit.Over(t, kit.CPU(t, 0), kit.Parallel(t, 3)), func(s *ops.Scope) {
		kit.Is(t, parallel.Sum(s, parallel.Shard(s, []float32{16777216, 1, -16777216, 1})), float32(1))
		kit.Is(t, parallel.AllReduce(s, parallel.Shard(s, []float64{1, 2, math.NaN(), 3}), collective.Min), []float64{math.NaN()})
		halves := ops.Cast(s, parallel.Shard(s, []float32{256, 1, 1, 0}), tensor.BFloat16)
		kit.Is(t, parallel.AllReduce(s, halves, collective.Sum), []tensor.BF16{tensor.NewBF16(258)})
	})
}

func TestExchangesRefuseWhatDoesNotFit(t *testing.T) {
	d := kit.Parallel(t, 2)
	for words, op := range map[string]func(*ops.Scope, ops.Handle) ops.Handle{
		"no rows to split": func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.AllToAll(s, ops.Sum(s, x)) },
		"root -1":          func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.Gather(s, x, -1) },
		"root 2":           func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.Scatter(s, x, 2) },
		"the root's shape": func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.Scatter(s, x, 0) },
		"replicas once":    func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.Permute(s, x, []int{0, 0}) },
		"different shapes": func(s *ops.Scope, x ops.Handle) ops.Handle { return parallel.ReduceScatter(s, x, collective.Sum) },
		"Vary": func(s *ops.Scope, _ ops.Handle) ops.Handle {
			return parallel.Reduce(s, ops.Const(s, 1), collective.Sum, 0)
		},
	} {
		kit.Refused(t, d, func(s *ops.Scope) { op(s, parallel.Shard(s, []int{1, 2, 3})) }, words)
	}
}

func TestABarrierHoldsReplicasAndALateOneIsNamedAtTheDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var lateness, passedAfter atomic.Int64
		start := time.Now()
		d := kit.Must(parallel.New([]customdevice.Device{
			kit.Before(kit.CPU(t, 0), "Iota", func(context.Context) error { passedAfter.Store(int64(time.Since(start))); return nil }),
			kit.Before(kit.CPU(t, 1), "Barrier", func(context.Context) error { time.Sleep(time.Duration(lateness.Load())); return nil }),
		}, parallel.WithCollectives(collective.WithTimeout(10*time.Second))))
		defer d.Close()
		step := func(s *ops.Scope) { parallel.Barrier(s); ops.Iota(s, 1) }
		lateness.Store(int64(time.Second))
		kit.Run(t, d, step)
		kit.Equal(t, time.Duration(passedAfter.Load()), time.Second)
		lateness.Store(int64(time.Minute))
		kit.Error(t, kit.Try(t, d, step), tensor.DeadlineExceeded, "without member 1", "collectives_test.go")
		stillWorks(t, d)
	})
}
