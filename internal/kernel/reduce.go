package kernel

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

const (
	// sequentialRows is how many rows are combined one after another. More are split in halves, which keeps the
	// rounding error of a sum logarithmic.
	sequentialRows = 128
	// laneCount is the width of the rows into which a long contiguous run is folded.
	laneCount = 256
)

// Reduce combines the elements of x over the marked axes with Add, Maximum or Minimum. Nothing at all
// combines to the op's identity.
func Reduce(op Op, out, x *tensor.Tensor, reduced []bool) {
	if x.Len() == 0 {
		identity := map[Op]float64{Add: 0, Maximum: math.Inf(-1), Minimum: math.Inf(1)}[op]
		Fill(out.Bytes(), Element(out.DType(), identity))
		return
	}
	r := reducer{op: op, dtype: x.DType(), size: x.DType().Size()}
	shape, data := x.Shape(), x.Bytes()
	for axis := 0; axis < len(shape); axis++ {
		if !reduced[axis] || shape[axis] == 1 {
			continue
		}
		outer, length := shape[:axis].Len(), 1
		for ; axis < len(shape) && (reduced[axis] || shape[axis] == 1); axis++ {
			length *= shape[axis]
			shape[axis] = 1
		}
		result := out.Bytes()
		if len(data)/length > len(result) {
			result = memory.New(len(data) / length)
		}
		width := len(result) / outer
		for i := range outer {
			r.reduce(result[i*width:][:width], data[i*width*length:][:width*length])
		}
		data = result
	}
	copy(out.Bytes(), data)
}

type reducer struct {
	op    Op
	dtype tensor.DType
	size  int
	lanes []byte
}

// reduce combines the rows of src, each as wide as dst.
func (r *reducer) reduce(dst, src []byte) {
	if len(dst) > r.size {
		r.rows(dst, src)
		return
	}
	if r.lanes == nil {
		r.lanes = memory.New(laneCount * r.size)
	}
	lanes := r.lanes[:min(len(r.lanes), len(src))]
	rest := src[len(src)/len(lanes)*len(lanes):]
	r.rows(lanes, src[:len(src)-len(rest)])
	r.into(lanes, rest)
	for len(lanes) > r.size {
		half := (len(lanes)/r.size + 1) / 2 * r.size
		r.into(lanes, lanes[half:])
		lanes = lanes[:half]
	}
	copy(dst, lanes)
}

func (r *reducer) rows(dst, src []byte) {
	if count := len(src) / len(dst); count > sequentialRows {
		middle, second := count/2*len(dst), memory.New(len(dst))
		r.rows(dst, src[:middle])
		r.rows(second, src[middle:])
		r.into(dst, second)
		return
	}
	for src = src[copy(dst, src):]; len(src) > 0; src = src[len(dst):] {
		r.into(dst, src[:len(dst)])
	}
}

// into combines src into the start of dst.
func (r *reducer) into(dst, src []byte) { Combine(r.op, r.dtype, dst[:len(src)], dst, src) }

var argMaxes = [dtypeCount]func(out []int64, x *tensor.Tensor, length, inner int){
	tensor.Int8: argMax[int8], tensor.Int16: argMax[int16], tensor.Int32: argMax[int32], tensor.Int64: argMax[int64],
	tensor.Uint8: argMax[uint8], tensor.Uint16: argMax[uint16], tensor.Uint32: argMax[uint32], tensor.Uint64: argMax[uint64],
	tensor.Float32: argMax[float32], tensor.Float64: argMax[float64],
}

// ArgMax finds the first largest element along an axis. NaN is larger than any number.
func ArgMax(out, x *tensor.Tensor, axis int) {
	if out.Len() > 0 {
		_, length, inner := split(x.Shape(), axis)
		argMaxes[x.DType()](elements[int64](out), x, length, inner)
	}
}

func argMax[T number](out []int64, x *tensor.Tensor, length, inner int) {
	for block := range slices.Chunk(elements[T](x), length*inner) {
		for column := range inner {
			best := 0
			for i := 1; i < length; i++ {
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
