package tensorflow

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// maxIndexedAxes is the most that TensorFlow's slices and paddings have kernels for.
const maxIndexedAxes = 6

func layouts() map[string]translation {
	broadcast := one(func(e *emitter) value { return e.op("BroadcastTo", e.in[0], e.vector(e.out[0].Shape()...)) })
	pad := func(startAttr string) translation {
		return one(func(e *emitter) value {
			axis, shape := e.axis(), e.out[0].Shape()
			paddings := make([]int, 2*len(shape))
			paddings[2*axis] = fromEnd(e.Int(startAttr), shape[axis])
			paddings[2*axis+1] = shape[axis] - e.shape(0)[axis] - paddings[2*axis]
			return e.pad(e.in[0], e.zero(), paddings...)
		})
	}
	return map[string]translation{
		"BroadcastTo": broadcast, "BroadcastLike": broadcast, "Pad": pad("before"), "PadLike": pad("start"),
		"Transpose": one(func(e *emitter) value { return e.transpose(e.in[0], e.Ints("order")...) }),
		"Slice":     one(func(e *emitter) value { return e.part(fromEnd(e.Int("start"), e.shape(0)[e.axis()]), e.out[0]) }),
		"SplitLike": func(e *emitter) (parts []value) {
			start := 0
			for _, t := range e.out {
				parts, start = append(parts, e.part(start, t)), start+t.Shape()[e.axis()]
			}
			return parts
		},
		"Concat": one(func(e *emitter) value {
			if len(e.in) == 1 {
				return e.in[0]
			}
			return e.op("ConcatV2", e.in, e.scalar(tensor.Int32, float64(e.axis())))
		}),
		"Gather": one(func(e *emitter) value {
			return e.op("GatherV2", e.in[0], e.indices(1, e.shape(0)[e.axis()]), e.index(e.axis()))
		}),
		"ScatterAdd": numeric(scatterAdd),
	}
}

func fromEnd(position, length int) int {
	if position < 0 {
		return length + position
	}
	return min(position, length)
}

func (e *emitter) axis() int { return fromEnd(e.Int("axis"), len(e.shape(0))) }

func (e *emitter) transpose(x value, order ...int) value {
	return e.op("Transpose", x, e.vector(order...))
}

func (e *emitter) pad(x, filler value, paddings ...int) value {
	if len(paddings) > 2*maxIndexedAxes {
		return e.fail(customdevice.ErrDeclined)
	}
	return e.op("PadV2", x, e.reshape(e.narrow(paddings...), len(paddings)/2, 2), filler)
}

// part slices the first operand along the op's axis.
func (e *emitter) part(start int, t customdevice.Type) value {
	begin := make([]int, len(t.Shape()))
	if begin[e.axis()] = start; len(begin) > maxIndexedAxes {
		return e.fail(customdevice.ErrDeclined)
	}
	return e.op("Slice", e.in[0], e.vector(begin...), e.vector(t.Shape()...))
}

// indices returns an operand as int64, after a check that TensorFlow's GPU kernels leave out.
func (e *emitter) indices(operand, limit int) value {
	x := e.cast(e.in[operand], tensor.Int64)
	if !e.holds(e.op("LogicalAnd", e.op("LessEqual", e.index(0), x), e.op("Less", x, e.index(limit)))) {
		return e.fail(invalid.Argument("an index or label is out of range; each must be at least 0 and below %d", limit))
	}
	return x
}

// scatterAdd sums the updates for each index with the axis moved to the front.
func scatterAdd(e *emitter) value {
	axis, shape := e.axis(), e.shape(0)
	before, after, count := shape[:axis].Len(), shape[axis+1:].Len(), e.shape(1).Len()
	updates := e.transpose(e.reshape(e.in[2], before, count, after), 1, 0, 2)
	sums := e.op("UnsortedSegmentSum", updates, e.reshape(e.indices(1, shape[axis]), count), e.index(shape[axis]))
	return e.op("AddV2", e.in[0], e.reshape(e.transpose(sums, 1, 0, 2), shape...))
}
