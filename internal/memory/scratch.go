package memory

// scratchHeap serves all kernels, since any replica may do a part of another's.
var scratchHeap Heap

// minSpareScratch is what the scratch heap may keep however little the devices hold.
const minSpareScratch = 4 << 20

// Scratch is the large temporary memory of one kernel call. The zero Scratch holds none.
type Scratch struct {
	extents []*Extent
	size    int
}

// Take returns memory full of rubbish, which is the caller's until Release. The owners of heaps are asked to make room
// for it first, so the caller must hold none of their locks.
func (s *Scratch) Take(size int) ([]byte, error) {
	if s.size+size > minSpareScratch {
		makeWay(s.size + size)
	}
	e, err := scratchHeap.Take(size)
	if err != nil {
		return nil, err
	}
	trimScratch()
	s.extents = append(s.extents, e)
	s.size += size
	return e.Bytes()[:size], nil
}

// Empty reports whether there is nothing to release.
func (s *Scratch) Empty() bool { return s.size == 0 }

// Release gives up all that was taken.
func (s *Scratch) Release() {
	for _, e := range s.extents {
		scratchHeap.Free(e)
	}
	clear(s.extents)
	s.extents, s.size = s.extents[:0], 0
	trimScratch()
}

// trimScratch keeps spare scratch while the owners' limits have room for it, so that steady steps need no new pages.
func trimScratch() {
	if scratchHeap.Spare() > minSpareScratch {
		scratchHeap.Trim(max(leastHeadroom(), scratchShare()))
	}
}

// ShedScratch returns the spare scratch that the remaining heaps do not warrant. It is for when an owner has closed.
func ShedScratch() { scratchHeap.Trim(scratchShare()) }

// scratchShare is what may be kept even if the limits are reached.
func scratchShare() int { return max(ownedResident()/8, minSpareScratch) }
