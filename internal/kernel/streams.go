package kernel

import (
	"context"
	"unsafe"
)

// A convolution with few channels does little with each element that it takes from memory, and its tiles take them in an
// order that the hardware does not foresee. So it goes in pieces that fit the first-level cache, and the tiles of each
// ask for the memory of the next. Only those of amd64 do, and none of this has a bearing on the bits.

const (
	cacheLine  = 64
	pieceBytes = 16 << 10
)

// A streaming says which side of a product runs along the pixels of a large batch.
type streaming uint8

const (
	nothingStreams streaming = iota
	rowsStream
	depthStreams // in one segment, and with no epilogue
)

// A prefetch is memory of which each tile asks for step bytes more. Its addresses are only hints, and keep nothing alive.
type prefetch struct {
	next, end uintptr
	step      int
}

// prefetch has the next so many tiles ask for the first bytes of two slices.
func (w *workspace) prefetch(tiles int, a []byte, aBytes int, b []byte, bBytes int) {
	for i, data := range [2][]byte{a[:min(aBytes, len(a))], b[:min(bBytes, len(b))]} {
		start := uintptr(unsafe.Pointer(unsafe.SliceData(data)))
		w.ahead[i] = prefetch{start, start + uintptr(len(data)), roundUp(ceilDiv(len(data), tiles), cacheLine)}
	}
	w.prefetching = true
}

func (w *workspace) tilesOf(p *product) int {
	return p.planes * ceilDiv(p.rows, len(w.tiler().wide)) * ceilDiv(p.width, 2*w.tiler().vector)
}

// after returns what follows the first bytes of data, if anything does.
func after(data []byte, bytes int) []byte { return data[min(bytes, len(data)):] }

// computeTall is computeInPieces for one plane of many rows. It makes each tile of rows a plane of a piece, so one call
// goes through several with the same panel of b.
func (w *workspace) computeTall(ctx context.Context, p *product) {
	height := len(w.tiler().wide)
	if w.ways > 1 || p.rows < 3*height {
		w.computeInPieces(ctx, p)
		return
	}
	q, most := *p, p.rows
	if p.streaming == rowsStream {
		most = max(pieceBytes/(height*(p.aRow+p.cRow)), 4)
	}
	q.rows, q.cPlane, q.aPlane = height, height*p.cRow, height*p.aRow
	for top := 0; top < p.rows; top += q.planes * q.rows {
		rest := p.rows - top
		q.planes = min(rest/height, most)
		if rest%height != 0 { // the last two tiles share their rows evenly
			q.planes = min(rest/height-1, most)
		}
		if q.planes <= 0 {
			q.planes, q.rows = 1, rest
		}
		q.c, q.a = p.c[top*p.cRow:], p.a[top*p.aRow:]
		if rows := q.planes * q.rows; p.streaming == rowsStream {
			w.prefetch(w.tilesOf(&q), after(q.a, rows*p.aRow), rows*p.aRow, after(q.c, rows*p.cRow), rows*p.cRow)
		}
		w.computeInPieces(ctx, &q)
	}
}

// computeDeep is compute for a product whose depth streams.
func (w *workspace) computeDeep(p *product) {
	const leastDepth = 48 // beside which it is cheap to load and store a tile
	q, depth := *p, evenly(p.depth, max(pieceBytes/(p.aStep+p.bStep), leastDepth), 1)
	q.streaming = nothingStreams
	for front := 0; front < p.depth; front += depth {
		q.a, q.b, q.depth, q.accumulate = p.a[front*p.aStep:], p.b[front*p.bStep:], min(depth, p.depth-front), p.accumulate || front > 0
		w.prefetch(w.tilesOf(&q), after(q.a, q.depth*p.aStep), depth*p.aStep, after(q.b, q.depth*p.bStep), depth*p.bStep)
		w.compute(&q)
	}
}
