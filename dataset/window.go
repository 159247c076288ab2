package dataset

import (
	"github.com/lockstep/lockstep/internal/machine"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// chunkSize is about how much a window grows by.
const chunkSize = 64 << 10

// A window holds examples, each as a row of its fields' bytes. A row must not be kept, and the window must be released.
type window interface {
	// place returns the memory for a row. The indices count up from 0, and going back to 0 forgets all rows.
	place(index, size int) ([]byte, error)
	row(index int) []byte
	swap(i, j int)
	release()
}

// An evenWindow is a window of rows of one size.
type evenWindow struct {
	arena
	rowSize, chunkRows int
	chunks             [][]byte
}

func (w *evenWindow) place(index, size int) ([]byte, error) {
	if w.chunkRows == 0 {
		w.rowSize, w.chunkRows = size, max(chunkSize/max(size, 1), 1)
	}
	if index == len(w.chunks)*w.chunkRows {
		chunk, err := w.take(w.chunkRows * w.rowSize)
		if err != nil {
			return nil, err
		}
		w.chunks = append(w.chunks, chunk)
	}
	return w.row(index), nil
}

func (w *evenWindow) row(index int) []byte {
	return w.chunks[index/w.chunkRows][index%w.chunkRows*w.rowSize:][:w.rowSize]
}

func (w *evenWindow) swap(i, j int) {
	if i == j {
		return
	}
	var spare [256]byte
	for a, b := w.row(i), w.row(j); len(a) > 0; {
		n := copy(spare[:], a)
		copy(a, b[:n])
		copy(b, spare[:n])
		a, b = a[n:], b[n:]
	}
}

// A raggedWindow is a window of rows of any size, each of which takes only that.
type raggedWindow struct {
	arena
	rows [][]byte
	rest []byte // of the last chunk
}

func (w *raggedWindow) place(index, size int) (row []byte, err error) {
	if index == 0 {
		w.rows, w.rest = w.rows[:0], nil
		w.reset()
	}
	if size > len(w.rest) {
		const leastRows = 4 // of a chunk that is shared, so that at most a quarter of it is wasted
		if size > chunkSize/leastRows {
			row, err = w.take(size)
			w.rows = append(w.rows, row)
			return row, err
		}
		w.rest, err = w.take(chunkSize)
		if err != nil {
			return nil, err
		}
	}
	row, w.rest = w.rest[:size], w.rest[size:]
	w.rows = append(w.rows, row)
	return row, nil
}

func (w *raggedWindow) row(index int) []byte { return w.rows[index] }

func (w *raggedWindow) swap(i, j int) { w.rows[i], w.rows[j] = w.rows[j], w.rows[i] }

// An arena gives a window its chunks, which never move.
//
// All but the first lie outside Go's heap: there they would let as much garbage again pile up, which every reader makes.
type arena struct {
	first   []byte
	taken   int64 // bytes
	heap    *memory.Heap
	extents []*memory.Extent
}

func (a *arena) take(size int) ([]byte, error) {
	isFirst := a.taken == 0
	a.taken += int64(size)
	if size == 0 || isFirst && size <= chunkSize {
		if len(a.first) < size {
			a.first = make([]byte, size)
		}
		return a.first[:size], nil
	}
	limit := machine.Memory() / 4 * 3
	if a.taken > limit {
		return nil, tensor.Errorf(tensor.ResourceExhausted, "it would take more than %d bytes, three quarters of this machine's memory", limit)
	}
	if a.heap == nil {
		a.heap = memory.NewHeap(a, limit, nil)
	}
	extent, err := a.heap.Take(size)
	if err != nil {
		return nil, err
	}
	a.extents = append(a.extents, extent)
	return extent.Bytes()[:size], nil
}

// reset takes all chunks back, for use in later ones.
func (a *arena) reset() {
	for _, extent := range a.extents {
		a.heap.Free(extent)
	}
	a.taken, a.extents = 0, a.extents[:0]
}

// release returns the memory to the system.
func (a *arena) release() {
	a.reset()
	if a.heap != nil {
		a.heap.Trim(0)
	}
}
