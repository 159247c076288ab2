package spin

import (
	"runtime"
	"sync/atomic"
	"time"
)

// A goroutine that yields goes to the back of the global run queue, and waits there for whole time slices if others
// keep every core busy. One that parks is woken on its waker's core, ahead of those. So once a yield has lost the
// core, nobody yields for a while.
const (
	// lostCore is far longer than a yield to a goroutine that spins, and shorter than a time slice.
	lostCore = 2 * time.Millisecond

	// The back-off is a multiple of the time lost. It grows while each new try loses again, which bounds both the cost
	// of trying on busy cores and that of a false alarm on idle ones.
	minBackoff     = 8
	maxBackoff     = 64
	longestBackoff = 2 * time.Second
)

// A yielder yields as long as that is cheap. It is safe for concurrent use.
type yielder struct {
	now     func() time.Duration
	gosched func()
	backoff atomic.Pointer[backoff] // the latest, or nil
}

// A backoff is a time without yields. It has a start because each testing/synctest bubble has a clock of its own.
type backoff struct {
	start, end time.Duration
	factor     time.Duration
}

var (
	started = time.Now()
	process = yielder{now: func() time.Duration { return time.Since(started) }, gosched: runtime.Gosched}
)

// Yield lets other goroutines run. It reports false if the cores are so busy that the caller should park instead.
func Yield() bool { return process.yield() }

func (y *yielder) yield() bool {
	before := y.now()
	last := y.backoff.Load()
	if last != nil && last.start <= before && before < last.end {
		return false
	}
	y.gosched()
	after := y.now()
	lost := after - before
	if lost < lostCore {
		return true
	}
	factor := time.Duration(minBackoff)
	if last != nil && (before-last.end).Abs() < lost {
		factor = min(2*last.factor, maxBackoff)
	}
	// Of all who lost the core together, the first one speaks.
	y.backoff.CompareAndSwap(last, &backoff{after, after + min(factor*lost, longestBackoff), factor})
	return false
}
