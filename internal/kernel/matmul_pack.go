package kernel

import "context"

// packedRows is how many one call packs, unless they are short. The hardware prefetches that many streams.
const packedRows = 8

// PackedSize returns the bytes that [Pack] makes of the right operand of a product with so many rows, or 0 if keeping them
// would gain little: only turning a transposed matrix costs much, and only beside few rows.
func PackedSize(rows int, b Factor) int {
	const manyRows = 256
	dtype := b.Tensor.DType()
	t := &active.tilers[dtype]
	batch, k, n := b.sizes()
	if batch.Len() != 1 || k*n == 0 || rows <= len(t.dots) || rows >= manyRows || !b.matrix().transposed {
		return 0
	}
	return roundUp(n*dtype.Size(), 2*t.vector) * k
}

// Pack lays a matrix out as products read it, in memory of the [PackedSize].
func Pack(ctx context.Context, packed []byte, b Factor) error {
	_, k, n := b.sizes()
	dtype, whole := b.Tensor.DType(), b.matrix()
	panel := 2 * active.tilers[dtype].vector
	width := panel / dtype.Size()
	return inParts(ctx, dtype, ceilDiv(n, width), n*k*elementCost, func(w *workspace, _, start, stop int) {
		for index := start; index < stop && ctx.Err() == nil; index++ {
			w.packInto(packed[index*k*panel:], whole, 0, index*width, k, min(width, n-index*width))
		}
	})
}

// pack lays a block of b out as panels, and pads the last one with zeros.
func (w *workspace) pack(purpose int, b matrix, front, left, depth, columns int) []byte {
	panel := 2 * w.tiler().vector
	packed := w.area(purpose, ceilDiv(columns*w.size, panel)*depth*panel)
	w.packInto(packed, b, front, left, depth, columns)
	return packed
}

func (w *workspace) packInto(packed []byte, b matrix, front, left, depth, columns int) {
	t := w.tiler()
	panel := 2 * t.vector
	width, panelSize := panel/w.size, depth*panel
	done := 0
	if whole := columns / width; !b.transposed && t.pack != nil && whole > 0 {
		_ = b.from(front+depth-1, left+columns-1, w.size)[0] // for the assembly
		together := max(packedRows, packedRows*packedRows/whole)
		for row := 0; row < depth; row += together {
			t.pack(&packed[row*panel], &b.from(front+row, left, w.size)[0], panelSize, b.stride*w.size, min(together, depth-row), whole)
		}
		done = whole * width
	}
	for ; done < columns; done += width {
		dst, src, used := packed[done/width*panelSize:][:panelSize], b.from(front, left+done, w.size), min(width, columns-done)
		if used < width {
			clear(dst)
		}
		if b.transposed {
			transpose(w.size, dst, width, src, b.stride, used, depth)
		} else {
			copyRows(dst, panel, src, b.stride*w.size, depth, used*w.size)
		}
	}
}

// deferPacking points p at a block of b, stored row by row, whose whole panels the first tiles are to pack.
func (w *workspace) deferPacking(p *product, b matrix, front, left int) {
	panel := 2 * w.tiler().vector
	p.bStep, p.bPanel = panel, p.depth*panel
	p.b = w.area(forRight, ceilDiv(p.width, panel)*p.bPanel)
	p.source, p.sourceStep = b.from(front, left, w.size), b.stride*w.size
	if whole, rest := p.width/panel, p.width%panel; rest > 0 {
		w.packInto(p.b[whole*p.bPanel:], b, front, left+whole*panel/w.size, p.depth, rest/w.size)
	}
}

// computePacking runs the first row of tiles over a b that is not packed yet.
func (w *workspace) computePacking(p *product, job *tileJob, height int) {
	t := w.tiler()
	panel := 2 * t.vector
	if height == len(t.wide) && t.packing != nil {
		_ = p.source[(p.depth-1)*p.sourceStep+job.tiles*panel-1] // for the assembly
		job.source, job.sourceStep, job.sourceTile = &p.source[0], p.sourceStep, panel
		t.packing(job)
	} else {
		w.packInto(p.b, matrix{data: p.source, stride: p.sourceStep / w.size}, 0, 0, p.depth, job.tiles*panel/w.size)
		t.wide[height-1](job)
	}
	p.source = nil
}
