package array

import (
	"slices"
	"strings"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// Slice returns so many elements along an axis, from a start and with a step that may be negative.
func (a Array) Slice(axis, start, count, step int) Array {
	axis = a.Axis(axis)
	if count == a.shape[axis] && (step == 1 || count <= 1) {
		return a
	}
	if count == 0 || a.repeats(axis) {
		a.shape = a.Shape()
		a.shape[axis] = count
		return a.checked()
	}
	return a.Along([]int{axis}, func(s *ops.Scope, x ops.Handle, axes []int) ops.Handle {
		last := start + (count-1)*step
		switch {
		case step == 1 || count == 1:
			return ops.Slice(s, x, axes[0], start, start+count)
		case step > 0:
			return ops.StridedSlice(s, x, axes[0], start, last+1, step)
		}
		return ops.Flip(s, ops.StridedSlice(s, x, axes[0], last, start+1, -step), axes[0])
	})
}

// Range returns the part from start up to stop along an axis.
func (a Array) Range(axis, start, stop int) Array {
	Require(0 <= start && start <= stop && stop <= a.Dim(axis), "axis %d of %v has no part from %d up to %d", axis, a, start, stop)
	return a.Slice(axis, start, stop-start, 1)
}

// At returns one slice, without its axis.
func (a Array) At(axis, index int) Array { return a.Range(axis, index, index+1).Squeeze(axis) }

// Flip reverses an axis.
func (a Array) Flip(axis int) Array { return a.Slice(axis, a.Dim(axis)-1, a.Dim(axis), -1) }

// Take returns the slices at the given places of an axis.
func (a Array) Take(axis int, indices []int) Array {
	return a.Along([]int{axis}, func(s *ops.Scope, x ops.Handle, axes []int) ops.Handle {
		return ops.Gather(s, x, axes[0], ops.Const(s, append([]int{}, indices...)))
	})
}

// Pad adds a value at both ends of an axis. A negative amount crops.
func (a Array) Pad(axis, before, after int, value Array) Array {
	a = a.Range(axis, max(-before, 0), a.Dim(axis)-max(-after, 0))
	before, after = max(before, 0), max(after, 0)
	switch {
	case before+after == 0:
		return a
	case value.Is(0):
		return a.Along([]int{axis}, func(s *ops.Scope, x ops.Handle, axes []int) ops.Handle { return ops.Pad(s, x, axes[0], before, after) })
	}
	edge := func(width int) Array {
		shape := a.Shape()
		shape[a.Axis(axis)] = width
		return value.Item().Expand(shape...)
	}
	return Concat(axis, edge(before), a, edge(after))
}

// Concat joins arrays along an axis.
func Concat(axis int, parts ...Array) Array {
	first := parts[0]
	axis = first.Axis(axis)
	for _, part := range parts {
		fits := !part.IsZero() && part.Rank() == first.Rank() && part.shape[:axis].Equal(first.shape[:axis]) && part.shape[axis+1:].Equal(first.shape[axis+1:])
		Require(fits && part.DType() == first.DType(), "%v and %v cannot be joined along axis %d", first, part, axis)
	}
	parts = slices.DeleteFunc(slices.Clone(parts), func(part Array) bool { return part.shape[axis] == 0 })
	switch len(parts) {
	case 0:
		return first
	case 1:
		return parts[0]
	}
	order := leader(parts).order
	for i, part := range parts {
		parts[i] = part.Transpose(order...)
	}
	place := slices.Index(order, axis)
	letters := Letters(len(order), place)
	signature := strings.Join(slices.Repeat([]string{letters}, len(parts)), ",") + "->" + letters
	join := func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Concat(s, place, in...) }
	return One(signature, join, parts...).Transpose(Inverse(order)...)
}

// Gather is ops.Gather.
func (a Array) Gather(axis int, indices Array) Array {
	axis = a.Axis(axis)
	if first := (placement{0, 1}); axis == 0 && a.examples == first && indices.examples == first && a.env.batch.seen == 1 {
		// The model sees one example, so its indices can mean no other.
		rows, places := a.Cut(0, 1, -1), indices.Reshape(1, -1)
		places = places.Unsqueeze(Axes(2, rows.Rank())...).Expand(slices.Concat(places.shape, a.shape[1:])...)
		return rows.GatherElements(1, places).Reshape(slices.Concat(indices.shape, a.shape[1:])...)
	}
	if picked, ok := a.gatherWithinExamples(axis, indices); ok {
		return picked
	}
	all := Letters(a.Rank() + indices.Rank())
	own, theirs := Letters(a.Rank(), axis), all[a.Rank():]
	return One(own+"*,"+theirs+"*->"+own[:axis]+theirs+own[axis+1:], func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return ops.Gather(s, in[0], axis, in[1])
	}, a, indices)
}

// gatherWithinExamples keeps the examples divided if the indices pick the same places from each in turn. That is how
// x[arange(batch), positions] is exported.
func (a Array) gatherWithinExamples(axis int, indices Array) (Array, bool) {
	if a.examples != (placement{axis, 1}) || !indices.IsKnown() || indices.Len() == 0 {
		return Array{}, false
	}
	seen := a.env.batch.seen
	inner := a.shape[axis] / seen
	for along, length := range indices.shape {
		if length != seen {
			continue
		}
		starts := a.env.Iota(seen).Times(float64(inner))
		places := indices.Cast(tensor.Int64).MoveAxis(along, -1).Sub(starts).compacted([]int{indices.Rank() - 1})
		if !places.IsKnown() || places.storedDim(indices.Rank()-1) != 1 {
			continue
		}
		places = places.At(-1, 0)
		if all := Axes(0, places.Rank()); places.Reduce(ops.Min, all...).Int() >= 0 && places.Reduce(ops.Max, all...).Int() < inner {
			return a.withExamplesApart().Squeeze(axis).Gather(axis+1, places).MoveAxis(axis, axis+along), true
		}
	}
	return Array{}, false
}

// GatherElements is ops.GatherElements.
func (a Array) GatherElements(axis int, indices Array) Array {
	axis = a.Axis(axis)
	Require(indices.Rank() == a.Rank(), "the indices are %v, and must have as many axes as %v", indices, a)
	for other, length := range indices.shape {
		if other != axis {
			a = a.Range(other, 0, length)
		}
	}
	letters := Letters(a.Rank(), axis)
	return One(letters+","+letters+"->"+letters, func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return ops.GatherElements(s, in[0], axis, in[1])
	}, a, indices)
}

// Scatter applies an op such as ops.ScatterElements.
func (a Array) Scatter(op func(s *ops.Scope, x ops.Handle, axis int, indices, updates ops.Handle) ops.Handle, axis int, indices, updates Array) Array {
	axis = a.Axis(axis)
	Require(indices.Rank() == a.Rank() && indices.shape.Equal(updates.shape), "the indices are %v and the updates %v; they must have one shape, with the axes of %v", indices, updates, a)
	mixedAxes := slices.DeleteFunc(Axes(0, a.Rank()), func(other int) bool { return other != axis && a.shape[other] == indices.shape[other] })
	letters := Letters(a.Rank(), mixedAxes...)
	return One(letters+","+letters+","+letters+"->"+letters, func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return op(s, in[0], axis, in[1], in[2])
	}, a, indices, updates)
}
