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

// partialSums returns memory for sumBlocks to add up that many blocks of the given size.
func (w *workspace) partialSums(blocks, size int) []byte {
	return w.area(forPartials, (1+bits.Len(uint(max(blocks-1, 0))))*size)
}

// sumBlocks leaves the sum of the blocks from start up to stop in the first size bytes of partials, and returns those.
// block writes the sum of one block to dst. Once ctx has ended the sum is rubbish.
func (w *workspace) sumBlocks(ctx context.Context, partials []byte, size, start, stop int, block func(dst []byte, index int)) []byte {
	sum := partials[:size]
	switch {
	case ctx.Err() != nil:
	case stop == start:
		clear(sum)
	case stop == start+1:
		block(sum, start)
	default:
		middle := (start + stop) / 2
		w.sumBlocks(ctx, partials, size, start, middle, block)
		Combine(Add, w.dtype, sum, sum, w.sumBlocks(ctx, partials[size:], size, middle, stop, block))
	}
	return sum
}

// sumRows adds up count rows of the given size, in blocks. The sum lies in the area for partials.
func (w *workspace) sumRows(ctx context.Context, count, size int, row func(index int) []byte) []byte {
	blocks := ceilDiv(count, sequentialRows)
	return w.sumBlocks(ctx, w.partialSums(blocks, size), size, 0, blocks, func(dst []byte, block int) {
		first := block * sequentialRows
		copy(dst, row(first))
		for i := first + 1; i < min(first+sequentialRows, count) && ctx.Err() == nil; i++ {
			Combine(Add, w.dtype, dst, dst, row(i))
		}
	})
}
