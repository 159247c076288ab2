package tensorflow

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

func reductions() map[string]translation {
	over := func(name string) translation {
		return numeric(func(e *emitter) value { return e.op(name, e.in[0], e.vector(e.reducedAxes()...)) })
	}
	softmax := func(name string) translation {
		return one(func(e *emitter) value { return e.op(name, e.in[0]) })
	}
	return map[string]translation{
		"Sum": numeric(func(e *emitter) value { return e.sum(e.reducedAxes()) }),
		"Max": over("Max"), "Min": over("Min"), "SumLike": numeric(sumLike), "MatMul": numeric(matMul),
		"Softmax": softmax("Softmax"), "LogSoftmax": softmax("LogSoftmax"),
		"Count": one(func(e *emitter) value {
			count := 1
			for _, axis := range e.reducedAxes() {
				count *= e.shape(0)[axis]
			}
			return e.fill(e.out[0], float64(count))
		}),
		"AllFinite": one(func(e *emitter) value {
			finite := e.fill(e.out[0], 1)
			for i, x := range e.in {
				finite = e.op("LogicalAnd", finite, e.op("All", e.op("IsFinite", x), e.iota(len(e.shape(i)))))
			}
			return finite
		}),
		"ArgMax": unlessEmpty(1, numeric(func(e *emitter) value {
			_, first := e.firstLargest(e.in[0], e.shape(0), e.axis())
			return first
		})),
		"CrossEntropy": one(func(e *emitter) value {
			return e.op("Neg", e.op("Sum", e.where(e.isLabel(0), e.op("LogSoftmax", e.atLimit(e.in[0])), e.zero()), e.index(-1)))
		}),
		"CrossEntropyGradient": one(func(e *emitter) value {
			difference := e.op("Sub", e.op("Softmax", e.atLimit(e.in[1])), e.cast(e.isLabel(1), e.dtype()))
			return e.op("Mul", difference, e.op("ExpandDims", e.in[0], e.index(-1)))
		}),
	}
}

func (e *emitter) reducedAxes() (axes []int) {
	for axis := range e.shape(0) {
		if named := e.Ints("axes"); len(named) == 0 || slices.Contains(named, axis) || slices.Contains(named, axis-len(e.shape(0))) {
			axes = append(axes, axis)
		}
	}
	return axes
}

// sum adds up the first operand. TensorFlow adds along outer axes one by one, which a long float32 sum cannot bear.
func (e *emitter) sum(axes []int) value {
	const longest = 256
	if e.dtype() == tensor.Float32 && e.shape(0).Len() > longest*e.out[0].Shape().Len() {
		return e.cast(e.op("Sum", e.cast(e.in[0], tensor.Float64), e.vector(axes...)), tensor.Float32)
	}
	return e.op("Sum", e.in[0], e.vector(axes...))
}

func sumLike(e *emitter) value {
	var axes []int
	from, to := e.shape(0), e.out[0].Shape()
	for axis, length := range from {
		if own := axis - len(from) + len(to); own < 0 || to[own] != length {
			axes = append(axes, axis)
		}
	}
	return e.reshape(e.sum(axes), to...)
}

func matMul(e *emitter) value {
	a, b := e.Bool("transpose_a"), e.Bool("transpose_b")
	if len(e.out[0].Shape()) == 2 {
		return e.op("MatMul", e.in[0], e.in[1], with{"transpose_a": a, "transpose_b": b})
	}
	if len(e.out[0].Shape()) > 2*maxIndexedAxes { // which oneDNN refuses
		return e.fail(customdevice.ErrDeclined)
	}
	return e.op("BatchMatMulV2", e.in[0], e.in[1], with{"adj_x": a, "adj_y": b})
}

// firstLargest stands in for TensorFlow's ArgMax, which promises nothing about ties or NaN.
func (e *emitter) firstLargest(x value, shape tensor.Shape, axis int) (largest, first value) {
	rows := e.reshape(x, shape[:axis].Len(), shape[axis], shape[axis+1:].Len())
	largest = e.op("Max", rows, e.index(1), with{"keep_dims": true})
	wins := e.op("LogicalOr", e.op("Equal", rows, largest), e.op("NotEqual", rows, rows))
	first = e.op("Min", e.where(wins, e.reshape(e.iota(shape[axis]), -1, 1), e.index(shape[axis])), e.index(1))
	rest := slices.Concat(shape[:axis], shape[axis+1:])
	return e.reshape(largest, rest...), e.reshape(first, rest...)
}

// atLimit turns a row with one logit of +∞ into the 0 and -∞s whose softmax is its limit.
func (e *emitter) atLimit(logits value) value {
	infinity := e.scalar(e.dtype(), math.Inf(1))
	infinite := e.op("Equal", logits, infinity)
	count := e.op("Sum", e.cast(infinite, e.dtype()), e.index(-1), with{"keep_dims": true})
	limit := e.where(infinite, e.zero(), e.op("Sub", logits, infinity))
	return e.where(e.op("Equal", count, e.scalar(e.dtype(), 1)), limit, logits)
}

// isLabel marks each example's class among the logits that are the given operand. The labels are the next.
func (e *emitter) isLabel(logits int) value {
	classes := e.shape(logits)[len(e.shape(logits))-1]
	return e.op("Equal", e.iota(classes), e.op("ExpandDims", e.indices(logits+1, classes), e.index(-1)))
}
