package tensorflow

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// windows pad the images themselves, since TensorFlow's own padding differs from op to op and from ours.
func windows() map[string]translation {
	return map[string]translation{
		"Conv2D": unlessEmpty(2, one(func(e *emitter) value { return e.op("Conv2D", e.padded(0, 0), e.filters(1), e.sliding()) })),
		"Conv2DInputGradient": unlessEmpty(2, one(func(e *emitter) value {
			return e.unpadded(e.op("Conv2DBackpropInput", e.narrow(e.paddedShape(e.out[0])...), e.filters(1), e.in[0], e.sliding()))
		})),
		"Conv2DFilterGradient": unlessEmpty(2, one(func(e *emitter) value {
			f := e.out[0].Shape()
			return e.transpose(e.op("Conv2DBackpropFilter", e.padded(1, 0), e.narrow(f[2], f[3], f[1], f[0]), e.in[0], e.sliding()), 3, 2, 0, 1)
		})),
		"AveragePool2D": unlessEmpty(1, one(func(e *emitter) value {
			return e.op("AvgPool", e.padded(0, 0), e.sliding(), with{"ksize": e.window("size")})
		})),
		"AveragePool2DGradient": unlessEmpty(1, one(func(e *emitter) value {
			return e.unpadded(e.op("AvgPoolGrad", e.narrow(e.paddedShape(e.out[0])...), e.in[0], e.sliding(), with{"ksize": e.window("size")}))
		})),
		"MaxPool2D":         unlessEmpty(1, maxPool),
		"MaxPool2DGradient": unlessEmpty(1, one(maxPoolGradient)),
	}
}

// unlessEmpty gives zeros if one of the first operands has no elements, which these kernels of TensorFlow's refuse.
func unlessEmpty(operands int, translate translation) translation {
	return func(e *emitter) (zeros []value) {
		if !slices.ContainsFunc(e.types[:operands], func(t customdevice.Type) bool { return t.Shape().Len() == 0 }) {
			return translate(e)
		}
		for _, t := range e.out {
			zeros = append(zeros, e.fill(t, 0))
		}
		return zeros
	}
}

func (e *emitter) window(attr string) []int { return slices.Concat([]int{1}, e.Ints(attr), []int{1}) }
func (e *emitter) sliding() with            { return with{"strides": e.window("stride"), "padding": "VALID"} }
func (e *emitter) filters(i int) value      { return e.transpose(e.in[i], 2, 3, 1, 0) }

func (e *emitter) padded(operand int, filler float64) value {
	p := e.Ints("padding")
	return e.pad(e.in[operand], e.scalar(e.dtype(), filler), 0, 0, p[0], p[0], p[1], p[1], 0, 0)
}

func (e *emitter) paddedShape(images customdevice.Type) tensor.Shape {
	s, p := images.Shape(), e.Ints("padding")
	return tensor.Shape{s[0], s[1] + 2*p[0], s[2] + 2*p[1], s[3]}
}

func (e *emitter) unpadded(images value) value {
	p := e.Ints("padding")
	return e.op("Slice", images, e.vector(0, p[0], p[1], 0), e.vector(e.out[0].Shape()...))
}

func maxPool(e *emitter) []value {
	const maxOverlap = 9 // the patches take that many times the images' memory
	s, size, stride := e.out[0].Shape(), tensor.Shape(e.Ints("size")), tensor.Shape(e.Ints("stride"))
	if size.Len() > maxOverlap*stride.Len() {
		return []value{e.fail(customdevice.ErrDeclined)}
	}
	patches := e.op("ExtractImagePatches", e.padded(0, math.Inf(-1)), e.sliding(), with{"ksizes": e.window("size"), "rates": []int{1, 1, 1, 1}})
	largest, first := e.firstLargest(patches, tensor.Shape{s[0], s[1], s[2], size.Len(), s[3]}, 3)
	return []value{largest, e.cast(first, tensor.Int32)}
}

// maxPoolGradient adds each gradient to the element of the padded images that its window chose.
func maxPoolGradient(e *emitter) value {
	pooled, images, size, stride := e.shape(0), e.paddedShape(e.out[0]), e.Ints("size"), e.Ints("stride")
	chosen, width := e.indices(1, size[0]*size[1]), e.index(size[1])
	position := e.op("AddV2",
		e.op("Mul", e.op("FloorDiv", chosen, width), e.index(images[2:].Len())),
		e.op("Mul", e.op("FloorMod", chosen, width), e.index(images[3])))
	for axis, step := range []int{1, stride[0], stride[1], 1} {
		along := tensor.Shape{1, 1, 1, 1}
		along[axis] = pooled[axis]
		position = e.op("AddV2", position, e.reshape(e.op("Mul", e.iota(pooled[axis]), e.index(step*images[axis+1:].Len())), along...))
	}
	return e.unpadded(e.reshape(e.op("UnsortedSegmentSum", e.in[0], position, e.index(images.Len())), images...))
}
