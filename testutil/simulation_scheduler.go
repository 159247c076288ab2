package testutil

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/tensor"
)

// A scheduler decides the order of all that happens in a simulation. It lives in a synctest bubble.
//
// A rank's goroutine only makes a request, and waits. One goroutine, in run, acts while every other is blocked: it admits the
// requests in an order that follows from their contents, or else runs one event. So it does not matter in which order Go runs the rest.
type scheduler struct {
	// These never change.
	origin time.Time
	label  string        // of its ranks' goroutines
	posted chan struct{} // holds at most one signal: that there is a request

	mu       sync.Mutex // guards the fields below, and all that requests and events touch: networks, transports, the store and faults
	requests []request
	events   priorityQueue[time.Duration, event]
}

// A request is what a goroutine of a rank wants done.
type request struct {
	from, to int
	data     []byte
	admit    func()
}

// compare puts small messages first, as those that a transport sends for control go ahead of data.
func (r request) compare(other request) int {
	if order := cmp.Or(cmp.Compare(r.from, other.from), cmp.Compare(len(r.data), len(other.data)), cmp.Compare(r.to, other.to)); order != 0 {
		return order
	}
	return bytes.Compare(r.data, other.data)
}

type event struct {
	run   func()
	quiet bool // it wakes no goroutine, so the next event need not wait
}

// inBubble calls body on a fake clock, with a scheduler that runs until it returns.
func inBubble(t *testing.T, body func(context.Context, *scheduler) error) (err error) {
	var s *scheduler
	defer func() {
		switch value := recover(); { // from synctest
		case value == nil || err != nil:
		case s == nil:
			err = tensor.Errorf(tensor.FailedPrecondition, "%v; simulate outside any bubble", value)
		default:
			err = tensor.Errorf(tensor.FailedPrecondition, "a goroutine is left blocked; have each rank close its devices and end its goroutines, also when it fails%s", s.whereRanksWait())
		}
	}()
	synctest.Test(t, func(t *testing.T) {
		var stop func()
		s, stop = startScheduler(t.Context())
		defer stop()
		err = body(t.Context(), s)
	})
	return err
}

func startScheduler(ctx context.Context) (_ *scheduler, stop func()) {
	s := &scheduler{origin: time.Now(), label: newLabel(), posted: make(chan struct{}, 1)}
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { s.run(ctx) })
	return s, func() {
		cancel()
		running.Wait()
	}
}

func (s *scheduler) now() time.Duration { return time.Since(s.origin) }

func (s *scheduler) run(ctx context.Context) {
	for {
		synctest.Wait()
		if s.admit() {
			continue
		}
		if ctx.Err() != nil {
			return
		}
		idle := s.advance()
		if idle == 0 {
			continue
		}
		timer := time.NewTimer(idle)
		select {
		case <-timer.C:
		case <-s.posted:
		case <-ctx.Done():
		}
		timer.Stop()
	}
}

// admit reports whether there were any requests.
func (s *scheduler) admit() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	requests := s.requests
	s.requests = nil
	slices.SortFunc(requests, request.compare)
	for _, r := range requests {
		r.admit()
	}
	return len(requests) > 0
}

// advance runs the events that are due, until one may have woken a goroutine. If none has, it returns how long it is until the next.
func (s *scheduler) advance() (idle time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for now := s.now(); !s.events.empty(); {
		if idle := s.events.least() - now; idle > 0 {
			return idle
		}
		next := s.events.pop()
		next.run()
		if !next.quiet {
			return 0
		}
	}
	return horizon
}

// The methods below need the mutex.

func (s *scheduler) post(r request) {
	s.requests = append(s.requests, r)
	ccl.Signal(s.posted)
}

func (s *scheduler) at(time time.Duration, run func()) { s.events.push(time, event{run: run}) }

func (s *scheduler) quietlyAt(time time.Duration, run func()) {
	s.events.push(time, event{run: run, quiet: true})
}
