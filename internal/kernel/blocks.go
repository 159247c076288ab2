package kernel

import (
	"context"
	"math/bits"
)

// The rounding error of a chain of additions grows with its length. So a long sum is cut into blocks, each one chain,
// whose sums are added in a balanced tree. Where the cuts lie follows from the shapes and these two numbers alone.
// They must not depend on the processor, and a change to either changes results.
const (
	longestChain   = 1024 // terms that are added up in a register
	sequentialRows = 128  // rows that are added up in memory
)

// forSums is the area for a sum of blocks. It is free in the workspace of a part, since a bias lies in the kernel's.
const forSums = forBias

// sumBlocks sets dst to the sum of some blocks, each of which block writes to the memory that it is given. It uses the
// area for partials. Once ctx has ended, the sum is rubbish.
func (w *workspace) sumBlocks(ctx context.Context, dst []byte, blocks int, block func(dst []byte, index int)) {
	if blocks == 0 {
		clear(dst)
		return
	}
	w.sumHalves(ctx, dst, w.area(forPartials, bits.Len(uint(blocks-1))*len(dst)), 0, blocks, block)
}

// sumHalves needs as much spare memory as dst for each time that it halves the blocks.
func (w *workspace) sumHalves(ctx context.Context, dst, spare []byte, start, stop int, block func(dst []byte, index int)) {
	switch {
	case ctx.Err() != nil:
	case stop == start+1:
		block(dst, start)
	default:
		middle, second := (start+stop)/2, spare[:len(dst)]
		w.sumHalves(ctx, dst, spare, start, middle, block)
		w.sumHalves(ctx, second, spare[len(dst):], middle, stop, block)
		Combine(Add, w.dtype, dst, dst, second)
	}
}

// sumRows sets dst to the sum of count rows, in blocks. row returns one where it lies, or else makes it in room. It
// uses the areas for partials and sums.
func (w *workspace) sumRows(ctx context.Context, dst []byte, count int, row func(room []byte, index int) []byte) {
	room := w.area(forSums, min(count-1, 1)*len(dst))
	w.sumBlocks(ctx, dst, ceilDiv(count, sequentialRows), func(sum []byte, block int) {
		start, stop := block*sequentialRows, min((block+1)*sequentialRows, count)
		if first := row(sum, start); &first[0] != &sum[0] {
			copy(sum, first)
		}
		for i := start + 1; i < stop && ctx.Err() == nil; i++ {
			Combine(Add, w.dtype, sum, sum, row(room, i))
		}
	})
}
