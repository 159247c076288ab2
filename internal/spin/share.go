package spin

import (
	"sync"
	"sync/atomic"
)

// Replicas move in step, so the slowest sets the pace. Letting those that wait for it take parts of its kernels
// evens out cores that are busy or slow, and uses no core that was not spinning anyway.

// A Job is work in parts.
type Job struct {
	offer    *atomic.Pointer[Job]
	work     func(part int)
	parts    int64
	taken    atomic.Int64
	done     atomic.Int64
	panicked atomic.Pointer[any]
	// unfinished is locked until the last part is done. A channel would not do, since the goroutine that does that part
	// may be outside the owner's testing/synctest bubble.
	unfinished sync.Mutex
}

var offers [8]atomic.Pointer[Job] // one cache line

// Share calls work for each part, and returns when all are done. Goroutines that are spinning may take some, so
// the parts must be independent, and must not block.
func Share(parts int, work func(part int)) {
	if parts == 1 {
		work(0)
		return
	}
	Offer(parts, work).Finish()
}

// Offer is [Share] for work that is not needed yet. Until Finish, only goroutines that are spinning do any.
func Offer(parts int, work func(part int)) *Job {
	j := &Job{work: work, parts: int64(parts)}
	if parts > 0 {
		j.unfinished.Lock()
	}
	for i := range offers {
		if offer := &offers[i]; offer.Load() == nil && offer.CompareAndSwap(nil, j) {
			j.offer = offer
			break
		}
	}
	return j
}

// Finish does the parts that nobody has taken, and waits for the others. Call it once.
func (j *Job) Finish() {
	if j.offer != nil {
		defer j.offer.Store(nil)
	}
	for j.doOne() {
	}
	for j.done.Load() < j.parts {
		if !Yield() {
			j.unfinished.Lock()
		}
	}
	if value := j.panicked.Load(); value != nil {
		panic(*value)
	}
}

func (j *Job) doOne() (did bool) {
	if j.taken.Load() >= j.parts {
		return false
	}
	part := j.taken.Add(1) - 1
	if part >= j.parts {
		return false
	}
	defer func() {
		if value := recover(); value != nil {
			j.panicked.Store(new(value))
		}
		if j.done.Add(1) == j.parts {
			j.unfinished.Unlock()
		}
		did = true
	}()
	j.work(int(part))
	return true
}

// help does one part of a shared job, and reports whether there was any.
func help() bool {
	for i := range offers {
		if j := offers[i].Load(); j != nil && j.doOne() {
			return true
		}
	}
	return false
}
