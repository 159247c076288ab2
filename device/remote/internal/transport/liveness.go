package transport

import (
	"context"
	"sync"
	"time"

	"github.com/lockstep/lockstep/internal/liveness"
)

// HeartbeatInterval returns how often a side that has nothing to say shows that it is alive.
func HeartbeatInterval(timeout time.Duration) time.Duration {
	return min(timeout/4, maxHeartbeatInterval)
}

// Watch is [liveness.Watch].
func Watch(ctx context.Context, timeout time.Duration, running *sync.WaitGroup, giveUp func(error)) (heard func()) {
	return liveness.Watch(ctx, timeout, running, giveUp)
}
