package ccl

import (
	"context"
	"sync"
)

// A schedule counts the goroutines of a group that are not blocked on one another. Whoever unblocks one counts it,
// so the count reaches zero only in a deadlock.
type schedule struct {
	mu      sync.Mutex
	running int
	waits   map[*context.Context]bool // of those at gates, who can also end their wait themselves
	stuck   func()                    // called with the mutex; nil if other members run elsewhere
}

// A gate is something that a member's goroutines wait for, outside any call.
type gate struct {
	opened  chan struct{}
	isOpen  bool
	waiters int
}

func newGate() *gate { return &gate{opened: make(chan struct{})} }

func (s *schedule) add() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running++
}

func (s *schedule) done() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.block()
}

// block needs the mutex.
func (s *schedule) block() {
	if s.running--; s.running == 0 && s.stuck != nil {
		s.stuck()
	}
}

func (s *schedule) open(g *gate) {
	s.mu.Lock()
	defer s.mu.Unlock()
	g.isOpen, s.running = true, s.running+g.waiters
	close(g.opened)
}

// wait reports whether the gate opened before ctx ended.
func (s *schedule) wait(ctx context.Context, g *gate) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if g.isOpen {
		return true
	}
	if ctx.Err() != nil {
		return false
	}
	g.waiters++
	if s.waits == nil {
		s.waits = map[*context.Context]bool{}
	}
	s.waits[&ctx] = true
	s.block()
	s.mu.Unlock()
	select {
	case <-g.opened:
	case <-ctx.Done():
	}
	s.mu.Lock()
	delete(s.waits, &ctx)
	if !g.isOpen {
		g.waiters--
		s.running++
	}
	return g.isOpen
}
