package kernel

import (
	"context"
	"math"
	"math/bits"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// laneCount is the width of the rows into which narrower ones are joined, and from which they are folded back.
const laneCount = 512

// Reduce combines the elements of x over the marked axes with Add, Maximum or Minimum. Nothing at all
// combines to the op's identity.
func Reduce(ctx context.Context, op Op, out, x *tensor.Tensor, reduced []bool) error {
	if x.Len() == 0 {
		identity := map[Op]float64{Add: 0, Maximum: math.Inf(-1), Minimum: math.Inf(1)}[op]
		Fill(out.Bytes(), Element(out.DType(), identity))
		return nil
	}
	r := reducer{ctx, op, takeWorkspace(x.DType())}
	defer r.release()
	shape, data, spare, next := x.Shape(), x.Bytes(), forLeft, forRight
	for run := nextRun(shape, reduced); run.count > 0; run = nextRun(shape, reduced) {
		outer, length := shape[:run.first].Len(), shape[run.first:][:run.count].Len()
		for axis := range run.count {
			shape[run.first+axis] = 1
		}
		result := out.Bytes()
		if len(data)/length > len(result) {
			result = r.area(spare, len(data)/length)
			spare, next = next, spare
		}
		width := len(result) / outer
		for i := 0; i < outer && ctx.Err() == nil; i++ {
			r.reduce(result[i*width:][:width], data[i*width*length:][:width*length])
		}
		data = result
	}
	copy(out.Bytes(), data)
	return ctx.Err()
}

// nextRun returns the neighbouring axes to reduce next, or none. Outer ones are faster, but short ones wait for longer
// ones, since they would leave a partial result that is nearly as large as the operand.
func nextRun(shape tensor.Shape, reduced []bool) (next interval) {
	const longEnough = 8
	best := 1
	for axis := 0; axis < len(shape); axis++ {
		first, length := axis, 1
		for ; axis < len(shape) && (reduced[axis] || shape[axis] == 1); axis++ {
			length *= shape[axis]
		}
		if min(length, longEnough) > best {
			next, best = interval{first, axis - first}, min(length, longEnough)
		}
	}
	return next
}

type reducer struct {
	ctx context.Context
	op  Op
	*workspace
}

// reduce combines the rows of src, each as wide as dst.
func (r *reducer) reduce(dst, src []byte) {
	width := min(max(laneCount*r.size/len(dst), 1)*len(dst), len(src))
	joined := len(src) / width
	halves := r.area(forPartials, bits.Len(uint(joined/sequentialRows))*width)
	if width == len(dst) {
		r.rows(dst, src, halves)
		return
	}
	lanes := r.area(forEdge, width)
	r.rows(lanes, src[:joined*width], halves)
	r.into(lanes, src[joined*width:])
	for len(lanes) > len(dst) {
		half := (len(lanes)/len(dst) + 1) / 2 * len(dst)
		r.into(lanes, lanes[half:])
		lanes = lanes[:half]
	}
	copy(dst, lanes)
}

// rows needs a row of halves for each time that it splits src.
func (r *reducer) rows(dst, src, halves []byte) {
	if r.ctx.Err() != nil {
		return
	}
	if count := len(src) / len(dst); count > sequentialRows {
		middle, second := count/2*len(dst), halves[:len(dst)]
		r.rows(dst, src[:middle], halves)
		r.rows(second, src[middle:], halves[len(dst):])
		r.into(dst, second)
		return
	}
	for src = src[copy(dst, src):]; len(src) > 0; src = src[len(dst):] {
		r.into(dst, src[:len(dst)])
	}
}

// into combines src into the start of dst.
func (r *reducer) into(dst, src []byte) { Combine(r.op, r.dtype, dst[:len(src)], dst, src) }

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
			for i := range length {
				if i%maxRun == 0 && ctx.Err() != nil {
					return
				}
				if value, largest := block[i*inner+column], block[best*inner+column]; !isNaN(largest) && (value > largest || isNaN(value)) {
					best = i
				}
			}
			out[column] = int64(best)
		}
		out = out[inner:]
	}
}

func isNaN[T number](x T) bool { return math.IsNaN(float64(x)) }
