// Package ring is a bounded queue from one producer to several readers, each of which sees every item.
//
// Unlike a channel, it takes no lock and copies nothing, an item keeps its slot until all have dealt with it, and
// the producer can wait for that. Both sides park on channels, so it works under testing/synctest.
package ring

import (
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/spin"
)

type cacheLine [64]byte

// A Ring holds up to a fixed number of Ts. Its methods are the producer's. Only the producer writes to a slot, and only
// while no reader is at it.
type Ring[T any] struct {
	slots    []T
	readers  []Reader[T]
	progress chan struct{}
	laggards atomic.Int32 // the readers that the producer waits for
	closed   atomic.Bool

	_      cacheLine
	pushed atomic.Uint64
	_      cacheLine

	cursor
	ready   int    // how many slots from the next on are free and zero
	cleared uint64 // how many items had been pushed when the slots were last cleared
	_       cacheLine
}

// A Reader takes a ring's items in order, on one goroutine.
type Reader[T any] struct {
	ring    *Ring[T]
	spins   bool
	work    chan struct{}
	asleep  atomic.Bool   // it waits for work
	awaited atomic.Uint64 // if not 0, the producer waits until this many are done

	_    cacheLine
	done atomic.Uint64
	cursor
	_ cacheLine
}

// A cursor is one side's own. That side reads the other's counter only when its copy says that it must.
type cursor struct {
	slot         int
	count, other uint64
}

func (c *cursor) advance(slots int) uint64 {
	c.slot++
	if c.slot == slots {
		c.slot = 0
	}
	c.count++
	return c.count
}

// New returns an empty ring over the slots, with a reader for each entry of spins. One that is true spins before it parks.
func New[T any](slots []T, spins []bool) *Ring[T] {
	r := &Ring[T]{slots: slots, readers: make([]Reader[T], len(spins)), progress: make(chan struct{}, 1)}
	for i := range r.readers {
		reader := &r.readers[i]
		reader.ring, reader.spins, reader.work = r, spins[i], make(chan struct{}, 1)
	}
	return r
}

// Reader returns one of the readers.
func (r *Ring[T]) Reader(i int) *Reader[T] { return &r.readers[i] }

// Reserve returns a zero slot to fill and [Ring.Push]. If the ring is full, it waits until it is half empty, so that the
// two sides do not wake each other for every item.
func (r *Ring[T]) Reserve() *T {
	if r.ready == 0 {
		r.prepare()
	}
	r.ready--
	return &r.slots[r.slot]
}

// prepare clears some slots ahead. Taking their cache lines from the readers all at once costs little more than
// taking one.
func (r *Ring[T]) prepare() {
	const batch = 32
	capacity := uint64(len(r.slots))
	if r.count-r.other+batch > capacity {
		r.other = r.slowest()
	}
	if r.count-r.other == capacity {
		r.await(r.count - capacity/2)
	}
	r.ready = min(batch, int(capacity-(r.count-r.other)), len(r.slots)-r.slot)
	clear(r.slots[r.slot:][:r.ready])
}

// Push hands the reserved slot to the readers.
func (r *Ring[T]) Push() {
	r.pushed.Store(r.advance(len(r.slots)))
	r.wake()
}

// Empty reports whether every item has been dealt with.
func (r *Ring[T]) Empty() bool { return r.slowest() == r.count }

// Drain waits until the ring is empty, and clears its slots.
func (r *Ring[T]) Drain() {
	if !r.Empty() {
		r.await(r.count)
	}
	used := int(min(r.count-r.cleared, uint64(len(r.slots))))
	clear(r.slots[max(r.slot-used, 0):r.slot])
	clear(r.slots[len(r.slots)-max(used-r.slot, 0):])
	r.cleared = r.count
}

// Close ends the readers' loops once they have dealt with every item. Nothing may be pushed afterwards.
func (r *Ring[T]) Close() {
	r.closed.Store(true)
	r.wake()
}

func (r *Ring[T]) slowest() uint64 {
	done := r.count
	for i := range r.readers {
		done = min(done, r.readers[i].done.Load())
	}
	return done
}

func (r *Ring[T]) wake() {
	for i := range r.readers {
		if reader := &r.readers[i]; reader.asleep.Load() && reader.asleep.Swap(false) {
			reader.work <- struct{}{}
		}
	}
}

// await waits until every reader has dealt with count items, which is not 0.
func (r *Ring[T]) await(count uint64) {
	r.laggards.Store(int32(len(r.readers)))
	last := false
	for i := range r.readers {
		r.readers[i].awaited.Store(count)
		last = r.readers[i].arrive(r.readers[i].done.Load())
	}
	if !last {
		<-r.progress
	}
	r.other = r.slowest()
}

// arrive counts the reader off if it has done what is awaited, and reports whether it was the last. Both sides call it,
// and whichever clears awaited does the counting.
func (r *Reader[T]) arrive(done uint64) bool {
	awaited := r.awaited.Load()
	return awaited != 0 && done >= awaited && r.awaited.CompareAndSwap(awaited, 0) && r.ring.laggards.Add(-1) == 0
}

func (r *Reader[T]) ready() bool { return r.ring.closed.Load() || r.ring.pushed.Load() > r.count }

// Park waits for an item without spinning first.
func (r *Reader[T]) Park() {
	r.asleep.Store(true)
	// Whoever clears asleep ends the sleep.
	if !r.ready() || !r.asleep.Swap(false) {
		<-r.work
	}
}

// Peek waits for the reader's next item, to deal with and [Reader.Pop]. It returns nil once the ring is closed and has
// no more.
func (r *Reader[T]) Peek() *T {
	if r.count == r.other {
		for !r.ready() && (!r.spins || !spin.Patiently(r.ready)) {
			r.Park()
		}
		r.other = r.ring.pushed.Load()
	}
	if r.count == r.other {
		return nil
	}
	return &r.ring.slots[r.slot]
}

// Pop moves on from the item, and reports whether that has woken the producer.
func (r *Reader[T]) Pop() (woke bool) {
	done := r.advance(len(r.ring.slots))
	r.done.Store(done)
	woke = r.arrive(done)
	if woke {
		r.ring.progress <- struct{}{}
	}
	return woke
}
