package kernel

import (
	"context"
	"math"
	"math/bits"
	"slices"

	"github.com/lockstep/lockstep/internal/cores"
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
	w := takeWorkspace(x.DType())
	defer w.release()
	shape, data, spare, next := x.Shape(), x.Bytes(), forLeft, forRight
	for run := nextRun(shape, reduced); run.count > 0; run = nextRun(shape, reduced) {
		outer, length := shape[:run.first].Len(), shape[run.first:][:run.count].Len()
		for axis := range run.count {
			shape[run.first+axis] = 1
		}
		result := out.Bytes()
		if len(data)/length > len(result) {
			result = w.area(spare, len(data)/length)
			spare, next = next, spare
		}
		width := len(result) / outer
		err := inParts(ctx, w.dtype, outer, len(data)/w.size*elementCost, func(own *workspace, _, start, stop int) {
			r := reducer{ctx, op, own}
			for i := start; i < stop && ctx.Err() == nil; i++ {
				r.reduce(result[i*width:][:width], data[i*width*length:][:width*length])
			}
		})
		if err != nil {
			return err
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
	if width == len(dst) {
		r.shareRows(dst, rows{src, width, joined})
		return
	}
	lanes := r.area(forEdge, width)
	r.shareRows(lanes, rows{src, width, joined})
	r.into(lanes, src[joined*width:])
	for len(lanes) > len(dst) {
		half := (len(lanes)/len(dst) + 1) / 2 * len(dst)
		r.into(lanes, lanes[half:])
		lanes = lanes[:half]
	}
	copy(dst, lanes)
}

// rows lie stride bytes apart.
type rows struct {
	data          []byte
	stride, count int
}

func (s rows) halves() (first, second rows) {
	middle := s.count / 2
	return rows{s.data, s.stride, middle}, rows{s.data[middle*s.stride:], s.stride, s.count - middle}
}

// shareRows is combineRows in as many ways as the workspace may. It cuts between the tree's branches, or between columns.
func (r *reducer) shareRows(dst []byte, src rows) {
	const leastColumns = 1024 // bytes
	byColumns := len(dst) >= 2*leastColumns && (src.count <= sequentialRows || len(dst) > laneCount*r.size)
	if r.ways < 2 || src.count <= sequentialRows && !byColumns {
		r.combineRows(dst, src, r.area(forPartials, bits.Len(uint(src.count/sequentialRows))*len(dst)))
		return
	}
	var dsts [2][]byte
	var srcs [2]rows
	if byColumns {
		middle := len(dst) / 2 &^ 63
		dsts, srcs = [2][]byte{dst[:middle], dst[middle:]}, [2]rows{src, {src.data[middle:], src.stride, src.count}}
	} else {
		dsts = [2][]byte{dst, r.area(forSums, len(dst))}
		srcs[0], srcs[1] = src.halves()
	}
	ctx, op, dtype, ways := r.ctx, r.op, r.dtype, r.ways/2
	cores.Share(ctx, 2, func(half int) {
		own := reducer{ctx, op, takeWorkspace(dtype)}
		defer own.release()
		own.ways = ways
		own.shareRows(dsts[half], srcs[half])
	})
	if !byColumns {
		r.into(dst, dsts[1])
	}
}

// combineRows needs a row of halves for each time that it splits src.
func (r *reducer) combineRows(dst []byte, src rows, halves []byte) {
	if r.ctx.Err() != nil {
		return
	}
	if src.count > sequentialRows {
		first, second := src.halves()
		r.combineRows(dst, first, halves)
		r.combineRows(halves[:len(dst)], second, halves[len(dst):])
		r.into(dst, halves[:len(dst)])
		return
	}
	copy(dst, src.data)
	for row := 1; row < src.count; row++ {
		r.into(dst, src.data[row*src.stride:][:len(dst)])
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
