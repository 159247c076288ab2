package ops

import "github.com/lockstep/lockstep/internal/invalid"

// An Order is the direction of a sort.
type Order uint8

// The directions of a sort.
const (
	Ascending Order = iota
	Descending
)

// Sort sorts x along an axis, and also gives the int64 index that each value had. It is stable in both orders: equal
// elements stay as they were. NaN is the largest.
func Sort(s *Scope, x Handle, axis int, order Order) (values, indices Handle) {
	indices = ArgSort(s, x, axis, order)
	return GatherElements(s, x, axis, indices), indices
}

// ArgSort returns the indices of [Sort].
func ArgSort(s *Scope, x Handle, axis int, order Order) Handle {
	if order > Descending {
		return s.Fail("ArgSort", invalid.Argument("the order is %d; it must be ops.Ascending or ops.Descending", order))
	}
	return apply(s, "ArgSort", attrs{"axis": axis, "descending": order == Descending, "count": End}, x)
}

// TopK returns the k largest elements along an axis and their indices, in the order of a descending [Sort]. It is an error
// if the axis has fewer than k elements. With [End] for k, it returns them all.
func TopK(s *Scope, x Handle, axis, k int) (values, indices Handle) {
	indices = apply(s, "ArgSort", attrs{"axis": axis, "descending": true, "count": k}, x)
	return GatherElements(s, x, axis, indices), indices
}

// ArgMin is [ArgMax] for the first smallest element. NaN wins here too.
func ArgMin(s *Scope, x Handle, axis int) Handle {
	if x.Dim(axis) == 0 {
		return s.Fail("ArgMin", invalid.Argument("axis %d of %v is empty, so it has no smallest element", axis, x.Type()))
	}
	reversed := Neg(s, x)
	if x.DType().IsInteger() { // -x - 1 reverses every integer type, its limits included
		reversed = Sub(s, reversed, Scalar(s, x, 1))
	}
	return ArgMax(s, reversed, axis)
}
