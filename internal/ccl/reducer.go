package ccl

import (
	"encoding/binary"
	"sync"

	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// chunkElements keeps the partial results of a reduction in the cache, and is long enough for the hardware to prefetch.
const chunkElements = 4096

// A reducer combines one input from each member along the fixed tree, and writes the result to every output.
// An output may be one of the inputs.
type reducer struct {
	inputs, outputs [][]byte
	spans           []int // if not empty: how many members each input stands for. One for several has the wide type
	isPartial       bool  // the result is such an input of a later reduction
	reduction       Reduction
	dtype, wide     tensor.DType // of the data, and of partial results
	streaming       bool         // the outputs are too large for the cache, and not in it
	members         int
	start, stop     int      // the elements of the current chunk
	scratch         [][]byte // one chunk for each partial result that can be alive
}

var reducers = sync.Pool{New: func() any { return new(reducer) }}

func takeReducer(dtype tensor.DType, reduction Reduction, members int) *reducer {
	r := reducers.Get().(*reducer)
	r.reduction, r.dtype, r.wide, r.members = reduction, dtype, accumulatorType(dtype), members
	r.streaming, r.isPartial = false, false
	return r
}

func accumulatorType(dtype tensor.DType) tensor.DType {
	if dtype == tensor.Float16 || dtype == tensor.BFloat16 {
		return tensor.Float32
	}
	return dtype
}

func (r *reducer) reset() {
	clear(r.inputs)
	clear(r.outputs)
	r.inputs, r.outputs, r.spans = r.inputs[:0], r.outputs[:0], r.spans[:0]
}

func (r *reducer) release() {
	r.reset()
	reducers.Put(r)
}

// clone returns a reducer with the same task, and scratch memory of its own.
func (r *reducer) clone() *reducer {
	other := takeReducer(r.dtype, r.reduction, r.members)
	other.isPartial = r.isPartial
	other.inputs = append(other.inputs, r.inputs...)
	other.outputs = append(other.outputs, r.outputs...)
	other.spans = append(other.spans, r.spans...)
	return other
}

func (r *reducer) outputType() tensor.DType {
	if r.isPartial {
		return r.wide
	}
	return r.dtype
}

func (r *reducer) length() int { return len(r.outputs[0]) / r.outputType().Size() }

func (r *reducer) run() { r.runOn(0, r.length()) }

// runOn does the elements from first up to last.
func (r *reducer) runOn(first, last int) {
	outputType := r.outputType()
	for r.start = first; r.start < last; r.start = r.stop {
		r.stop = min(last, r.start+chunkElements)
		result := r.chunkOf(r.outputs[0], outputType)
		total := result
		if outputType != r.wide {
			total = r.partial(0, r.wideSize(len(result)))
		}
		copyUnlessSame(total, r.subtree(total, 0, len(r.inputs), r.members, 1))
		if !r.isPartial {
			r.finish(result, total)
		}
		for _, output := range r.outputs[1:] {
			if r.streaming && &output[0] != &r.outputs[0][0] {
				kernel.Stream(r.chunkOf(output, outputType), result)
			} else {
				copyUnlessSame(r.chunkOf(output, outputType), result)
			}
		}
	}
}

func (r *reducer) chunkOf(data []byte, dtype tensor.DType) []byte {
	size := dtype.Size()
	return data[r.start*size : r.stop*size]
}

func (r *reducer) wideSize(size int) int { return size / r.dtype.Size() * r.wide.Size() }

// subtree returns the combination of the inputs from first up to last, which stand for so many members: in dst, or where
// it already lies. It writes dst only at the end.
func (r *reducer) subtree(dst []byte, first, last, members, level int) []byte {
	if last-first == 1 {
		if members > 1 || r.wide == r.dtype {
			return r.chunkOf(r.inputs[first], r.wide)
		}
		kernel.Convert(r.wide, dst, r.dtype, r.chunkOf(r.inputs[first], r.dtype))
		return dst
	}
	half := kernel.LeftOfTree(members)
	middle := r.skip(first, half)
	left := r.subtree(r.partial(level, len(dst)), first, middle, half, level+1)
	right := r.subtree(r.partial(level+1, len(dst)), middle, last, members-half, level+2)
	r.combine(dst, left, right)
	return dst
}

// skip returns the input that comes so many members after the given one.
func (r *reducer) skip(input, members int) int {
	if len(r.spans) == 0 {
		return input + members
	}
	for ; members > 0; input++ {
		members -= r.spans[input]
	}
	return input
}

func (r *reducer) combine(dst, left, right []byte) {
	kernel.Combine(reductions[r.reduction].op, r.wide, dst, left, right)
}

// finish turns the combination of all members, which it may change, into the result.
func (r *reducer) finish(result, total []byte) {
	if r.reduction == Mean {
		count, divisor := r.partial(1, 8), r.partial(2, r.wide.Size())
		binary.NativeEndian.PutUint64(count, uint64(r.members))
		kernel.Convert(r.wide, divisor, tensor.Uint64, count)
		kernel.Combine(kernel.Div, r.wide, total, total, divisor)
	}
	if len(total) > 0 && &total[0] != &result[0] {
		kernel.Convert(r.dtype, result, r.wide, total)
	}
}

func (r *reducer) partial(level, size int) []byte {
	for len(r.scratch) <= level {
		r.scratch = append(r.scratch, memory.New(chunkElements*8))
	}
	return r.scratch[level][:size]
}
