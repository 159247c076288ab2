package kernel

import (
	"context"

	"github.com/lockstep/lockstep/tensor"
)

var cumSums = [dtypeCount]func(ctx context.Context, out, x *tensor.Tensor, axis int, reverse bool) error{
	tensor.Int8: cumSum[uint8, uint64], tensor.Int16: cumSum[uint16, uint64], tensor.Int32: cumSum[uint32, uint64], tensor.Int64: cumSum[uint64, uint64],
	tensor.Uint8: cumSum[uint8, uint64], tensor.Uint16: cumSum[uint16, uint64], tensor.Uint32: cumSum[uint32, uint64], tensor.Uint64: cumSum[uint64, uint64],
	tensor.Float32: cumSum[float32, float64], tensor.Float64: cumSum[float64, float64],
}

// CumSum gives the running sums along an axis, from its start or in reverse from its end. Each is one chain of additions,
// so floats are added in float64.
func CumSum(ctx context.Context, out, x *tensor.Tensor, axis int, reverse bool) error {
	if x.Len() == 0 {
		return nil
	}
	return cumSums[x.DType()](ctx, out, x, axis, reverse)
}

// cumSum takes strips of neighbouring columns, so that it reads whole cache lines.
func cumSum[T, Sum number](ctx context.Context, out, x *tensor.Tensor, axis int, reverse bool) error {
	outer, length, inner := split(x.Shape(), axis)
	strips, first, step := ceilDiv(inner, laneCount), 0, inner
	if reverse {
		first, step = (length-1)*inner, -inner
	}
	results, terms := elements[T](out), elements[T](x)
	return inParts(ctx, x.DType(), outer*strips, x.Len()*elementCost, func(w *workspace, _, start, stop int) {
		room := cast[Sum](w.area(forPartials, 8*laneCount))
		for strip := start; strip < stop; strip++ {
			column := strip % strips * laneCount
			sums := room[:min(inner-column, laneCount)]
			clear(sums)
			offset := strip/strips*length*inner + first + column
			for done := 0; done < length; done += longestChain {
				if ctx.Err() != nil {
					return
				}
				accumulate(sums, results, terms, offset+done*step, step, min(length-done, longestChain))
			}
		}
	})
}

// accumulate adds so many rows of terms to sums, and leaves the sums so far in the place of each in results.
func accumulate[T, Sum number](sums []Sum, results, terms []T, offset, step, rows int) {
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
