package memory

import (
	"maps"
	"runtime"
	"slices"
	"sync"
	"weak"
)

// owned is what the process knows of the heaps that have owners. Its mutex is taken after any other.
var owned struct {
	sync.Mutex
	heaps    map[*Heap]struct{}
	resident int
	live     int // the least that was resident since the last collection for their sake
}

// minGarbage is how much the heaps may hold before it is worth a collection to see whether their owners are gone.
const minGarbage = 64 << 20

// NewHeap returns a heap that lasts as long as its owner is reachable. Unless giveWay is nil, it is told when much
// memory is needed elsewhere, as for a large [Scratch], so that the owner can return what is idle.
func NewHeap[Owner any](owner *Owner, giveWay func(owner *Owner, size int)) *Heap {
	collectIfDoubled()
	pointer := weak.Make(owner)
	h := &Heap{
		orphaned: func() bool { return pointer.Value() == nil },
		giveWay: func(size int) {
			if owner := pointer.Value(); owner != nil && giveWay != nil {
				giveWay(owner, size)
			}
		},
	}
	runtime.AddCleanup(owner, (*Heap).destroy, h)
	owned.Lock()
	defer owned.Unlock()
	if owned.heaps == nil {
		owned.heaps = map[*Heap]struct{}{}
	}
	owned.heaps[h] = struct{}{}
	return h
}

// collectIfDoubled paces the collector by the heaps, which it does not see. A program that drops owner after owner
// would otherwise run out of memory between two collections.
func collectIfDoubled() {
	owned.Lock()
	doubled := owned.resident > 2*owned.live+minGarbage
	owned.Unlock()
	if !doubled {
		return
	}
	collect()
	owned.Lock()
	defer owned.Unlock()
	owned.live = owned.resident
}

// collect frees what nobody can reach, on Go's heap and outside it.
func collect() {
	runtime.GC()
	for _, h := range allHeaps() {
		if h.orphaned() {
			h.destroy()
		}
	}
}

// makeWay tells the owners that so many bytes are needed beside their heaps.
func makeWay(size int) {
	for _, h := range allHeaps() {
		h.giveWay(size)
	}
}

func allHeaps() []*Heap {
	owned.Lock()
	defer owned.Unlock()
	return slices.Collect(maps.Keys(owned.heaps))
}

func ownedResident() int {
	owned.Lock()
	defer owned.Unlock()
	return owned.resident
}

// count notes a change of the resident bytes. It needs the heap's mutex.
func (h *Heap) count(change int) {
	h.resident += change
	if h.orphaned == nil {
		return
	}
	owned.Lock()
	defer owned.Unlock()
	owned.resident += change
	owned.live = min(owned.live, owned.resident)
}

// destroy unmaps a heap whose owner is gone, with the extents that it never freed. Doing so again does nothing.
func (h *Heap) destroy() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, pages := range h.mappings {
		h.unmap(pages)
	}
	h.count(-h.resident)
	owned.Lock()
	defer owned.Unlock()
	delete(owned.heaps, h)
}
