// Package liveness decides when the other side of a connection has been silent for too long.
package liveness

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/tensor"
)

// maxHeartbeatInterval bounds the time between heartbeats, which an outage adds to its own length.
const maxHeartbeatInterval = 2500 * time.Millisecond

// HeartbeatInterval returns how often a side that has nothing to say shows that it is alive.
func HeartbeatInterval(timeout time.Duration) time.Duration {
	return min(timeout/4, maxHeartbeatInterval)
}

// Watch calls giveUp if heard is not called for the length of the timeout, until ctx ends. It counts ticks and not
// time, so that a process which was itself suspended does not blame the other side. Its goroutine, which calls giveUp,
// is added to running.
func Watch(ctx context.Context, timeout time.Duration, running *sync.WaitGroup, giveUp func(error)) (heard func()) {
	const ticks = 8
	var silence atomic.Int32
	running.Go(func() {
		ticker := time.NewTicker(timeout / ticks)
		defer ticker.Stop()
		for silence.Add(1) <= ticks+1 {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
			}
		}
		giveUp(tensor.Errorf(tensor.Unavailable, "it has not answered for %v", timeout))
	})
	return func() { silence.Store(0) }
}
