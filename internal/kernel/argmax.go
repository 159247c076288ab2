package kernel

import (
	"context"
	"math"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

var argMaxes = [dtypeCount]func(ctx context.Context, out []int64, x *tensor.Tensor, length, inner int){
	tensor.Int8: argMax[int8], tensor.Int16: argMax[int16], tensor.Int32: argMax[int32], tensor.Int64: argMax[int64],
	tensor.Uint8: argMax[uint8], tensor.Uint16: argMax[uint16], tensor.Uint32: argMax[uint32], tensor.Uint64: argMax[uint64],
	tensor.Float32: argMax[float32], tensor.Float64: argMax[float64],
}

// ArgMax finds the first largest element along an axis. NaN is larger than any number.
func ArgMax(ctx context.Context, out, x *tensor.Tensor, axis int) error {
	if out.Len() > 0 {
		_, length, inner := split(x.Shape(), axis)
		argMaxes[x.DType()](ctx, elements[int64](out), x, length, inner)
	}
	return ctx.Err()
}

func argMax[T number](ctx context.Context, out []int64, x *tensor.Tensor, length, inner int) {
	for block := range slices.Chunk(elements[T](x), length*inner) {
		for column := range inner {
			best := 0
			for start := 0; start < length; start += maxRun {
				if ctx.Err() != nil {
					return
				}
				best = firstLargest(block[column:], inner, best, start, min(start+maxRun, length))
			}
			out[column] = int64(best)
		}
		out = out[inner:]
	}
}

// firstLargest goes on from the best position so far, through those from start up to stop.
func firstLargest[T number](values []T, stride, best, start, stop int) int {
	largest := values[best*stride]
	if isNaN(largest) {
		return best
	}
	for i := start; i < stop; i++ {
		value := values[i*stride]
		if value <= largest {
			continue
		}
		if isNaN(value) {
			return i
		}
		best, largest = i, value
	}
	return best
}

func isNaN[T number](x T) bool { return math.IsNaN(float64(x)) }
