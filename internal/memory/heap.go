package memory

import (
	"fmt"
	"math"
	"os"
	"sync"
	"sync/atomic"
)

// A Heap is memory outside Go's heap, so what is freed can be reused for any size, or returned to the system, without
// waiting for the garbage collector. Nor does it raise the collector's goal, up to which other garbage would pile up.
//
// Nothing may touch an extent's bytes once it is freed, or once the heap's owner is unreachable. A Heap is safe for
// concurrent use.
type Heap struct {
	// These are set by NewHeap, and reach the owner without keeping it alive.
	limit    int64
	orphaned func() bool // nil for the scratch heap, whose mutex is taken after those of the others
	giveWay  func(size int)

	mu       sync.Mutex // guards the rest, and the fields of the extents
	free     [inUse]bins
	mappings map[*byte][]byte
	mapped   int
	resident int // in use or dirty
}

var pageSize = os.Getpagesize()

// Spare returns the bytes that are free and have not been returned to the system.
func (h *Heap) Spare() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.free[dirty].bytes
}

// Reuse is [Heap.Take] if the spare memory has room for the size, and otherwise returns nil.
func (h *Heap) Reuse(size int) *Extent {
	h.mu.Lock()
	defer h.mu.Unlock()
	size = roundUp(max(size, 1), Alignment)
	e := h.free[dirty].fit(size)
	if e == nil {
		return nil
	}
	return h.use(e, size)
}

// Take returns an extent full of rubbish, of the size rounded up to [Alignment]. Any error is an [ExhaustedError].
func (h *Heap) Take(size int) (*Extent, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if size > math.MaxInt/4 {
		return nil, pastTheMachine(size)
	}
	size = roundUp(max(size, 1), Alignment)
	e := h.free[dirty].fit(size)
	if e == nil {
		var err error
		e, err = h.grow(size)
		if err != nil {
			return nil, err
		}
		if h != &scratchHeap {
			trimScratch()
		}
	}
	return h.use(e, size), nil
}

// Free makes an extent spare memory.
func (h *Heap) Free(e *Extent) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.file(e, dirty)
}

// Trim returns spare memory to the system, until at most so many bytes are left or the rest shares its pages with extents
// in use. The smallest pieces go first, since they are the least likely to fit.
func (h *Heap) Trim(spare int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.trim(spare)
}

// The methods below need the mutex.

// use takes the first size bytes of a dirty extent.
func (h *Heap) use(e *Extent, size int) *Extent {
	h.unfile(e, size)
	e.state = inUse
	return e
}

// unfile takes the first size bytes of a free extent out of its bin.
func (h *Heap) unfile(e *Extent, size int) {
	h.free[e.state].remove(e)
	if e.size > size {
		h.free[e.state].add(e.split(size))
	}
}

// file puts an extent in a bin, and returns it joined with its neighbours of that state.
func (h *Heap) file(e *Extent, s state) *Extent {
	e.state = s
	if e.after != nil && e.after.state == s {
		h.free[s].remove(e.after)
		e.absorb()
	}
	if e.before != nil && e.before.state == s {
		e = e.before
		h.free[s].remove(e)
		e.absorb()
	}
	h.free[s].add(e)
	return e
}

// grow makes a dirty extent of at least the size, with as few new pages as it can.
func (h *Heap) grow(size int) (*Extent, error) {
	for e := range h.free[dirty].largest() {
		if e.after != nil && e.after.state == clean && e.size < size && e.size+e.after.size >= size {
			return h.commit(e.after, roundUp(size-e.size, pageSize))
		}
	}
	size = roundUp(size, pageSize)
	e := h.free[clean].fit(size)
	if e != nil {
		return h.commit(e, size)
	}
	e, err := h.extend(size)
	if err != nil {
		h.trim(0)
		if h != &scratchHeap {
			scratchHeap.Trim(0)
		}
		collect()
		e, err = h.extend(size)
	}
	if err != nil {
		return nil, err
	}
	return h.commit(e, size)
}

// commit makes the first size bytes of a clean extent dirty.
func (h *Heap) commit(e *Extent, size int) (*Extent, error) {
	if err := commitPages(e.Bytes()[:size]); err != nil {
		return nil, refused(size, err)
	}
	h.unfile(e, size)
	h.count(size)
	return h.file(e, dirty), nil
}

// extend adds a mapping of at least the size. It is far larger where addresses cost nothing, since extents of different
// mappings never join.
func (h *Heap) extend(size int) (*Extent, error) {
	mapping.Lock()
	defer mapping.Unlock()
	room := room()
	if int64(size) > room {
		return nil, pastTheRoom(size, room)
	}
	ample := int(min(int64(max(2*size, h.mapped, minMapping)), room/16))
	pages, err := mapPages(max(size, ample/pageSize*pageSize))
	if err != nil {
		pages, err = mapPages(size)
	}
	if err != nil {
		return nil, refused(size, err)
	}
	if h.mappings == nil {
		h.mappings = map[*byte][]byte{}
	}
	h.mappings[&pages[0]] = pages
	h.mapped += len(pages)
	mappedInAll.Add(int64(len(pages)))
	return h.file(&Extent{mapping: pages, size: len(pages)}, clean), nil
}

func refused(size int, err error) error {
	return &ExhaustedError{size, fmt.Sprintf("the system refuses them (%v)", err)}
}

func (h *Heap) trim(spare int) {
	free := &h.free[dirty]
	for bin := binOf(2 * pageSize); bin < len(free.heads) && free.bytes > spare; bin++ {
		for e := free.heads[bin]; e != nil && free.bytes > spare; {
			next := e.next
			h.release(e, free.bytes-spare)
			e = next
		}
	}
}

// release returns the last whole pages of a dirty extent to the system: enough for the size, or all.
func (h *Heap) release(e *Extent, size int) {
	start, stop := e.wholePages()
	start = max(start, stop-roundUp(size, pageSize))
	if releasePages(e.mapping[start:stop]) != nil {
		return
	}
	h.count(start - stop)
	h.unfile(e, stop-e.start)
	if start > e.start {
		front := e
		e = front.split(start - front.start)
		h.free[dirty].add(front)
	}
	e = h.file(e, clean)
	if e.size == len(e.mapping) {
		h.free[clean].remove(e)
		h.unmap(e.mapping)
	}
}

func (h *Heap) unmap(pages []byte) {
	delete(h.mappings, &pages[0])
	h.mapped -= len(pages)
	mappedInAll.Add(-int64(len(pages)))
	if keepMapped.Load() {
		_ = releasePages(pages) // the addresses must stay, whatever becomes of the memory
		return
	}
	unmapPages(pages)
}

var keepMapped atomic.Bool

// KeepMapped makes all memory of this package stay readable for good on Linux and macOS, if only as zeros. It is for a
// C library that may still read some that is freed, and whose reading nobody relies on.
func KeepMapped() { keepMapped.Store(true) }
