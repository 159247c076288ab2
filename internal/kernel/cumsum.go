package kernel

import (
	"context"

	"github.com/lockstep/lockstep/tensor"
)

// Integers wrap, so those of one size share a loop.
var accumulators = [dtypeCount]func(sums, results, terms []byte, offset, step, rows int){
	tensor.Int8: accumulate[uint8, uint64], tensor.Int16: accumulate[uint16, uint64],
	tensor.Uint8: accumulate[uint8, uint64], tensor.Uint16: accumulate[uint16, uint64],
	tensor.Int32: accumulate[uint32, uint64], tensor.Int64: accumulate[uint64, uint64],
	tensor.Uint32: accumulate[uint32, uint64], tensor.Uint64: accumulate[uint64, uint64],
	tensor.Float32: accumulate[float32, float64], tensor.Float64: accumulate[float64, float64],
}

// CumSum gives the running sums along an axis, from its start or in reverse from its end. Each is one chain of additions,
// so floats are added in float64. It takes strips of neighbouring columns, so that it reads whole cache lines.
func CumSum(ctx context.Context, out, x *tensor.Tensor, axis int, reverse bool) error {
	if x.Len() == 0 {
		return nil
	}
	outer, length, inner := split(x.Shape(), axis)
	strips, first, step := ceilDiv(inner, laneCount), 0, inner
	if reverse {
		first, step = (length-1)*inner, -inner
	}
	accumulate := accumulators[x.DType()]
	return inParts(ctx, x.DType(), outer*strips, x.Len()*elementCost, func(w *workspace, _, start, stop int) {
		room := w.area(forPartials, 8*laneCount)
		for strip := start; strip < stop; strip++ {
			column := strip % strips * laneCount
			sums := room[:8*min(inner-column, laneCount)]
			clear(sums)
			offset := strip/strips*length*inner + first + column
			for done := 0; done < length; done += longestChain {
				if ctx.Err() != nil {
					return
				}
				accumulate(sums, out.Bytes(), x.Bytes(), offset+done*step, step, min(length-done, longestChain))
			}
		}
	})
}

// accumulate adds so many rows of terms to sums, and leaves the sums so far in the place of each in results.
func accumulate[T, Sum number](sumBytes, resultBytes, termBytes []byte, offset, step, rows int) {
	sums, results, terms := cast[Sum](sumBytes), cast[T](resultBytes), cast[T](termBytes)
	if len(sums) == 1 { // which can stay in a register
		sum := sums[0]
		for row := range rows {
			sum += Sum(terms[offset+row*step])
			results[offset+row*step] = T(sum)
		}
		sums[0] = sum
		return
	}
	for row := range rows {
		dst, src := results[offset+row*step:][:len(sums)], terms[offset+row*step:][:len(sums)]
		for i, term := range src {
			sums[i] += Sum(term)
			dst[i] = T(sums[i])
		}
	}
}
