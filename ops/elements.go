package ops

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// GatherElements is PyTorch's gather: for axis 1 of a matrix, result[i][j] is x[i][indices[i][j]]. The integer indices have
// as many axes as x, and are no longer on the others. An index out of range, a negative one included, is an error.
func GatherElements(s *Scope, x Handle, axis int, indices Handle) Handle {
	return apply(s, "GatherElements", attrs{"axis": axis}, x, indices)
}

// ScatterElements is PyTorch's scatter: it returns x with the updates where [GatherElements] would pick them. The updates
// broadcast to the shape of the indices. If several go to one position, the last one wins, though all get its gradient.
func ScatterElements(s *Scope, x Handle, axis int, indices, updates Handle) Handle {
	return scatter(s, "ScatterElements", x, axis, indices, updates)
}

// ScatterAddElements is PyTorch's scatter_add: like [ScatterElements], but it adds the updates to x, in a fixed order.
func ScatterAddElements(s *Scope, x Handle, axis int, indices, updates Handle) Handle {
	return scatter(s, "ScatterAddElements", x, axis, indices, updates)
}

func scatter(s *Scope, name string, x Handle, axis int, indices, updates Handle) Handle {
	want := indices.Type()
	want.DType = updates.DType()
	if !updates.Type().Equal(want) {
		updates = BroadcastLike(s, updates, indices)
	}
	return apply(s, name, attrs{"axis": axis}, x, indices, updates)
}

// OneHot adds a last axis of classes to integer labels, with 1 at each label and 0 elsewhere. A label out of range is an error.
func OneHot(s *Scope, labels Handle, classes int, dtype tensor.DType) Handle {
	if err := labels.Err(); err != nil {
		return s.Fail("OneHot", err)
	}
	if classes < 1 || !labels.DType().IsInteger() {
		return s.Fail("OneHot", invalid.Argument("%v labels and %d classes; it needs integer labels, and at least one class", labels.DType(), classes))
	}
	s = beside(s, labels)
	s.engine().AssertBelow(labels.engine(), classes, fmt.Sprintf("each label for OneHot is at least 0 and below %d; check the labels, or give more classes", classes))
	indices := ExpandDims(s, labels, -1)
	zeros := Tile(s, BroadcastLike(s, Fill(s, dtype, 0), indices), classes)
	return ScatterElements(s, zeros, -1, indices, Fill(s, dtype, 1))
}
