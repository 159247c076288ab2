package kernel

// The right operand is packed, a block at a time, into panels. A few rows of the left operand then stay in the
// first-level cache while the block streams past them from the second.
const (
	leftBytes    = 24 << 10 // of a tile of the left operand
	blockVectors = 8 << 10  // 256 KiB with AVX2 and 512 KiB with AVX-512, or half of a usual second-level cache
	worthPacking = 24       // rows of the left operand, up to which a right one in whole vectors is read where it lies
	streamDepth  = 16       // rows of a right operand that are read side by side
	packedDepth  = 256      // the most of a block whose left operand is packed
	cachedBytes  = 2 << 20  // of a right operand that is likely in a cache, where reading it down its columns is fast

	// Addresses that are a multiple of this apart compete for the few ways of the first-level cache.
	conflictingStride = 2048
	oneSetStride      = 4096 // at which they all fall into one set, and not two
	cacheWays         = 8
)

// chain returns the number of terms in each of the sums that make up an element.
func (mul *multiplication) chain() int { return chainOf(mul.k) }

func chainOf(depth int) int { return evenly(depth, longestChain, 16) }

// compute computes a part of the result. If into is set, that takes the place of the rectangle in c.
func (mul *multiplication) compute(w *workspace, r rectangle, into *matrix) {
	switch {
	case into == nil && mul.dots():
		mul.computeDots(w, r)
	case mul.sparse:
		mul.computeSparse(w, r, into)
	default:
		mul.computeWhole(w, r, into)
	}
}

func (mul *multiplication) computeWhole(w *workspace, r rectangle, into *matrix) {
	strips := w.strips[:0]
	top := 0
	for _, s := range mul.strips {
		if first, stop := max(r.top-top, 0), min(r.top+r.rows-top, s.rows); first < stop {
			own := strip{s.a, s.c, stop - first}
			own.a.data = s.a.from(first, 0, w.size)
			if into == nil {
				own.c.data = s.c.from(first, r.left, w.size)
			} else {
				own.c = matrix{data: into.from(top+first-r.top, 0, w.size), stride: into.stride}
			}
			strips = append(strips, own)
		}
		top += s.rows
	}
	w.strips = strips
	epilogue := product{width: r.columns * w.size, planes: 1, relu: mul.relu}
	if mul.bias != nil {
		epilogue.bias = mul.bias[r.left*w.size:]
	}
	if mul.k <= mul.chain() {
		mul.sumChain(w, strips, r, 0, &epilogue)
	} else {
		mul.sumChains(w, strips, r, &epilogue)
	}
}

// sumChains is for elements that have more terms than one chain may.
func (mul *multiplication) sumChains(w *workspace, strips []strip, r rectangle, epilogue *product) {
	w.strips = append(w.strips, strips...)
	partial := w.strips[len(strips):]
	row := roundUp(epilogue.width, w.tiler().vector)
	sums := w.area(forSums, r.rows*row)
	w.sumBlocks(mul.ctx, sums, ceilDiv(mul.k, mul.chain()), func(dst []byte, chain int) {
		for i := range partial {
			partial[i].c, dst = matrix{data: dst, stride: row / w.size}, dst[partial[i].rows*row:]
		}
		mul.sumChain(w, partial, r, chain*mul.chain(), &product{})
	})
	for _, s := range strips {
		epilogue.c, epilogue.cRow, epilogue.rows = s.c.data, s.c.stride*w.size, s.rows
		w.store(epilogue, sums[:s.rows*row], row)
		sums = sums[s.rows*row:]
	}
}

// sumChain computes the chain that starts at the given depth, and takes it through the epilogue's bias and ReLU.
func (mul *multiplication) sumChain(w *workspace, strips []strip, r rectangle, start int, epilogue *product) {
	stop := min(start+mul.chain(), mul.k)
	if mul.sparse && stop-start >= sparseDepth && r.columns%w.lanes() == 0 {
		mul.sumSparse(w, strips, r, start, stop, epilogue)
		return
	}
	p := product{width: r.columns * w.size, segments: 1, planes: 1, add: mul.adds}
	front := start
	if mul.dots() && r.columns%dotColumns == 0 && stop-start >= dotDepth {
		p.depth = (stop - start) / dotDepth * dotDepth
		p.b, p.bStep = mul.b.from(front, r.left, w.size), mul.b.stride*w.size
		if front += p.depth; front == stop {
			p.bias, p.relu = epilogue.bias, epilogue.relu
		}
		for i := range strips {
			w.dotStrip(&p, &strips[i], start)
		}
	}
	for depth := mul.blockDepth(); front < stop && mul.ctx.Err() == nil; front += p.depth {
		p.depth, p.accumulate = min(depth, stop-front), front > start
		mul.placeRight(w, &p, r, front)
		if front+p.depth == stop {
			p.bias, p.relu = epilogue.bias, epilogue.relu
		}
		for i := range strips {
			w.multiplyStrip(&p, &strips[i], front)
		}
	}
}

