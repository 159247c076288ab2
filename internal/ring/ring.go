// Package ring is a bounded queue between one producer and one consumer.
//
// Unlike a channel, it takes no lock and copies nothing, an item keeps its slot until it has been dealt with, and
// the producer can wait for that. Both sides park on channels, so it works under testing/synctest.
package ring

import (
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/spin"
)

type cacheLine [64]byte

// A Ring holds up to a fixed number of Ts.
type Ring[T any] struct {
	slots    []T
	work     chan struct{}
	progress chan struct{}
	asleep   atomic.Bool   // the consumer waits for work
	awaited  atomic.Uint64 // if not 0, the producer waits until this many are done
	closed   atomic.Bool
	spins    bool

	_      cacheLine
	pushed atomic.Uint64
	_      cacheLine
	done   atomic.Uint64
	_      cacheLine

	// Each side reads the other's counter only when its own copy says that it must.
	producer cursor
	_        cacheLine
	consumer cursor
	_        cacheLine
}

type cursor struct {
	slot         int
	count, other uint64
}

func (c *cursor) advance(slots int) uint64 {
	if c.slot++; c.slot == slots {
		c.slot = 0
	}
	c.count++
	return c.count
}

// New returns an empty ring, whose consumer spins before it parks if asked.
func New[T any](capacity int, spins bool) *Ring[T] { return Over(make([]T, capacity), spins) }

// Over is New with the given slots, which must be zero. They are so again once the ring is closed and empty.
func Over[T any](slots []T, spins bool) *Ring[T] {
	return &Ring[T]{spins: spins, slots: slots, work: make(chan struct{}, 1), progress: make(chan struct{}, 1)}
}

// Reserve returns a zero slot for the producer to fill and [Ring.Push]. If the ring is full, it waits until it is
// half empty, so that the two sides do not wake each other for every item.
func (r *Ring[T]) Reserve() *T {
	p, capacity := &r.producer, uint64(len(r.slots))
	if p.count-p.other == capacity {
		if p.other = r.done.Load(); p.count-p.other == capacity {
			r.await(p.count - capacity/2)
		}
	}
	return &r.slots[p.slot]
}

// Push hands the reserved slot to the consumer.
func (r *Ring[T]) Push() {
	r.pushed.Store(r.producer.advance(len(r.slots)))
	r.wake()
}

// Empty tells the producer whether every item has been dealt with.
func (r *Ring[T]) Empty() bool { return r.done.Load() == r.producer.count }

// Drain makes the producer wait until the ring is empty.
func (r *Ring[T]) Drain() { r.await(r.producer.count) }

// Close ends the consumer's loop once the ring is empty. Nothing may be pushed afterwards.
func (r *Ring[T]) Close() {
	r.closed.Store(true)
	r.wake()
}

func (r *Ring[T]) wake() {
	if r.asleep.Load() && r.asleep.Swap(false) {
		r.work <- struct{}{}
	}
}

func (r *Ring[T]) await(count uint64) {
	if count == 0 {
		return
	}
	r.awaited.Store(count)
	// Whoever clears awaited ends the wait.
	if r.done.Load() < count || !r.awaited.CompareAndSwap(count, 0) {
		<-r.progress
	}
	r.producer.other = r.done.Load()
}

func (r *Ring[T]) ready() bool { return r.closed.Load() || r.pushed.Load() > r.consumer.count }

// Park makes the consumer wait for an item without spinning first.
func (r *Ring[T]) Park() {
	r.asleep.Store(true)
	// Whoever clears asleep ends the sleep.
	if !r.ready() || !r.asleep.Swap(false) {
		<-r.work
	}
}

// Peek waits for the oldest item, for the consumer to deal with and [Ring.Pop]. It returns nil once the ring is
// closed and empty.
func (r *Ring[T]) Peek() *T {
	c := &r.consumer
	if c.count == c.other {
		for !r.ready() && (!r.spins || !spin.Patiently(r.ready)) {
			r.Park()
		}
		if c.other = r.pushed.Load(); c.count == c.other {
			return nil
		}
	}
	return &r.slots[c.slot]
}

// Pop clears and frees the oldest slot.
func (r *Ring[T]) Pop() {
	var zero T
	r.slots[r.consumer.slot] = zero
	done := r.consumer.advance(len(r.slots))
	r.done.Store(done)
	if awaited := r.awaited.Load(); awaited != 0 && done >= awaited && r.awaited.CompareAndSwap(awaited, 0) {
		r.progress <- struct{}{}
	}
}
