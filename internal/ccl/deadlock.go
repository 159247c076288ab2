package ccl

import (
	"context"
	"sync"
)

// A deadlockDetector counts the goroutines of a group that are not blocked on one another. Whoever unblocks one counts it,
// so the count reaches zero only in a deadlock.
type deadlockDetector struct {
	waits      map[*context.Context]bool // of those at latches, who can also end their wait themselves
	onDeadlock func()                    // called with the mutex; nil if other members run elsewhere

	// These come last, so that they share a cache line with the arrivals that follow them in a shmBackend.
	mu      sync.Mutex // guards waits, running and the latches that it waits for
	running int
}

// A latch is something that a member's goroutines wait for, outside any call. It opens once, and stays open.
type latch struct {
	opened  chan struct{} // closed when it opens
	isOpen  bool          // under the detector's mutex
	waiters int           // under the detector's mutex
}

func newLatch() *latch { return &latch{opened: make(chan struct{})} }

func (d *deadlockDetector) add() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.running++
}

func (d *deadlockDetector) done() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.block()
}

// block needs the mutex.
func (d *deadlockDetector) block() {
	d.running--
	if d.running == 0 && d.onDeadlock != nil {
		d.onDeadlock()
	}
}

func (d *deadlockDetector) open(l *latch) {
	d.mu.Lock()
	defer d.mu.Unlock()
	l.isOpen, d.running = true, d.running+l.waiters
	close(l.opened)
}

// wait reports whether the latch opened before ctx ended.
func (d *deadlockDetector) wait(ctx context.Context, l *latch) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if l.isOpen {
		return true
	}
	if ctx.Err() != nil {
		return false
	}
	l.waiters++
	if d.waits == nil {
		d.waits = map[*context.Context]bool{}
	}
	d.waits[&ctx] = true
	d.block()
	d.mu.Unlock()
	select {
	case <-l.opened:
	case <-ctx.Done():
	}
	d.mu.Lock()
	delete(d.waits, &ctx)
	if !l.isOpen {
		l.waiters--
		d.running++
	}
	return l.isOpen
}
