package kernel

import "slices"

// The width of the tiles that turn b, and the unit of their depth.
const dotColumns, dotDepth = 16, 16

// dots reports whether there are so few rows that a transposed b is best turned in registers, and never stored.
func (mul *multiplication) dots() bool {
	return mul.m <= len(active.tilers[mul.dtype].dots) && mul.b.transposed && mul.packed == nil && !mul.adds &&
		!slices.ContainsFunc(mul.strips, func(s strip) bool { return s.a.transposed })
}

// computeDots cuts a part so that each of b's columns is read from end to end before the next, and only the last few need packing.
func (mul *multiplication) computeDots(w *workspace, r rectangle) {
	for stop := r.left + r.columns; r.left < stop; r.left += r.columns {
		r.columns = stop - r.left
		if mul.k > mul.chain() {
			r.columns = min(r.columns, dotColumns)
		} else if r.columns > dotColumns {
			r.columns -= r.columns % dotColumns
		}
		mul.computeWhole(w, r, nil)
	}
}

// dotStrip starts a chain of each element with the tiles that turn b.
func (w *workspace) dotStrip(p *product, s *strip, front int) {
	const tile = dotColumns * 4
	a, aRow, cRow := s.a.from(0, front, w.size), s.a.stride*w.size, s.c.stride*w.size
	// For the assembly.
	_, _ = a[(s.rows-1)*aRow+p.depth*w.size-1], s.c.data[(s.rows-1)*cRow+p.width-1]
	_ = p.b[(p.width/w.size-1)*p.bStep+p.depth*w.size-1]
	w.tile = tileJob{
		c: &s.c.data[0], a: &a[0], b: &p.b[0], cRow: cRow, aRow: aRow, bStep: p.bStep, depth: p.depth,
		tiles: p.width / tile, cTile: tile, bTile: dotColumns * p.bStep, biasTile: tile, relu: p.relu,
	}
	if p.bias != nil {
		w.tile.bias = &p.bias[:p.width][0]
	}
	w.tiler().dots[s.rows-1](&w.tile)
}
