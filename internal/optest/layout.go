package optest

import (
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

func layouts() map[string]definition {
	same := one(func(c call) Array { return c.in[0] })
	nothing := func(call) []Array { return nil }
	return map[string]definition{
		"Alias": same, "StopGradient": same, "Vary": same, "CreateVariable": same, "ReadVariable": same, "AssignVariable": same,
		"DestroyVariable": nothing, "Barrier": nothing, "Assert": nothing,
		"Reshape":       one(func(c call) Array { return reshape(c.in[0], c.Ints("shape")) }),
		"ReshapeLike":   one(func(c call) Array { return reshape(c.in[0], c.in[1].Shape) }),
		"BroadcastTo":   one(func(c call) Array { return broadcast(c.in[0], c.Ints("shape")) }),
		"BroadcastLike": one(func(c call) Array { return broadcast(c.in[0], c.in[1].Shape) }),
		"ExpandDims":    one(expandDims),
		"Transpose":     one(transpose),
		"Slice": one(func(c call) Array {
			length := c.in[0].Shape[c.axis()]
			return window(c.in[0], c.axis(), fromEnd(c.Int("start"), length), fromEnd(c.Int("stop"), length))
		}),
		"Pad": one(func(c call) Array {
			return window(c.in[0], c.axis(), -c.Int("before"), c.in[0].Shape[c.axis()]+c.Int("after"))
		}),
		"PadLike": one(func(c call) Array {
			length := c.in[1].Shape[c.axis()]
			before := fromEnd(c.Int("start"), length)
			return window(c.in[0], c.axis(), -before, length-before)
		}),
		"Concat": one(func(c call) Array { return concat(c.in, c.axis()) }),
		"SplitLike": func(c call) []Array {
			var lengths []int
			for _, like := range c.in[1:] {
				lengths = append(lengths, like.Shape[c.axis()])
			}
			return Split(c.in[0], c.axis(), lengths)
		},
		"Gather": one(func(c call) Array {
			return Build(c.in[0].DType, with(c.in[0].Shape, c.axis(), c.in[1].Shape...), func(index []int) uint64 {
				return c.in[0].at(picked(c, index)...)
			})
		}),
		"ScatterAdd": one(func(c call) Array {
			result := cast(c.in[0], wide(c.in[0].DType))
			Build(result.DType, c.in[2].Shape, func(index []int) uint64 {
				total := &result.Elements[result.offset(picked(c, index))]
				*total = add(result.DType, *total, c.in[2].at(index...))
				return 0
			})
			return cast(result, c.in[0].DType)
		}),
	}
}

// picked returns the index in the first operand that the second picks, for an index in Gather's result.
func picked(c call, index []int) []int {
	axis, end := c.axis(), c.axis()+len(c.in[1].Shape)
	return slices.Concat(index[:axis], []int{int(c.in[1].at(index[axis:end]...))}, index[end:])
}

func reshape(a Array, shape tensor.Shape) Array {
	if free := slices.Index(shape, -1); free >= 0 {
		shape = with(shape, free, len(a.Elements)/-shape.Len())
	}
	return Array{a.DType, shape, a.Elements}
}

func broadcast(a Array, shape tensor.Shape) Array {
	return Build(a.DType, shape, func(index []int) uint64 { return a.at(index...) })
}

func expandDims(c call) Array {
	shape, rank := slices.Clone(c.in[0].Shape), len(c.in[0].Shape)+len(c.Ints("axes"))
	for axis := range rank {
		if names(c.Ints("axes"), axis, rank) {
			shape = slices.Insert(shape, axis, 1)
		}
	}
	return reshape(c.in[0], shape)
}

func names(axes []int, axis, rank int) bool {
	return slices.Contains(axes, axis) || slices.Contains(axes, axis-rank)
}

func transpose(c call) Array {
	a, order := c.in[0], c.Ints("order")
	shape, from := make(tensor.Shape, len(order)), make([]int, len(order))
	for i, axis := range order {
		shape[i] = a.Shape[axis]
	}
	return Build(a.DType, shape, func(index []int) uint64 {
		for i, axis := range order {
			from[axis] = index[i]
		}
		return a.at(from...)
	})
}

// window shows a from start up to stop along an axis, with zeros beyond its ends.
func window(a Array, axis, start, stop int) Array {
	return Build(a.DType, with(a.Shape, axis, stop-start), func(index []int) uint64 {
		if i := start + index[axis]; 0 <= i && i < a.Shape[axis] {
			return a.at(with(index, axis, i)...)
		}
		return 0
	})
}

// Split cuts a along an axis into parts of the given lengths.
func Split(a Array, axis int, lengths []int) (parts []Array) {
	start := 0
	for _, length := range lengths {
		parts, start = append(parts, window(a, axis, start, start+length)), start+length
	}
	return parts
}

func concat(parts []Array, axis int) Array {
	total := 0
	for _, part := range parts {
		total += part.Shape[axis]
	}
	return Build(parts[0].DType, with(parts[0].Shape, axis, total), func(index []int) uint64 {
		rest, i := parts, index[axis]
		for i >= rest[0].Shape[axis] {
			rest, i = rest[1:], i-rest[0].Shape[axis]
		}
		return rest[0].at(with(index, axis, i)...)
	})
}
