package kernel

import (
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// A kernel elsewhere gives the bits of ours if it adds in the same order. This file states those orders as data.

// The lengths at which sums are cut. Each is explained where it is defined.
const (
	LongestChain   = longestChain
	SequentialRows = sequentialRows
	LaneCount      = laneCount
	RoundIndices   = roundIndices
	BlockQueries   = blockQueries
	BlockKeys      = blockKeys
)

// A Run is terms that are added in one chain, which starts from zero.
type Run struct {
	First, Count int
	Width        int // if not 0, the terms are a rectangle of pixels, in rows of so many
	Merges       int // how often the last two sums so far are added after this one
}

// An Order is a tree of additions in postfix form. Its leaves are runs.
type Order []Run

// merge adds the last two sums so far.
func (o Order) merge() { o[len(o)-1].Merges++ }

// inHalves appends the sum of some parts as sumBlocks takes it.
func (o *Order) inHalves(start, stop int, part func(index int)) {
	if stop == start+1 {
		part(start)
		return
	}
	o.inHalves(start, (start+stop)/2, part)
	o.inHalves((start+stop)/2, stop, part)
	o.merge()
}

// inTurn appends the sum of some parts from the first to the last.
func (o *Order) inTurn(start, stop int, part func(index int)) {
	for index := start; index < stop; index++ {
		part(index)
		if index > start {
			o.merge()
		}
	}
}

// inRows appends the sum of some parts as sumRows takes it.
func (o *Order) inRows(count int, part func(index int)) {
	o.inHalves(0, ceilDiv(count, sequentialRows), func(block int) {
		o.inTurn(block*sequentialRows, min((block+1)*sequentialRows, count), part)
	})
}

// inBlocks appends the sum of some segments as computeInBlocks takes it. Each block is whole segments, or a part of one.
func (o *Order) inBlocks(segments, depth int, block func(segments, levels interval)) {
	most, levels := blockOf(depth)
	perSegment := ceilDiv(depth, levels)
	o.inHalves(0, ceilDiv(segments, most)*perSegment, func(index int) {
		first, front := index/perSegment*most, index%perSegment*levels
		block(interval{first, min(most, segments-first)}, interval{front, min(levels, depth-front)})
	})
}

// span appends a run of at most so many terms, which ends before stop.
func (o *Order) span(first, count, stop int) {
	*o = append(*o, Run{First: first, Count: min(count, stop-first)})
}

// ProductOrder returns that of each element of a [MatMul].
func ProductOrder(depth int) (o Order) {
	if depth == 0 {
		return Order{{}}
	}
	chain := chainOf(depth)
	o.inHalves(0, ceilDiv(depth, chain), func(index int) { o.span(index*chain, chain, depth) })
	return o
}

// WindowOrder returns that of each result of a convolution, or of its images' gradient, whose window has so many rows of
// so many terms.
func WindowOrder(rows, depth int) (o Order) {
	if rows*depth == 0 {
		return Order{{}}
	}
	o.inBlocks(rows, depth, func(rows, levels interval) {
		o = append(o, Run{First: rows.first*depth + levels.first, Count: rows.count * levels.count})
	})
	return o
}

// RowNormOrder returns that of the gradient of a [RowNorm]'s weight, over so many rows.
func RowNormOrder(rows int) (o Order) {
	o.inRows(ceilDiv(rows, sequentialRows), func(block int) { o.span(block*sequentialRows, sequentialRows, rows) })
	return o
}

// A Convolution tells the method and the order of one, from its shapes. They must have elements.
type Convolution struct {
	convolver
	dtype       tensor.DType
	filterBytes int
}

// ConvolutionOf takes the shapes of the images, of the result and of the filters.
func ConvolutionOf(dtype tensor.DType, x, y, filters tensor.Shape, window Window) *Convolution {
	f := filter{nil, filters[0], filters[1], filters[2], filters[3]}
	return &Convolution{convolverOf(imagesIn(nil, dtype, x), imagesIn(nil, dtype, y), f, window), dtype, filters.Len() * dtype.Size()}
}

// IsProduct reports whether the convolution and its gradients are each a [MatMul].
func (c *Convolution) IsProduct() bool { return c.suitsMatMul() }

// IsWinograd reports whether they go by Winograd's method.
func (c *Convolution) IsWinograd() bool { return c.suitsWinograd(c.dtype) }

// FilterOrder returns that of the filters' gradient, and the steps between the rows and the columns of its rectangles.
// Its terms are the pixels of the result, counted through all images.
func (c *Convolution) FilterOrder() (o Order, rowStep, columnStep int) {
	y := c.whole.y
	rowPeriod, _ := c.whole.window.period(0)
	columnStep, _ = c.whole.window.period(1)
	rowStep = rowPeriod * y.width
	parts := filterParts(y.count, c.filterBytes)
	o.inTurn(0, parts, func(part int) {
		start, stop := y.count*part/parts, y.count*(part+1)/parts
		o.inRows(c.sections(), func(index int) {
			s, origin := c.section(index), index/c.sectionsAlong(1)*y.width+index%c.sectionsAlong(1)
			down, across := s.window.patch(s.x, s.y, c.patchPixels(s.x))
			perRow := ceilDiv(s.y.width, across)
			patches := ceilDiv(s.y.height, down) * perRow
			o.inRows((stop-start)*patches, func(index int) {
				top, left := index%patches/perRow*down, index%perRow*across
				corner := (start+index/patches)*y.height*y.width + origin + top*rowStep + left*columnStep
				o.inBlocks(min(down, s.y.height-top), min(across, s.y.width-left), func(rows, columns interval) {
					first := corner + rows.first*rowStep + columns.first*columnStep
					o = append(o, Run{First: first, Count: rows.count * columns.count, Width: columns.count})
				})
			})
		})
	})
	return o, rowStep, columnStep
}

// WinogradFilterOrder returns that of each plane of the filters' gradient. Its terms are the squares.
func (c *Convolution) WinogradFilterOrder() (o Order) {
	squares, parts := tilingOf(c.whole.y).count(), c.winogradParts()
	o.inTurn(0, parts, func(part int) {
		start, stop := squares*part/parts, squares*(part+1)/parts
		o.inRows(ceilDiv(stop-start, longestChain), func(chain int) { o.span(start+chain*longestChain, longestChain, stop) })
	})
	return o
}

func (window Window) patch(x, y images, pixels int) (down, across int) {
	return patchOf(window.overlap(0, x.height, y.height), window.overlap(1, x.width, y.width), pixels)
}

// PoolPatch returns the results along each axis of the patches in which the gradient of a pooling adds them up.
func (window Window) PoolPatch(x, pooled tensor.Shape) (down, across int) {
	return window.patch(imagesIn(nil, tensor.Uint8, x), imagesIn(nil, tensor.Uint8, pooled), patchPixels)
}

// A Pass is one step of a [Reduce], which folds the middle axis of its operand.
type Pass struct{ Outer, Length, Inner int }

// ReductionPasses returns those over the marked axes of a shape that has elements.
func ReductionPasses(shape tensor.Shape, reduced []bool) (passes []Pass) {
	shape = slices.Clone(shape)
	for run := nextRun(shape, reduced); run.count > 0; run = nextRun(shape, reduced) {
		folded := shape[run.first:][:run.count]
		passes = append(passes, Pass{shape[:run.first].Len(), folded.Len(), shape[run.first+run.count:].Len()})
		for axis := range folded {
			folded[axis] = 1
		}
	}
	return passes
}
