package kernel

import (
	"context"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// The right operand is packed, a block at a time, into panels. A few rows of the left operand then stay in the
// first-level cache while the block streams past them from the second.
const (
	blockDepth   = 256
	blockVectors = 8 << 10 // 256 KiB with AVX2 and 512 KiB with AVX-512, or half of a usual second-level cache
	cachedLeft   = 2 << 20 // bytes of the left operand, above which every block fetches it from afar again
	minPanels    = 4       // in a block, so that a tile of the left operand is worth loading
	worthPacking = 256     // rows of the left operand, up to which a right one in whole vectors is read where it lies
	bandRows     = 2048    // of the result that are finished together, which bounds their partial sums
	packedRows   = 8       // rows that one call packs; the hardware prefetches that many streams

	// Addresses that are a multiple of this apart compete for a few ways of the first-level cache.
	conflictingStride = 2048
)

// A matrix is stored row by row or, if transposed, column by column. The stride is in elements.
type matrix struct {
	data       []byte
	stride     int
	transposed bool
}

func (m matrix) from(row, column, size int) []byte {
	if m.transposed {
		row, column = column, row
	}
	return m.data[(row*m.stride+column)*size:]
}

// A multiplication is c = a·b for one m×k and one k×n matrix.
type multiplication struct {
	ctx     context.Context
	dtype   tensor.DType
	c, a, b matrix
	m, n, k int
	bias    []byte
	relu    bool

	chain                    int // terms in each of the sums that make up an element
	blockDepth, blockColumns int
}

// MatMul multiplies the matrices in the last two axes of a and b, whose other axes broadcast.
func MatMul(ctx context.Context, out, a, b *tensor.Tensor, transposeA, transposeB bool, epilogue Epilogue) error {
	if a.Len() == 0 || b.Len() == 0 {
		return epilogue.ofNothing(ctx, out)
	}
	batch, m, n := matrices(out)
	batchA, rowsA, columnsA := matrices(a)
	batchB, _, columnsB := matrices(b)
	k := rowsA * columnsA / m
	if batchB.Len() == 1 && !transposeA {
		m, batch, batchA, batchB = m*batch.Len(), nil, nil, nil // one tall product packs b once
	}
	w := takeWorkspace(out.DType())
	defer w.release()
	mul := &w.multiplication
	mul.ctx, mul.dtype, mul.m, mul.n, mul.k = ctx, w.dtype, m, n, k
	mul.a, mul.b = matrix{a.Bytes(), columnsA, transposeA}, matrix{b.Bytes(), columnsB, transposeB}
	mul.bias, mul.relu = w.paddedBias(epilogue), epilogue.Relu
	if batch.Len() == 1 {
		return mul.run(w, out.Bytes())
	}
	each := newWalk(batch, stridesOf(batch), broadcastStrides(batchA, batch), broadcastStrides(batchB, batch))
	for start := range each.rows {
		for i := range each.row.length {
			nth := func(operand int, t *tensor.Tensor, length int) []byte {
				return t.Bytes()[(start[operand]+i*each.row.steps[operand])*length*w.size:][:length*w.size]
			}
			mul.a.data, mul.b.data = nth(1, a, m*k), nth(2, b, n*k)
			if err := mul.run(w, nth(0, out, m*n)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (mul *multiplication) run(w *workspace, c []byte) error {
	panel := 2 * w.tiler().vector
	mul.c, mul.chain = matrix{data: c, stride: mul.n}, evenly(mul.k, longestChain, 16)
	mul.blockDepth = evenly(min(mul.chain, mul.k), blockDepth, 4)
	panels := blockVectors / 2 / mul.blockDepth
	if mul.m*mul.k*w.size <= cachedLeft {
		panels = min(panels, max(mul.n*w.size/panel/sharedParts, minPanels)) // so that idle replicas can take some
	}
	mul.blockColumns = evenly(mul.n, panels*panel/w.size, panel/w.size)
	if mul.n <= mul.blockColumns {
		mul.block(0)
	} else {
		cores.Share(mul.ctx, ceilDiv(mul.n, mul.blockColumns), mul.block)
	}
	return mul.ctx.Err()
}

func matrices(t *tensor.Tensor) (batch tensor.Shape, rows, columns int) {
	shape := t.Shape()
	return shape[:len(shape)-2], shape[len(shape)-2], shape[len(shape)-1]
}

// block computes one block of the result's columns.
func (mul *multiplication) block(index int) {
	w := takeWorkspace(mul.dtype)
	defer w.release()
	left, band := index*mul.blockColumns, evenly(mul.m, bandRows, 1)
	columns := min(mul.blockColumns, mul.n-left)
	for top := 0; top < mul.m && mul.ctx.Err() == nil; top += band {
		p := product{
			c: mul.c.from(top, left, w.size), rows: min(band, mul.m-top), width: columns * w.size, cRow: mul.c.stride * w.size,
			segments: 1, planes: 1, relu: mul.relu,
		}
		if mul.bias != nil {
			p.bias = mul.bias[left*w.size:]
		}
		if mul.k <= mul.chain {
			mul.sumChain(w, &p, top, left, 0)
			continue
		}
		chains, row := ceilDiv(mul.k, mul.chain), roundUp(p.width, w.tiler().vector)
		sums := w.area(forSums, p.rows*row)
		w.sumBlocks(mul.ctx, sums, chains, func(dst []byte, chain int) {
			q := p
			q.c, q.cRow, q.bias, q.relu = dst, row, nil, false
			mul.sumChain(w, &q, top, left, chain*mul.chain)
		})
		w.store(&p, sums, row)
	}
}

// sumChain computes the chain that starts at the given depth, for the part of the result that band describes.
func (mul *multiplication) sumChain(w *workspace, band *product, top, left, start int) {
	panel, stride, stop := 2*w.tiler().vector, mul.b.stride*w.size, min(start+mul.chain, mul.k)
	inPlace := mul.m <= worthPacking && !mul.b.transposed && stride%w.tiler().vector == 0 && stride%conflictingStride != 0
	p := product{width: band.width, cRow: band.cRow, bStep: panel, segments: 1, planes: 1}
	for front := start; front < stop && mul.ctx.Err() == nil; front += p.depth {
		p.depth, p.accumulate = min(mul.blockDepth, stop-front), front > start
		if inPlace {
			p.b, p.bStep, p.bPanel = mul.b.from(front, left, w.size), stride, panel
		} else {
			p.b, p.bPanel = w.pack(mul.b, front, left, p.depth, p.width/w.size), p.depth*panel
		}
		if front+p.depth == stop {
			p.bias, p.relu = band.bias, band.relu
		}
		for row := 0; row < band.rows; row += p.rows {
			p.rows, p.c = w.tiler().tileHeight(band.rows-row), band.c[row*band.cRow:]
			w.placeLeft(&p, mul.a, top+row, front)
			w.compute(&p)
		}
	}
}

// placeLeft points p at one tile of a, or at a copy where the tile would not stay in the cache as it lies.
func (w *workspace) placeLeft(p *product, a matrix, top, front int) {
	p.a, p.aRow, p.aStep = a.from(top, front, w.size), a.stride*w.size, w.size
	switch {
	case a.transposed:
		p.aRow, p.aStep = p.aStep, p.aRow
	case p.aRow%conflictingStride == 0 && p.width > 2*w.tiler().vector:
		stride := p.depth*w.size + 64
		tile := w.area(forLeft, p.rows*stride)
		copyRows(tile, stride, p.a, p.aRow, p.rows, p.depth*w.size)
		p.a, p.aRow = tile, stride
	}
}

// pack lays a block of b out as panels, and pads the last one with zeros.
func (w *workspace) pack(b matrix, front, left, depth, columns int) []byte {
	t := w.tiler()
	panel := 2 * t.vector
	width, panelSize := panel/w.size, depth*panel
	packed, done := w.area(forRight, ceilDiv(columns, width)*panelSize), 0
	if whole := columns / width; !b.transposed && t.pack != nil && whole > 0 {
		_ = b.from(front+depth-1, left+columns-1, w.size)[0] // for the assembly
		for row := 0; row < depth; row += packedRows {
			t.pack(&packed[row*panel], &b.from(front+row, left, w.size)[0], panelSize, b.stride*w.size, min(packedRows, depth-row), whole)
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
	return packed
}
