package worker

import (
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/lockstep/lockstep/tensor"
)

// A memoryQuota counts the bytes that a worker holds for all its clients. It is safe for concurrent use, and never waits
// for memory: the step that asks fails, since what holds the memory may be waiting for that step.
type memoryQuota struct {
	limit    int64
	reserved *semaphore.Weighted
	used     atomic.Int64 // what is reserved, which the semaphore does not tell; only for reports
	reclaim  func() bool  // frees something that can be made again, if there is any
}

func newMemoryQuota(limit int64, reclaim func() bool) *memoryQuota {
	return &memoryQuota{limit: limit, reserved: semaphore.NewWeighted(limit), reclaim: reclaim}
}

// Reserve may call reclaim, so the caller must not hold the graph cache's mutex.
func (q *memoryQuota) Reserve(bytes int) error {
	for !q.reserved.TryAcquire(int64(bytes)) {
		if int64(bytes) > q.limit || !q.reclaim() {
			return tensor.Errorf(tensor.ResourceExhausted, "the worker cannot hold %d more bytes, with %d in use and a limit of %d; release handles, or raise its limit",
				bytes, q.used.Load(), q.limit)
		}
	}
	q.used.Add(int64(bytes))
	return nil
}

// Release gives back bytes that were reserved.
func (q *memoryQuota) Release(bytes int) {
	q.used.Add(-int64(bytes))
	q.reserved.Release(int64(bytes))
}
