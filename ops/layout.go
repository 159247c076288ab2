package ops

import (
	"math"
	"slices"
)

// End is the bound of [Slice] at the end of the axis, however long that is on each replica.
const End = math.MaxInt

// Reshape returns the elements of x in another shape. One length may be -1, for whatever remains on each replica.
func Reshape(s *Scope, x Handle, shape ...int) Handle {
	return apply(s, "Reshape", attrs{"shape": slices.Clone(shape)}, x)
}

// ExpandDims adds axes of length 1, at the given places of the result.
func ExpandDims(s *Scope, x Handle, axes ...int) Handle { return overAxes(s, "ExpandDims", x, axes) }

// Transpose makes axis order[i] of x axis i of the result. With no order it reverses the axes.
func Transpose(s *Scope, x Handle, order ...int) Handle {
	rank := len(x.Type().Shape())
	resolved := slices.Clone(order)
	for i, axis := range resolved {
		if -rank <= axis && axis < 0 {
			resolved[i] += rank
		}
	}
	for axis := rank - 1; len(order) == 0 && axis >= 0; axis-- {
		resolved = append(resolved, axis)
	}
	return apply(s, "Transpose", attrs{"order": resolved}, x)
}

// BroadcastTo repeats x to the given shape.
func BroadcastTo(s *Scope, x Handle, shape ...int) Handle {
	return apply(s, "BroadcastTo", attrs{"shape": slices.Clone(shape)}, x)
}

// Slice returns the part of x from start up to stop along an axis. Negative bounds count from the end. A bound
// outside the axis is an error.
func Slice(s *Scope, x Handle, axis, start, stop int) Handle {
	return apply(s, "Slice", attrs{"axis": axis, "start": start, "stop": stop}, x)
}

// Pad adds zeros before and after x along an axis.
func Pad(s *Scope, x Handle, axis, before, after int) Handle {
	return apply(s, "Pad", attrs{"axis": axis, "before": before, "after": after}, x)
}

// Concat joins the parts along an axis.
func Concat(s *Scope, axis int, parts ...Handle) Handle {
	return apply(s, "Concat", attrs{"axis": axis}, parts...)
}

// Gather picks slices of x along an axis. The axes of the integer indices take the place of that axis.
// An index out of range, a negative one included, is an error.
func Gather(s *Scope, x Handle, axis int, indices Handle) Handle {
	return apply(s, "Gather", attrs{"axis": axis}, x, indices)
}

// ScatterAdd returns x with the updates added where [Gather] would pick them. Repeated indices add up, in a fixed order.
func ScatterAdd(s *Scope, x Handle, axis int, indices, updates Handle) Handle {
	return apply(s, "ScatterAdd", attrs{"axis": axis}, x, indices, updates)
}
