package dataset

import (
	"github.com/lockstep/lockstep/internal/machine"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// chunkSize is about how much a window grows by.
const chunkSize = 64 << 10

// A window holds examples of one size, each as a row of its fields' bytes. It grows by chunks, which never move.
//
// All but the first lie outside Go's heap: there they would let as much garbage again pile up, which every reader makes.
// So a row must not be kept, and the window must be released.
type window struct {
	rowSize, chunkRows int
	chunks             [][]byte
	heap               *memory.Heap
	extents            []*memory.Extent
}

func (w *window) row(index int) []byte {
	return w.chunks[index/w.chunkRows][index%w.chunkRows*w.rowSize:][:w.rowSize]
}

// put sets a row that the window has, or the next one.
func (w *window) put(index int, fields [][]byte) error {
	if w.chunkRows == 0 {
		for _, field := range fields {
			w.rowSize += len(field)
		}
		w.chunkRows = max(chunkSize/max(w.rowSize, 1), 1)
	}
	if index == len(w.chunks)*w.chunkRows {
		if err := w.grow(); err != nil {
			return tensor.Errorf(tensor.ResourceExhausted, "a window of %d examples is too large, so lower dataset.WithShuffleWindow or the batch size: %w", index+1, err)
		}
	}
	rest := w.row(index)
	for _, field := range fields {
		rest = rest[copy(rest, field):]
	}
	return nil
}

func (w *window) grow() error {
	size := w.chunkRows * w.rowSize
	if size == 0 || len(w.chunks) == 0 && size <= chunkSize {
		w.chunks = append(w.chunks, make([]byte, size))
		return nil
	}
	limit := machine.Memory() / 4 * 3
	if int64(len(w.chunks)+1)*int64(size) > limit {
		return tensor.Errorf(tensor.ResourceExhausted, "it would take more than %d bytes, three quarters of this machine's memory", limit)
	}
	if w.heap == nil {
		w.heap = memory.NewHeap(w, limit, nil)
	}
	extent, err := w.heap.Take(size)
	if err != nil {
		return err
	}
	w.extents = append(w.extents, extent)
	w.chunks = append(w.chunks, extent.Bytes())
	return nil
}

func (w *window) swap(i, j int) {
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

// release returns the window's memory to the system.
func (w *window) release() {
	for _, extent := range w.extents {
		w.heap.Free(extent)
	}
	if w.heap != nil {
		w.heap.Trim(0)
	}
	*w = window{}
}
