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

// trimScratch keeps spare scratch in proportion to the devices' memory, so that steady steps seldom need new pages.
func trimScratch() { scratchHeap.Trim(max(ownedResident()/8, minSpareScratch)) }
