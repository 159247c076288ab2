package optest

import (
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func indexingOps() []*Op {
	return []*Op{
		{
			Name: "Slice",
			reference: one(func(c call) Array {
				length := c.in[0].Shape[c.axis()]
				return window(c.in[0], c.axis(), fromEnd(c.Int("start"), length), fromEnd(c.Int("stop"), length))
			}),
			cases: func(l *caseList) {
				for _, axis := range []int{0, -1} {
					l.add(attrs{"axis": axis, "start": 1, "stop": -1}, Exact, extremesOf(4, 2, 5))
					l.add(attrs{"axis": axis, "start": -2, "stop": ops.End}, Exact, extremesOf(4, 5))
					l.add(attrs{"axis": axis, "start": 2, "stop": 2}, Exact, of(4, 5))
				}
			},
			extremes:  func(l *extremeList) { l.add(attrs{"axis": 0, "start": 1, "stop": -1}, signed(l.few)) },
			Gradients: gradientOf(func(s scope, x, _ handle) handle { return ops.Slice(s, ops.Slice(s, x, 0, 0, ops.End), 2, -2, 2) }),
		},
		{
			Name: "Pad",
			reference: one(func(c call) Array {
				return window(c.in[0], c.axis(), -c.Int("before"), c.in[0].Shape[c.axis()]+c.Int("after"))
			}),
			cases: func(l *caseList) {
				for _, axis := range []int{0, -1} {
					l.add(attrs{"axis": axis, "before": 2, "after": 1}, Exact, extremesOf(4, 5))
					l.add(attrs{"axis": axis, "before": 0, "after": 2}, Exact, of(0, 3))
				}
			},
			extremes:  func(l *extremeList) { l.add(attrs{"axis": 0, "before": 1, "after": 2}, signed(l.few)) },
			Gradients: gradientOf(func(s scope, x, _ handle) handle { return ops.Pad(s, ops.Pad(s, x, 0, 1, 2), 1, 1, 0) }),
		},
		{
			Name: "PadLike",
			reference: one(func(c call) Array {
				length := c.in[1].Shape[c.axis()]
				before := fromEnd(c.Int("start"), length)
				return window(c.in[0], c.axis(), -before, length-before)
			}),
			cases:    func(l *caseList) { l.add(attrs{"axis": 1, "start": 1, "stop": -2}, Exact, extremesOf(3, 2), of(3, 5)) },
			extremes: func(l *extremeList) { l.add(attrs{"axis": 0, "start": 1, "stop": -1}, signed(l.few), signed(l.few+2)) },
		},
		{
			Name:      "Concat",
			reference: one(func(c call) Array { return concat(c.in, c.axis()) }),
			cases: func(l *caseList) {
				l.add(attrs{"axis": 0}, Exact, extremesOf(2, 3), of(0, 3), of(1, 3))
				l.add(attrs{"axis": -2}, Exact, extremesOf(2, 1, 3), of(2, 4, 3))
			},
			extremes:  func(l *extremeList) { l.add(attrs{"axis": 0}, signed(l.few), signed(2)) },
			Gradients: gradientOf(func(s scope, x, w handle) handle { return ops.Concat(s, 0, x, ops.ExpandDims(s, w, 0), x) }),
		},
		{
			Name: "SplitLike",
			reference: func(c call) []Array {
				var lengths []int
				for _, like := range c.in[1:] {
					lengths = append(lengths, like.Shape[c.axis()])
				}
				return split(c.in[0], c.axis(), lengths)
			},
			cases:    func(l *caseList) { l.add(attrs{"axis": 1}, Exact, extremesOf(2, 5), of(2, 2), of(2, 0), of(2, 3)) },
			extremes: func(l *extremeList) { l.add(attrs{"axis": 0}, signed(l.few+2), signed(l.few), signed(2)) },
		},
		{
			Name: "Gather",
			reference: one(func(c call) Array {
				return Build(c.in[0].DType, with(c.in[0].Shape, c.axis(), c.in[1].Shape...), func(index []int) uint64 {
					return c.in[0].at(picked(c, index)...)
				})
			}),
			cases: func(l *caseList) {
				for _, axis := range []int{0, -1} {
					l.add(attrs{"axis": axis}, Exact, extremesOf(5, 2, 5), indicesOf(tensor.Int32, 5, 2, 3))
					l.add(attrs{"axis": axis}, Exact, of(5, 5), indicesOf(tensor.Uint8, 5))
					l.add(attrs{"axis": axis}, Exact, of(5, 5), indicesOf(tensor.Int64, 5, 0))
				}
			},
			extremes:  func(l *extremeList) { l.add(attrs{"axis": 0}, signed(30, 2), indicesOf(tensor.Int32, 30, l.few)) },
			Gradients: gradientOf(func(s scope, x, w handle) handle { return ops.Gather(s, w, 1, ops.ArgMax(s, x, 2)) }),
		},
		{
			Name: "ScatterAdd", types: numbers,
			reference: one(func(c call) Array {
				result := cast(c.in[0], wide(c.in[0].DType))
				Build(result.DType, c.in[2].Shape, func(index []int) uint64 {
					total := &result.Elements[result.offset(picked(c, index))]
					*total = add(result.DType, *total, c.in[2].at(index...))
					return 0
				})
				return cast(result, c.in[0].DType)
			}),
			cases: func(l *caseList) {
				l.add(attrs{"axis": 0}, Summed, of(3, 9), indicesOf(tensor.Int64, 3, 2, 4), spikesOf(2, 4, 9))
				l.add(attrs{"axis": 1}, Summed, of(2, 3), indicesOf(tensor.Int32, 3, 0), of(2, 0))
			},
			extremes: func(l *extremeList) {
				n := l.terms
				l.add(attrs{"axis": 0}, positives(2), indicesOf(tensor.Int64, 2, n), positives(n))
				l.add(attrs{"axis": 1}, positives(2, 40), indicesOf(tensor.Int32, 1, n/2), positives(2, n/2))
			},
			Gradients: gradientOf(func(s scope, x, w handle) handle {
				return ops.ScatterAdd(s, w, 0, ops.ArgMax(s, ops.Sum(s, x, 2), 1), ops.Sum(s, x, 1))
			}),
		},
	}
}

// picked returns the index in the first operand that the second picks, for an index in Gather's result.
func picked(c call, index []int) []int {
	axis, end := c.axis(), c.axis()+len(c.in[1].Shape)
	return slices.Concat(index[:axis], []int{int(c.in[1].at(index[axis:end]...))}, index[end:])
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

// split cuts a along an axis into parts of the given lengths.
func split(a Array, axis int, lengths []int) (parts []Array) {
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
