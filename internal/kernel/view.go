package kernel

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// A Layout says where the elements of a shape lie in an array, so that a transpose or a slice needs no copy. The offset and
// the strides are in elements. Its methods leave it as it is.
type Layout struct {
	Offset  int
	Shape   tensor.Shape
	Strides []int
}

// Dense returns the layout of a tensor.
func Dense(shape tensor.Shape) Layout { return Layout{Shape: shape, Strides: stridesOf(shape)} }

// Transpose makes axis i from axis order[i].
func (l Layout) Transpose(order []int) Layout {
	turned := Layout{l.Offset, make(tensor.Shape, len(order)), make([]int, len(order))}
	for i, axis := range order {
		turned.Shape[i], turned.Strides[i] = l.Shape[axis], l.Strides[axis]
	}
	return turned
}

// Slice keeps so many positions of an axis, from start on.
func (l Layout) Slice(axis, start, length int) Layout {
	l.Offset, l.Shape = l.Offset+start*l.Strides[axis], slices.Clone(l.Shape)
	l.Shape[axis] = length
	return l
}

// Reshape shows the elements, of which there must be some, in another shape. It fails where that would join axes whose
// elements do not follow one another.
func (l Layout) Reshape(shape tensor.Shape) (_ Layout, ok bool) {
	w := newWalk(l.Shape, l.Strides)
	runs, strides := w.axes(), make([]int, len(shape))
	for axis, length := range slices.Backward(shape) {
		if length == 1 {
			continue
		}
		run := &runs[len(runs)-1]
		if run.length%length != 0 {
			return l, false
		}
		strides[axis] = run.steps[0]
		run.length, run.steps[0] = run.length/length, run.steps[0]*length
		if run.length == 1 {
			runs = runs[:len(runs)-1]
		}
	}
	return Layout{l.Offset, shape, strides}, true
}

// Equal reports whether two layouts are written alike.
func (l Layout) Equal(other Layout) bool {
	return l.Offset == other.Offset && l.Shape.Equal(other.Shape) && slices.Equal(l.Strides, other.Strides)
}

// HoldsMatrices reports whether a product can read the last two axes as they lie: row by row, or column by column.
func (l Layout) HoldsMatrices() bool { return l.isUnit(len(l.Shape)-1) || l.isUnit(len(l.Shape)-2) }

func (l Layout) isUnit(axis int) bool { return l.Strides[axis] == 1 || l.Shape[axis] == 1 }

// A View is elements of a tensor, in some layout.
type View struct {
	Tensor *tensor.Tensor
	Layout
}

// ViewOf shows a tensor as it is.
func ViewOf(t *tensor.Tensor) View { return View{t, Dense(t.Shape())} }

func (v View) data() []byte { return v.Tensor.Bytes()[v.Offset*v.Tensor.DType().Size():] }

// Copy sets the elements of one view to those of another of its shape. The first must lie in order along its last axis.
func Copy(ctx context.Context, dst, src View) {
	if dst.Shape.Len() > 0 {
		copyStrided(ctx, dst.Tensor.DType().Size(), dst.Shape, dst.data(), dst.Strides, src.data(), src.Strides)
	}
}