// placeRight points p at a block of b: where it lies, or packed.
func (mul *multiplication) placeRight(w *workspace, p *product, r rectangle, front int) {
	panel := 2 * w.tiler().vector
	switch {
	case mul.packed != nil:
		p.b, p.bStep, p.bPanel = mul.packed[r.left*w.size*mul.k+front*panel:], panel, mul.k*panel
	case mul.readsInPlace(r.rows):
		p.b, p.bStep, p.bPanel = mul.b.from(front, r.left, w.size), mul.b.stride*w.size, panel
	case !mul.b.transposed && mul.k*mul.n*w.size <= cachedBytes && p.width >= panel:
		w.deferPacking(p, mul.b, front, r.left)
	default:
		p.b, p.bStep, p.bPanel = w.pack(forRight, mul.b, front, r.left, p.depth, r.columns), panel, p.depth*panel
	}
}

// streams reports whether there are so few rows that b is best read row by row, as it lies.
func (mul *multiplication) streams() bool {
	t := &active.tilers[mul.dtype]
	return mul.m <= 2*len(t.wide) && !mul.b.transposed && mul.n*mul.dtype.Size()%t.vector == 0 && mul.n*mul.k*mul.dtype.Size() > blockVectors/2*t.vector
}

func (mul *multiplication) readsInPlace(rows int) bool {
	size := mul.dtype.Size()
	inWholeVectors := !mul.b.transposed && mul.n*size%active.tilers[mul.dtype].vector == 0
	return inWholeVectors && rows <= worthPacking && mul.b.stride*size%conflictingStride != 0 || mul.streams()
}

func (mul *multiplication) blockDepth() int {
	switch {
	case mul.adds:
		return mul.k
	case mul.streams() && mul.b.stride*mul.dtype.Size()%conflictingStride == 0:
		return cacheWays
	case mul.streams():
		return streamDepth
	}
	t := &active.tilers[mul.dtype]
	deepest := leftBytes / (len(t.wide) * mul.dtype.Size())
	if mul.strips[0].a.transposed {
		// It is packed in panels, and again for each block of b. Shallower blocks are wider, and so fewer.
		deepest = min(leftBytes/(2*t.vector), packedDepth)
	}
	return evenly(min(mul.chain(), mul.k), deepest, 4)
}

// widest returns the most panels of a block.
func (mul *multiplication) widest() int {
	if mul.sparse {
		return sparsePanels
	}
	if mul.streams() {
		return streamedBytes / 2 / active.tilers[mul.dtype].vector
	}
	return max(blockVectors/2/mul.blockDepth(), 1)
}

// multiplyStrip runs a strip's tiles past the block of b that p has.
func (w *workspace) multiplyStrip(p *product, s *strip, front int) {
	t := w.tiler()
	panel := 2 * t.vector
	p.cRow = s.c.stride * w.size
	if s.a.transposed && (p.width > 2*panel || s.a.stride*w.size%conflictingStride == 0) {
		w.multiplyTurnedStrip(p, s, front)
		return
	}
	p.a = s.a.from(0, front, w.size)
	p.aRow, p.aStep = s.a.steps(w.size)
	if len(t.wide) <= cacheWays || p.aRow%oneSetStride != 0 || p.width <= panel || p.depth <= streamDepth {
		p.rows, p.c = s.rows, s.c.data
		w.compute(p)
		return
	}
	// A tile has more rows than one set of the cache holds.
	stride := spread(p.depth * w.size)
	for top := 0; top < s.rows; top += p.rows {
		p.rows, p.c = t.tileHeight(s.rows-top), s.c.from(top, 0, w.size)
		p.a, p.aRow = w.area(forLeft, p.rows*stride), stride
		copyRows(p.a, stride, s.a.from(top, front, w.size), s.a.stride*w.size, p.rows, p.depth*w.size)
		w.compute(p)
	}
}

// multiplyTurnedStrip packs a transposed a. A tile takes a few bytes from each of many lines, which may compete for the cache,
// while a panel's lie together. It packs several panels at once, since a lone line of each row comes slowly from memory.
func (w *workspace) multiplyTurnedStrip(p *product, s *strip, front int) {
	const together = 8
	panel := 2 * w.tiler().vector
	height := panel / w.size
	p.aRow, p.aStep = w.size, panel
	for top := 0; top < s.rows; top += height {
		if top%(together*height) == 0 {
			p.a = w.pack(forLeft, s.a.turned(), front, top, p.depth, min(together*height, s.rows-top))
		}
		p.rows, p.c = min(height, s.rows-top), s.c.from(top, 0, w.size)
		w.compute(p)
		p.a = p.a[p.depth*panel:]
	}
}

// spread returns a stride for rows of so many bytes. As an odd number of lines, it spreads them over the whole cache.
func spread(bytes int) int {
	const line = 64
	return roundUp(bytes, line) | line
}
