package memory

import (
	"maps"
	"math"
	"runtime"
	"slices"
	"sync"
	"weak"

	"github.com/lockstep/lockstep/internal/machine"
)

// owned is what the process knows of the heaps that have owners. Its mutex is taken after any other.
var owned struct {
	sync.Mutex
	heaps    map[*Heap]int // with the resident bytes of each
	resident int
	live     int // the least that was resident since the last collection for their sake
}

// minGarbage is how much the heaps may hold before it is worth a collection to see whether their owners are gone.
const minGarbage = 64 << 20

// NewHeap returns a heap that lasts as long as its owner is reachable. It is the owner who keeps to the limit. Unless
// giveWay is nil, it is told when much memory is needed elsewhere, as for a large [Scratch], so that the owner can return
// what is idle.
func NewHeap[Owner any](owner *Owner, limit int64, giveWay func(owner *Owner, size int)) *Heap {
	collectIfDoubled()
	pointer := weak.Make(owner)
	h := &Heap{
		limit:    limit,
		orphaned: func() bool { return pointer.Value() == nil },
		giveWay: func(size int) {
			if owner := pointer.Value(); owner != nil && giveWay != nil {
				giveWay(owner, size)
			}
		},
	}
	runtime.AddCleanup(owner, func(h *Heap) {
		if h.destroy() > 0 {
			ShedScratch()
		}
	}, h)
	owned.Lock()
	defer owned.Unlock()
	if owned.heaps == nil {
		owned.heaps = map[*Heap]int{}
	}
	owned.heaps[h] = 0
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

// leastHeadroom returns how far the heap in use that is nearest to its limit is from it, up to an eighth of the machine.
func leastHeadroom() int {
	least := min(machine.Memory()/8, math.MaxInt)
	owned.Lock()
	defer owned.Unlock()
	for h, resident := range owned.heaps {
		if resident > 0 {
			least = min(least, h.limit-int64(resident))
		}
	}
	return int(least)
}

// count notes a change of the resident bytes. It needs the heap's mutex.
func (h *Heap) count(change int) {
	h.resident += change
	if h.orphaned == nil {
		return
	}
	owned.Lock()
	defer owned.Unlock()
	owned.heaps[h] = h.resident
	owned.resident += change
	owned.live = min(owned.live, owned.resident)
}

// destroy unmaps a heap whose owner is gone, with the extents that it never freed. It returns the bytes that were
// resident, and may be called again.
func (h *Heap) destroy() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, pages := range h.mappings {
		h.unmap(pages)
	}
	resident := h.resident
	h.count(-resident)
	owned.Lock()
	defer owned.Unlock()
	delete(owned.heaps, h)
	return resident
}
