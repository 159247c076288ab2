package kernel

import (
	"context"
)

// How a product is cut into parts has no bearing on its bits, so it may follow the number of cores.
var (
	minPanels     = 4       // in a part, so that a tile of the left operand is worth loading
	minBand       = 48      // rows in a part, so that a block of the right operand is worth packing
	maxBand       = 2048    // which bounds the partial sums
	streamedBytes = 8 << 10 // of a row of b that a part of few rows takes
)

// A rectangle is a part of a result.
type rectangle struct{ top, rows, left, columns int }

// A grid cuts a result into rectangles of one size, or smaller at its edges.
type grid struct{ m, n, rows, columns int }

func (g grid) count() int { return ceilDiv(g.m, g.rows) * ceilDiv(g.n, g.columns) }

func (g grid) part(index int) rectangle {
	across := ceilDiv(g.n, g.columns)
	top, left := index/across*g.rows, index%across*g.columns
	return rectangle{top, min(g.rows, g.m-top), left, min(g.columns, g.n-left)}
}

// cost counts the multiply-adds, and the reading of b as a few rows more.
func (mul *multiplication) cost() int { return (mul.m + 8) * mul.n * mul.k }

func (mul *multiplication) partsFor(ctx context.Context) int { return partsFor(ctx, mul.cost()) }

// cut returns a grid whose blocks of b fit the cache, of about so many parts if it needs no more.
func (mul *multiplication) cut(parts int) grid {
	vector, size := active.tilers[mul.dtype].vector, mul.dtype.Size()
	panel := 2 * vector / size
	panels, widest := ceilDiv(mul.n, panel), blockBytes/2/mul.blockDepth()
	if mul.streams() {
		widest = streamedBytes / 2 / vector
	}
	across, down := ceilDiv(panels, max(widest, 1)), ceilDiv(mul.m, maxBand)
	// Each block across reads a again, and each band packs b again.
	across = max(across, min(ceilDiv(parts, down), panels/minPanels))
	down = max(down, min(ceilDiv(parts, across), mul.m/minBand))
	across = max(across, min(parts/partsPerCore/down, panels))
	return grid{mul.m, mul.n, ceilDiv(mul.m, down), ceilDiv(panels, across) * panel}
}
