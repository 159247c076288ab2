package kernel

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// offsets holds one number for each array of a walk.
type offsets [4]int

type walkAxis struct {
	length int
	steps  offsets
}

// A walk visits up to four strided arrays of one shape together, in rows that are as long as the strides allow.
type walk struct {
	outer []walkAxis
	row   walkAxis
	start offsets
}

// newWalk takes a shape that is not empty, and the strides of each array, in elements.
func newWalk(shape tensor.Shape, strides ...[]int) walk {
	w := walk{row: walkAxis{length: 1}}
	for axis, length := range shape {
		if length == 1 {
			continue
		}
		next, continues := walkAxis{length: length}, true
		for i, s := range strides {
			next.steps[i] = s[axis]
			continues = continues && w.row.steps[i] == s[axis]*length
		}
		if continues {
			next.length *= w.row.length
		} else if w.row.length > 1 {
			w.outer = append(w.outer, w.row)
		}
		w.row = next
	}
	return w
}

// axes returns a copy of all of them, the row last.
func (w walk) axes() []walkAxis { return append(slices.Clone(w.outer), w.row) }

// rows yields where each row starts, in row-major order.
func (w walk) rows(yield func(offsets) bool) { visit(w.outer, w.start, yield) }

// share calls work for parts of the walk, on as many cores as so many elements are worth. It cuts the longest outer axis
// or, if there is none, the row.
func (w walk) share(ctx context.Context, elements int, work func(part walk)) {
	parts := partsFor(ctx, elements*elementCost)
	if parts == 1 {
		work(w)
		return
	}
	axes := w.axes()
	cut := 0
	if len(w.outer) > 0 {
		cut = slices.Index(axes, slices.MaxFunc(w.outer, func(a, b walkAxis) int { return cmp.Compare(a.length, b.length) }))
	}
	length := axes[cut].length
	parts = min(parts, length)
	cores.Share(ctx, parts, func(index int) {
		own, first := slices.Clone(axes), length*index/parts
		own[cut].length = length*(index+1)/parts - first
		part := walk{own[:len(w.outer)], own[len(w.outer)], w.start}
		for i, step := range own[cut].steps {
			part.start[i] += first * step
		}
		work(part)
	})
}

func visit(axes []walkAxis, start offsets, yield func(offsets) bool) bool {
	if len(axes) == 0 {
		return yield(start)
	}
	for range axes[0].length {
		if !visit(axes[1:], start, yield) {
			return false
		}
		for i, step := range axes[0].steps {
			start[i] += step
		}
	}
	return true
}

func stridesOf(shape tensor.Shape) []int { return broadcastStrides(shape, shape) }

// broadcastStrides returns the strides that show a row-major array of the given shape in the shape of target.
func broadcastStrides(shape, target tensor.Shape) []int {
	strides := make([]int, len(target))
	stride := 1
	for i := 1; i <= len(shape); i++ {
		if length := shape[len(shape)-i]; length != 1 {
			strides[len(target)-i] = stride
			stride *= length
		}
	}
	return strides
}
