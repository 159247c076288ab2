package kernel

// How a product is cut into parts has no bearing on its bits, so it may follow the number of cores.
const (
	spareCost     = 1 << 21  // of a part that is cut only so that a core that is slow or late can do fewer
	minPanels     = 4        // in a part, so that a tile of the left operand is worth loading
	minBand       = 48       // rows in a part, so that a block of the right operand is worth packing
	maxBand       = 2048     // which bounds the partial sums
	streamedBytes = 16 << 10 // of a row of b that a part of few rows takes
)

// A rectangle is a part of a result.
type rectangle struct{ top, rows, left, columns int }

// A grid cuts a result into rectangles of one size, or smaller at its edges. A core takes consecutive ones.
type grid struct {
	m, n, rows, columns int
	byColumns           bool // they are counted down each column of the grid in turn
}

func (g grid) count() int { return ceilDiv(g.m, g.rows) * ceilDiv(g.n, g.columns) }

func (g grid) part(index int) rectangle {
	down, across := ceilDiv(g.m, g.rows), ceilDiv(g.n, g.columns)
	top, left := index/across*g.rows, index%across*g.columns
	if g.byColumns {
		top, left = index%down*g.rows, index/down*g.columns
	}
	return rectangle{top, min(g.rows, g.m-top), left, min(g.columns, g.n-left)}
}

// cost counts the multiply-adds, and the reading of b as a few rows more.
func (mul *multiplication) cost() int { return (mul.m + 8) * mul.n * mul.k }

// cut returns a grid whose blocks of b fit the cache, with parts for so many cores.
func (mul *multiplication) cut(threads int) grid {
	vector, size := active.tilers[mul.dtype].vector, mul.dtype.Size()
	panel := 2 * vector / size
	panels := ceilDiv(mul.n, panel)
	across, down := ceilDiv(panels, mul.widest()), ceilDiv(mul.m, maxBand)
	// Each core has rows of its own or columns of its own, whichever leaves less that all must read. Caches are far apart.
	// A transposed a usually makes a weight's gradient, whose update goes by rows.
	sharesLess := mul.m*(mul.k+mul.n) < 2*mul.k*mul.n && (!mul.strips[0].a.transposed || mul.m < threads*minBand)
	byColumns := sharesLess || mul.m < threads*len(active.tilers[mul.dtype].wide)
	if byColumns {
		across = min(roundUp(across, threads), panels)
	} else {
		down = roundUp(down, threads)
	}
	// Each block across reads a again, and each band packs b again. Rows that stream must stay long.
	if threads > 1 && !mul.streams() {
		parts := min(mul.cost()/spareCost, threads*partsPerCore)
		for across*down*2 <= parts && panels >= 2*across*minPanels {
			across *= 2
		}
		for across*down*2 <= parts && mul.m >= 2*down*minBand {
			down *= 2
		}
		for across*down*2 <= threads && mul.m >= 2*down {
			down *= 2
		}
	}
	return grid{mul.m, mul.n, ceilDiv(mul.m, down), ceilDiv(panels, across) * panel, byColumns}
}
