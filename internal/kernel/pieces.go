package kernel

import (
	"context"

	"github.com/lockstep/lockstep/internal/cores"
)

// pieceWork bounds the multiply-adds between two looks at the context: about a millisecond of SIMD code.
const pieceWork = 1 << 25

// computeInPieces is compute for a product of any size. It cuts the result into pieces, between which it can stop, and
// the depth into blocks. Only the second has a bearing on the bits.
func (w *workspace) computeInPieces(ctx context.Context, p *product) {
	panel, terms := 2*w.tiler().vector, p.segments*p.depth
	oneChain := 0 < terms && terms <= longestChain && p.bSegment == 0
	if !oneChain {
		terms = longestChain // which bounds the partial sums too
	}
	large := p.planes*p.rows*ceilDiv(p.width, panel)*(panel/w.size) > pieceWork/terms
	switch {
	case ctx.Err() != nil:
	case w.ways > 1 && p.planes*p.rows*p.width/w.size*terms >= 2*leastPartCost:
		w.computeOnCores(ctx, p)
	case large:
		first, second := p.halves(panel)
		w.computeInPieces(ctx, &first)
		w.computeInPieces(ctx, &second)
	case oneChain:
		w.compute(p)
	default:
		w.computeInBlocks(ctx, p)
	}
}

// computeOnCores cuts a product in as many ways as the workspace may, and as it is worth.
func (w *workspace) computeOnCores(ctx context.Context, p *product) {
	panel, pieces := 2*w.tiler().vector, []product{*p}
	ways := min(w.ways, p.planes*p.rows*p.width/w.size*p.segments*p.depth/leastPartCost)
	for divisible := true; divisible && 2*len(pieces) <= ways; {
		whole := pieces
		pieces, divisible = nil, false
		for _, q := range whole {
			if q.width <= panel && q.planes == 1 && q.rows < 2*len(w.tiler().wide) {
				pieces = append(pieces, q)
				continue
			}
			first, second := q.halves(panel)
			pieces, divisible = append(pieces, first, second), true
		}
	}
	dtype := w.dtype
	cores.Share(ctx, len(pieces), func(i int) {
		own := takeWorkspace(dtype)
		defer own.release()
		own.computeInPieces(ctx, &pieces[i])
	})
}

// halves cuts between panels before planes, so that a panel of b stays in the cache for as long as it can.
func (p *product) halves(panel int) (first, second product) {
	first, second = *p, *p
	switch {
	case p.width > panel:
		panels := ceilDiv(p.width, panel) / 2
		first.width, second.width = panels*panel, p.width-panels*panel
		second.c, second.a, second.b = p.c[first.width:], p.a[p.aOffset(first.width):], p.b[panels*p.bPanel:]
		if p.bias != nil {
			second.bias = p.bias[first.width:]
		}
	case p.planes > 1:
		first.planes, second.planes = p.planes/2, p.planes-p.planes/2
		second.c, second.a = p.c[first.planes*p.cPlane:], p.a[first.planes*p.aPlane:]
	default:
		first.rows, second.rows = p.rows/2, p.rows-p.rows/2
		second.c, second.a = p.c[first.rows*p.cRow:], p.a[first.rows*p.aRow:]
	}
	return first, second
}

// blockOf returns the most segments of the given depth in a block, and the most levels of each.
func blockOf(depth int) (segments, levels int) {
	return max(longestChain/depth, 1), evenly(depth, longestChain, 1)
}

// computeInBlocks sums blocks that are each a few whole segments, or else a part of one.
func (w *workspace) computeInBlocks(ctx context.Context, p *product) {
	var blocks, depth, segments, perSegment int
	if p.segments*p.depth > 0 {
		segments, depth = blockOf(p.depth)
		perSegment = ceilDiv(p.depth, depth)
		blocks = ceilDiv(p.segments, segments) * perSegment
	}
	row := roundUp(p.width, w.tiler().vector)
	sum := w.area(forSums, p.planes*p.rows*row)
	w.sumBlocks(ctx, sum, blocks, func(dst []byte, block int) {
		first, front := block/perSegment*segments, block%perSegment*depth
		stop := min(first+segments, p.segments)
		q := *p
		q.c, q.width, q.cRow, q.cPlane, q.bias, q.relu, q.relu6 = dst, row, row, p.rows*row, nil, false, false
		q.depth, q.segments = min(depth, p.depth-front), stop-first
		bSegment := p.depth * p.bStep
		if p.bSegment != 0 {
			q.segments, bSegment = 1, p.bSegment // a tile cannot skip any of b
		}
		for segment := first; segment < stop; segment += q.segments {
			q.a, q.b = p.a[segment*p.aSegment+front*p.aStep:], p.b[segment*bSegment+front*p.bStep:]
			q.accumulate = segment > first
			w.compute(&q)
		}
	})
	w.store(p, sum, row)
}

// store takes p's sums, whose rows lie stride bytes apart, through its epilogue into c.
func (w *workspace) store(p *product, sums []byte, stride int) {
	for i := 0; p.bias != nil && i < len(sums); i += stride {
		row := sums[i:][:p.width]
		Combine(Add, w.dtype, row, row, p.bias[:p.width])
	}
	if p.relu {
		w.inPlace(Relu, sums)
	}
	if p.relu6 {
		w.inPlace(Relu6, sums)
	}
	for plane := range p.planes {
		copyRows(p.c[plane*p.cPlane:], p.cRow, sums[plane*p.rows*stride:], stride, p.rows, p.width)
	}
}
