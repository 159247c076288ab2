package kernels

import (
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// maxAxes is the most axes that one launch walks.
const maxAxes = 6

// A walk visits several strided arrays of one shape together. Its axes are as few as the strides allow, the innermost first.
type walk struct {
	shape   []int
	strides [][]int // by array
}

// newWalk takes a shape and the strides of each array, the outermost first.
func newWalk(shape tensor.Shape, strides ...[]int) walk {
	w := walk{strides: make([][]int, len(strides))}
	for axis, length := range slices.Backward(shape) {
		last := len(w.shape) - 1
		continues := last >= 0
		for i := 0; continues && i < len(strides); i++ {
			continues = strides[i][axis] == w.strides[i][last]*w.shape[last]
		}
		switch {
		case length == 1:
		case continues:
			w.shape[last] *= length
		default:
			w.shape = append(w.shape, length)
			for i := range strides {
				w.strides[i] = append(w.strides[i], strides[i][axis])
			}
		}
	}
	return w
}

func (w walk) length() int { return tensor.Shape(w.shape).Len() }

// without returns the walk that is left if the axes from start up to stop stand still.
func (w walk) without(start, stop int) walk {
	rest := walk{shape: slices.Concat(w.shape[:start], w.shape[stop:])}
	for _, strides := range w.strides {
		rest.strides = append(rest.strides, slices.Concat(strides[:start], strides[stop:]))
	}
	return rest
}

// launches visits parts of the walk that have at most so many axes, in order. It gives each the number of elements before it,
// and where it starts in each array.
func (w walk) launches(axes int, visit func(part walk, done int, starts []int)) {
	starts := make([]int, len(w.strides))
	if len(w.shape) <= axes {
		visit(w, 0, starts)
		return
	}
	part, outer := w.without(axes, len(w.shape)), w.without(0, axes)
	for index := range outer.length() {
		clear(starts)
		rest := index
		for axis, length := range outer.shape {
			for i := range starts {
				starts[i] += rest % length * outer.strides[i][axis]
			}
			rest /= length
		}
		visit(part, index*part.length(), starts)
	}
}

// arguments names the walk for a kernel, with a name for the strides of each array.
func (w walk) arguments(strides ...string) arguments {
	named := arguments{"length": w.length(), "rank": len(w.shape), "shape": w.shape}
	for i, name := range strides {
		named[name] = w.strides[i]
	}
	return named
}
