package ops

import (
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
)

// Split cuts x along an axis into parts of the given lengths, which must add up to that of the axis. One may be -1, for
// whatever remains on each replica. It returns a handle for each length, even if it fails.
func Split(s *Scope, x Handle, axis int, lengths ...int) []Handle {
	parts := make([]Handle, len(lengths))
	s.issue(parts, "Split", attrs{"axis": axis, "lengths": slices.Clone(lengths)}, []Handle{x})
	return parts
}

// Stack joins parts of one shape along a new axis, at the given place of the result.
func Stack(s *Scope, axis int, parts ...Handle) Handle {
	expanded := make([]Handle, len(parts))
	for i, part := range parts {
		expanded[i] = ExpandDims(s, part, axis)
	}
	return Concat(s, axis, expanded...)
}

// Tile repeats x along each axis by the given counts. The counts align with the last axes: missing ones are 1, and extra ones
// make new axes.
func Tile(s *Scope, x Handle, repeats ...int) Handle {
	if extra := len(repeats) - rankOf(x); extra > 0 {
		x = ExpandDims(s, x, firstAxes(extra)...)
	}
	once := slices.Repeat([]int{1}, max(rankOf(x)-len(repeats), 0))
	return apply(s, "Tile", attrs{"repeats": append(once, repeats...)}, x)
}

// Flip reverses x along the given axes, or along all if none is given.
func Flip(s *Scope, x Handle, axes ...int) Handle {
	rank := rankOf(x)
	if len(axes) == 0 {
		axes = firstAxes(rank)
	}
	for i, axis := range axes {
		if x.Err() == nil && (slices.Contains(axes[:i], axis) || slices.Contains(axes[:i], axis+rank) || slices.Contains(axes[:i], axis-rank)) {
			return s.Fail("Flip", invalid.Argument("axes %v name an axis of %v twice", axes, x.Type()))
		}
		x = apply(s, "Flip", attrs{"axis": axis}, x)
	}
	return x
}

// StridedSlice is [Slice] for the positions start, start+step and so on. The step must be positive; [Flip] reverses an axis.
func StridedSlice(s *Scope, x Handle, axis, start, stop, step int) Handle {
	if step == 1 {
		return Slice(s, x, axis, start, stop)
	}
	if start != 0 || stop != End {
		x = Slice(s, x, axis, start, stop)
	}
	return apply(s, "Subsample", attrs{"axis": axis, "step": step}, x)
}

// Triu keeps the upper triangle of each matrix in the last two axes, from a diagonal on, and puts zeros below it.
// Diagonal 0 is the main one, and those above it are positive.
func Triu(s *Scope, x Handle, diagonal int) Handle {
	return apply(s, "Triangle", attrs{"diagonal": diagonal, "upper": true}, x)
}

// Tril is [Triu] for the lower triangle, which includes the diagonal too.
func Tril(s *Scope, x Handle, diagonal int) Handle {
	return apply(s, "Triangle", attrs{"diagonal": diagonal, "upper": false}, x)
}

// rankOf is 0 for a handle that has failed.
func rankOf(x Handle) int { return len(x.Type().Shape()) }

func firstAxes(count int) []int {
	axes := make([]int, count)
	for i := range axes {
		axes[i] = i
	}
	return axes
}
