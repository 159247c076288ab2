package kernel

import (
	"context"
	"math"

	"github.com/lockstep/lockstep/tensor"
)

var largestFinders = [dtypeCount]func(data []byte, stride, best, start, stop int) int{
	tensor.Int8: firstLargest[int8], tensor.Int16: firstLargest[int16], tensor.Int32: firstLargest[int32], tensor.Int64: firstLargest[int64],
	tensor.Uint8: firstLargest[uint8], tensor.Uint16: firstLargest[uint16], tensor.Uint32: firstLargest[uint32], tensor.Uint64: firstLargest[uint64],
	tensor.Float32: firstLargest[float32], tensor.Float64: firstLargest[float64],
}

// ArgMax finds the first largest element along an axis. NaN is larger than any number.
func ArgMax(ctx context.Context, out, x *tensor.Tensor, axis int) error {
	_, length, inner := split(x.Shape(), axis)
	find, size := largestFinders[x.DType()], x.DType().Size()
	positions := elements[int64](out)
	for lane := range positions {
		values := x.Bytes()[(lane/inner*length*inner+lane%inner)*size:]
		best := 0
		for start := 0; start < length; start += maxRun {
			if err := ctx.Err(); err != nil {
				return err
			}
			best = find(values, inner, best, start, min(start+maxRun, length))
		}
		positions[lane] = int64(best)
	}
	return ctx.Err()
}

// firstLargest goes on from the best position so far, through those from start up to stop.
func firstLargest[T number](data []byte, stride, best, start, stop int) int {
	values := cast[T](data)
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
