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
	reduction       Reduction
	dtype, wide     tensor.DType // of the data, and of partial results
	streaming       bool         // the outputs are too large for the cache, and not in it
	members         int
	start, stop     int      // the current chunk of the inputs
	scratch         [][]byte // one chunk for each partial result that can be alive
}

var reducers = sync.Pool{New: func() any { return new(reducer) }}

func takeReducer(dtype tensor.DType, reduction Reduction, members int) *reducer {
	r := reducers.Get().(*reducer)
	r.reduction, r.dtype, r.wide, r.members, r.streaming = reduction, dtype, accumulatorType(dtype), members, false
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
	r.inputs, r.outputs = r.inputs[:0], r.outputs[:0]
}

func (r *reducer) release() {
	r.reset()
	reducers.Put(r)
}

func (r *reducer) run() {
	size := len(r.inputs[0])
	for r.start = 0; r.start < size; r.start = r.stop {
		r.stop = min(size, r.start+chunkElements*r.dtype.Size())
		result := r.outputs[0][r.start:r.stop]
		total := result
		if r.wide != r.dtype {
			total = r.partial(0, r.wideSize(len(result)))
		}
		copyUnlessSame(total, r.subtree(total, r.inputs, 1))
		r.finish(result, total)
		for _, output := range r.outputs[1:] {
			if r.streaming && &output[0] != &r.outputs[0][0] {
				kernel.Stream(output[r.start:r.stop], result)
			} else {
				copyUnlessSame(output[r.start:r.stop], result)
			}
		}
	}
}

func (r *reducer) wideSize(size int) int { return size / r.dtype.Size() * r.wide.Size() }

// subtree returns the combination of some inputs: in dst, or where it already lies. It writes dst only at the end.
func (r *reducer) subtree(dst []byte, inputs [][]byte, level int) []byte {
	if len(inputs) == 1 {
		if r.wide == r.dtype {
			return inputs[0][r.start:r.stop]
		}
		kernel.Convert(r.wide, dst, r.dtype, inputs[0][r.start:r.stop])
		return dst
	}
	half := kernel.LeftOfTree(len(inputs))
	left := r.subtree(r.partial(level, len(dst)), inputs[:half], level+1)
	right := r.subtree(r.partial(level+1, len(dst)), inputs[half:], level+2)
	r.combine(dst, left, right)
	return dst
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
