package kernel

import "math"

// What a ReLU passes on, forward and backward, is often more than half zeros. A product with such a left operand goes row
// by row, and takes only the terms that are not zero, still in order of depth.
//
// That gives the tiles' bits. Adding a zero changes a sum only if the zero's factor is not finite, or the sum is a negative
// zero, and in both cases no term is skipped. So the choice may follow from the data.

// Each term loads all its vectors of b, so a block of b must stay in the first-level cache.
const (
	sparseDepth  = 64  // of a block, with a bit for each level in a mask
	sparseBytes  = 384 // of a block's width
	sparseBand   = 512 // rows whose sums are carried from block to block
	sparsePanels = 64  // the most in a part

	// Less than these would not pay for packing b, or keep the arithmetic units busy.
	sparseRows    = 48
	sparseColumns = 64
	sparseCost    = 1 << 19 // nor for looking at a
)

// A sparseJob is some rows of one block. Strides are in bytes.
type sparseJob struct {
	c, a, b, bias *byte // b is in panels, and bias may be nil
	start         *byte // the sums so far

	rows                 int
	cRow, aRow, startRow int

	levels uint64 // those that belong to the block
	forced uint64 // those that are taken even where a is zero

	add, relu bool // as in a tileJob
}

type sparseLoop func(*sparseJob)

var noSums [sparseBytes]byte

// isSparse guesses whether a has enough zeros that skipping them is faster.
func (mul *multiplication) isSparse() bool {
	t := &active.tilers[mul.dtype]
	if t.sparse == nil || mul.packed != nil || mul.cost() < sparseCost {
		return false
	}
	if mul.m < sparseRows || mul.n < sparseColumns || mul.k < sparseDepth {
		return false
	}
	return mul.density() < t.sparseBelow
}

// density returns the share of a's elements that are not zero, in a sample of short runs.
func (mul *multiplication) density() float64 {
	const runs, length = 32, 16
	const scatter = 13 // has no factor in common with runs
	seen, nonzero := 0, 0
	for i := range runs {
		s := &mul.strips[i*len(mul.strips)/runs]
		lines, each := s.rows, mul.k
		if s.a.transposed {
			lines, each = each, lines
		}
		count := min(length, each)
		// Runs at even steps could all fall on lines of one kind, such as the first of each sequence.
		shuffled := i * scatter % runs
		line := (i*lines + shuffled*lines/runs) / runs
		first := line*s.a.stride + shuffled*(each-count)/(runs-1)
		for _, bits := range cast[uint32](s.a.data)[first:][:count] {
			nonzero += int(min(bits<<1, 1)) // without the sign
		}
		seen += count
	}
	return float64(nonzero) / float64(seen)
}

// computeSparse cuts a part into bands, and leaves the columns that do not fill a vector to the tiles.
func (mul *multiplication) computeSparse(w *workspace, r rectangle, into *matrix) {
	compute := func(top, rows, left, columns int) {
		piece := rectangle{r.top + top, rows, r.left + left, columns}
		switch {
		case columns == 0:
		case into == nil:
			mul.computeWhole(w, piece, nil)
		default:
			mul.computeWhole(w, piece, &matrix{data: into.from(top, left, w.size), stride: into.stride})
		}
	}
	rest := r.columns % w.lanes()
	band := evenly(r.rows, min(sparseBand, maxKeptArea/spread(mul.chain()*w.size)), 1)
	for top := 0; top < r.rows; top += band {
		rows := min(band, r.rows-top)
		compute(top, rows, 0, r.columns-rest)
		compute(top, rows, r.columns-rest, rest)
	}
}

// sumSparse is sumChain for whole vectors, and a chain of at least one block.
func (mul *multiplication) sumSparse(w *workspace, strips []strip, r rectangle, start, stop int, epilogue *product) {
	// The caller needs its strips again for the next chain, so a copy of them lies behind the workspace's.
	others := len(w.strips)
	w.strips = append(w.strips, strips...)
	strips, w.strips = w.strips[others:], w.strips[:others]
	w.storeByRows(strips, r.rows, start, stop)

	for left := 0; left < r.columns && mul.ctx.Err() == nil; {
		columns := min(evenly(r.columns-left, sparseBytes/w.size, 2*w.lanes()), r.columns-left)
		for done := start; done < stop; done += sparseDepth {
			// The last block overlaps the one before, so that no mask is made of what lies past a's rows.
			front := min(done, stop-sparseDepth)
			block := sparseBlock{front: front - start, left: left, columns: columns, first: done == start, last: done+sparseDepth >= stop}
			b := w.pack(forRight, mul.b, front, r.left+left, sparseDepth, columns)
			w.sparse = sparseJob{b: &b[0], levels: math.MaxUint64 << (done - front)}
			if !w.finiteRun(b) {
				w.sparse.forced = math.MaxUint64
			}
			if block.last {
				w.sparse.add, w.sparse.relu = mul.adds, epilogue.relu
			}
			if block.last && epilogue.bias != nil {
				w.sparse.bias = &epilogue.bias[left*w.size:][:columns*w.size][0]
			}
			w.runSparse(block, strips, w.area(forCarried, r.rows*columns*w.size))
		}
		left += columns
	}
}

// storeByRows leaves the strips with only the given levels of a, stored row by row.
func (w *workspace) storeByRows(strips []strip, rows, start, stop int) {
	stride, top := spread((stop-start)*w.size), 0
	for i := range strips {
		s := &strips[i]
		s.a.data = s.a.from(0, start, w.size)
		if s.a.transposed {
			turned := matrix{data: w.area(forLeft, rows*stride)[top*stride:], stride: stride / w.size}
			transpose(w.size, turned.data, turned.stride, s.a.data, s.a.stride, stop-start, s.rows)
			s.a = turned
		}
		top += s.rows
	}
}

// A sparseBlock says where a block lies in a chain and in a part.
type sparseBlock struct {
	front, left, columns int
	first, last          bool // of the chain
}

// runSparse takes all strips past the block that the workspace's job has. Between blocks their sums lie in carried.
func (w *workspace) runSparse(block sparseBlock, strips []strip, carried []byte) {
	job, loop := &w.sparse, w.tiler().sparse[block.columns/w.lanes()-1]
	for i := range strips {
		s := &strips[i]
		// rowsOf checks bounds for the assembly.
		rowsOf := func(m matrix, left, columns int) (first *byte, stride int) {
			return &m.from(0, left, w.size)[:((s.rows-1)*m.stride+columns)*w.size][0], m.stride * w.size
		}
		job.rows = s.rows
		job.a, job.aRow = rowsOf(s.a, block.front, sparseDepth)
		job.c, job.cRow = rowsOf(matrix{data: carried, stride: block.columns}, 0, block.columns)
		job.start, job.startRow = job.c, job.cRow
		if block.first {
			job.start, job.startRow = &noSums[0], 0
		}
		if block.last {
			job.c, job.cRow = rowsOf(s.c, block.left, block.columns)
		}
		loop(job)
		carried = carried[s.rows*block.columns*w.size:]
	}
}
