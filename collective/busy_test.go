package collective_test

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

// keepBusy runs goroutines that never block until the test ends, and returns a count of their work.
func keepBusy(t testing.TB, goroutines int) *atomic.Int64 {
	var work atomic.Int64
	var over atomic.Bool
	var running sync.WaitGroup
	for range goroutines {
		running.Go(func() {
			for !over.Load() {
				work.Add(1)
			}
		})
	}
	t.Cleanup(func() {
		over.Store(true)
		running.Wait()
	})
	return &work
}

// allReduces has two members do small all-reduces, and the first call after once each is done.
func allReduces(t testing.TB, rounds int, after func()) {
	kit.OK(t, collective.Run(t.Context(), 2, func(ctx context.Context, c *collective.Comm) error {
		values := make([]float32, 16)
		for range rounds {
			if err := collective.AllReduce(ctx, c, values, values, collective.Sum); err != nil {
				return err
			}
			if c.Rank() == 0 {
				after()
			}
		}
		return nil
	}))
}

// On one core, a busy goroutine gets work done during a round only if that round has lost the core to it.
func TestWaitingDoesNotLoseTheCoreToBusyGoroutines(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	const rounds = 200
	for name, run := range map[string]func(t *testing.T, after func()){
		"all-reduces": func(t *testing.T, after func()) { allReduces(t, rounds, after) },
		"steps": func(t *testing.T, after func()) {
			d := kit.Parallel(t, 2)
			for range rounds {
				kit.Run(t, d, func(s *ops.Scope) { parallel.Sum(s, parallel.Shard(s, []float32{1, 2})) })
				after()
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			work := keepBusy(t, 1)
			lost, seen := 0, work.Load()
			run(t, func() {
				if work.Load() != seen {
					lost++
				}
				seen = work.Load()
			})
			if lost > rounds/4 {
				t.Errorf("%d of %d rounds lost the core", lost, rounds)
			}
		})
	}
}

func BenchmarkSmallAllReduce(b *testing.B) {
	b.Run("idle", func(b *testing.B) { allReduces(b, b.N, func() {}) })
	b.Run("busy", func(b *testing.B) {
		keepBusy(b, runtime.GOMAXPROCS(0))
		allReduces(b, b.N, func() {})
	})
}
