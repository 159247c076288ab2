package ops

import (
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
)

// PadConstant is [Pad] with a number in place of the zeros.
func PadConstant(s *Scope, x Handle, axis, before, after int, value float64) Handle {
	edge := func(width int) Handle {
		return FillLike(s, Pad(s, Slice(s, x, axis, 0, 0), axis, width, 0), value) // in each replica's shape
	}
	return padWith(s, "PadConstant", x, axis, before, after, 0, edge, edge)
}

// PadReflect pads x along an axis with its mirror image, in which the edge is not repeated: a b c becomes c b a b c b a.
// Both amounts must be less than the length of the axis.
func PadReflect(s *Scope, x Handle, axis, before, after int) Handle {
	return padWith(s, "PadReflect", x, axis, before, after, min(max(before, after), End-1)+1,
		func(width int) Handle { return Flip(s, Slice(s, x, axis, 1, width+1), axis) },
		func(width int) Handle { return Flip(s, Slice(s, x, axis, -width-1, -1), axis) })
}

// PadReplicate pads x along an axis with copies of its edges: a b c becomes a a a b c c c.
func PadReplicate(s *Scope, x Handle, axis, before, after int) Handle {
	repeat := func(edge Handle, width int) Handle {
		repeats := slices.Repeat([]int{1}, rankOf(x))
		repeats[(axis+len(repeats))%len(repeats)] = width
		return Tile(s, edge, repeats...)
	}
	return padWith(s, "PadReplicate", x, axis, before, after, 1,
		func(width int) Handle { return repeat(Slice(s, x, axis, 0, 1), width) },
		func(width int) Handle { return repeat(Slice(s, x, axis, -1, End), width) })
}

// PadCircular pads each end of an axis with the other: a b c becomes b c a b c a b. Neither amount may exceed the length
// of the axis.
func PadCircular(s *Scope, x Handle, axis, before, after int) Handle {
	return padWith(s, "PadCircular", x, axis, before, after, max(before, after),
		func(width int) Handle { return Slice(s, x, axis, -width, End) },
		func(width int) Handle { return Slice(s, x, axis, 0, width) })
}

// padWith puts x between two edges, which need an axis of some least length. They are made only for a valid axis and a
// positive width.
func padWith(s *Scope, name string, x Handle, axis, before, after, least int, leading, trailing func(width int) Handle) Handle {
	if rank := rankOf(x); axis < -rank || axis >= rank || min(before, after) < 0 || max(before, after) == 0 {
		return Pad(s, x, axis, before, after) // which says what is wrong, or has nothing to add
	}
	if length := x.Dim(axis); 0 <= length && length < least {
		return s.Fail(name, invalid.Argument("padding by %d and %d needs a length of at least %d on axis %d of %v; pad by less", before, after, least, axis, x.Type()))
	}
	parts := []Handle{x}
	if before > 0 {
		parts = slices.Insert(parts, 0, leading(before))
	}
	if after > 0 {
		parts = append(parts, trailing(after))
	}
	return Concat(s, axis, parts...)
}
