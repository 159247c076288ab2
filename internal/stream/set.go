// Package stream runs the calls of a lane ahead of its caller, on one or more devices. Each device has a goroutine for
// each lane in use, and a call is queued once for them all. It is the engine of customdevice.Async and of
// parallel.Device, and lies beneath the first: so it knows calls and buffers only as type parameters.
package stream

import (
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
)

const (
	defaultInFlight = 256
	maxInFlight     = 1 << 16
	maxIdle         = 8
)

// Settings are what options can change.
type Settings struct {
	InFlight int // how many calls may wait in a stream
}

// A Device is what a set needs of each, outside any lane.
type Device[Buffer any] struct {
	Free  func(Buffer)
	Spins bool // its goroutine spins for a while before it parks
}

// A Step is a *customdevice.Step.
type Step interface {
	Fail(cause error)
	Err() error
}

// A Set gives each lane a stream of its own, so that no lane holds up another. It is safe for concurrent use.
type Set[Call, Buffer any] struct {
	Store[Buffer]
	inFlight   int
	errClosed  func() error
	latest     atomic.Pointer[Stream[Call, Buffer]] // spares most calls the lookup
	spareSlots sync.Pool                            // of stopped streams, since a step may have many more lanes than stay idle
	workers    sync.WaitGroup

	mu     sync.Mutex                       // guards the rest; taken after a stream's
	active map[uint64]*Stream[Call, Buffer] // by lane
	idle   []*Stream[Call, Buffer]
	closed bool
}

// NewSet returns a set for the devices. Once it is closed, calls fail with what errClosed returns.
func NewSet[Call, Buffer any, Option ~func(*Settings)](devices []Device[Buffer], errClosed func() error, options []Option) (*Set[Call, Buffer], error) {
	settings := Settings{InFlight: defaultInFlight}
	option.Apply(&settings, options)
	if settings.InFlight < 1 || settings.InFlight > maxInFlight {
		return nil, invalid.Argument("the in-flight limit is %d; choose from 1 to %d", settings.InFlight, maxInFlight)
	}
	s := &Set[Call, Buffer]{inFlight: settings.InFlight, errClosed: errClosed, active: map[uint64]*Stream[Call, Buffer]{}}
	s.devices = devices
	return s, nil
}

// Open returns the stream of a lane, which is not 0. That of a new lane has no Runner yet.
func (s *Set[Call, Buffer]) Open(lane uint64, step Step) (*Stream[Call, Buffer], error) {
	// Only a lane's own caller assigns a stream to it or takes it away.
	if q := s.latest.Load(); q != nil && q.lane.Load() == lane {
		return q, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	q := s.active[lane]
	if q == nil && s.closed {
		return nil, s.errClosed()
	}
	if q == nil {
		q = s.takeIdle()
		q.step, s.active[lane] = step, q
		q.lane.Store(lane)
	}
	s.latest.Store(q)
	return q, nil
}

func (s *Set[Call, Buffer]) takeIdle() *Stream[Call, Buffer] {
	last := len(s.idle) - 1
	if last < 0 {
		return &Stream[Call, Buffer]{set: s, errs: make([]error, len(s.devices))}
	}
	q := s.idle[last]
	s.idle = s.idle[:last]
	return q
}

// Find returns the stream of a lane, or nil if it has none.
func (s *Set[Call, Buffer]) Find(lane uint64) *Stream[Call, Buffer] {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.active[lane]
}

// Retire frees an empty stream for another lane.
func (s *Set[Call, Buffer]) Retire(q *Stream[Call, Buffer]) {
	q.mu.Lock()
	defer q.mu.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.active, q.lane.Swap(0))
	q.Runner, q.step = nil, nil
	clear(q.errs)
	if !s.closed && len(s.idle) < maxIdle {
		s.idle = append(s.idle, q)
		return
	}
	if q.slots != nil {
		s.spareSlots.Put(q.slots)
	}
	q.stop()
}

// Close fails the steps that have streams, and ends the goroutines. It reports whether the set was open.
func (s *Set[Call, Buffer]) Close() (wasOpen bool) {
	s.mu.Lock()
	wasOpen, streams := !s.closed, s.idle
	for _, q := range s.active {
		q.step.Fail(s.errClosed())
		streams = append(streams, q)
	}
	s.closed, s.idle = true, nil
	s.mu.Unlock()
	for _, q := range streams {
		q.mu.Lock()
		q.stop()
		q.mu.Unlock()
	}
	s.workers.Wait()
	return wasOpen
}
