package tensor

import (
	"math"
	"math/bits"
	"slices"
	"strconv"
	"strings"
)

// A Shape lists the length of each axis, outermost first. A scalar's shape is empty.
type Shape []int

// Len returns the number of elements. It is meaningful for a shape that [Shape.Bytes] accepts.
func (s Shape) Len() int {
	n := 1
	for _, length := range s {
		n *= length
	}
	return n
}

// Bytes returns the size of a tensor of this shape and type. It fails if the type is invalid, an axis is
// negative, or the size overflows.
func (s Shape) Bytes(dtype DType) (int, error) {
	size := uint64(dtype.Size())
	if size == 0 {
		return 0, Errorf(InvalidArgument, "%v is not an element type; use one such as tensor.Float32", dtype)
	}
	for axis, length := range s {
		if length < 0 {
			return 0, Errorf(InvalidArgument, "shape %s has a negative length on axis %d", s.String(), axis)
		}
		// Empty axes count as 1, so that strides cannot overflow either.
		high, low := bits.Mul64(size, uint64(max(length, 1)))
		if high != 0 || low > math.MaxInt {
			return 0, Errorf(InvalidArgument, "shape %s of %v is too large: its size in bytes overflows", s.String(), dtype)
		}
		size = low
	}
	return s.Len() * dtype.Size(), nil
}

// Equal reports whether the shapes have the same axes.
func (s Shape) Equal(other Shape) bool { return slices.Equal(s, other) }

// String formats the shape as [2,3].
func (s Shape) String() string {
	lengths := make([]string, len(s))
	for axis, length := range s {
		lengths[axis] = strconv.Itoa(length)
	}
	return "[" + strings.Join(lengths, ",") + "]"
}
