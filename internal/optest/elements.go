package optest

import (
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func elementOps() []*Op {
	order := func(s scope, x handle) handle { return ops.Slice(s, ops.ArgSort(s, x, -1, ops.Ascending), -1, 0, 2) }
	first := func(s scope, x handle) handle { return ops.Slice(s, x, -1, 0, 2) }
	return []*Op{
		{
			Name: "GatherElements",
			reference: one(func(c call) Array {
				return Build(c.in[0].DType, c.in[1].Shape, func(index []int) uint64 { return c.in[0].at(pickedElement(c, index)...) })
			}),
			cases: func(l *caseList) {
				l.add(attrs{"axis": 1}, Exact, extremesOf(3, 4, 5), indicesOf(tensor.Int32, 4, 2, 6, 3))
				l.add(attrs{"axis": -1}, Exact, extremesOf(l.replicas-1, 5).shard(), indicesOf(tensor.Int64, 5, l.replicas-1, 2).shard())
			},
			extremes:  func(l *extremeList) { l.add(attrs{"axis": 0}, signed(30), indicesOf(tensor.Uint8, 30, l.terms)) },
			Gradients: gradientOf(func(s scope, x, w handle) handle { return ops.GatherElements(s, ops.Mul(s, x, w), 2, order(s, x)) }),
		},
		{
			Name: "ScatterElements",
			reference: one(func(c call) Array {
				return updated(c, c.in[0].DType, func(_ tensor.DType, _, b uint64) uint64 { return b })
			}),
			cases: func(l *caseList) {
				l.add(attrs{"axis": 1}, Exact, extremesOf(3, 4, 5), indicesOf(tensor.Int32, 4, 2, 6, 3), extremesOf(2, 6, 3))
			},
			extremes: func(l *extremeList) {
				l.add(attrs{"axis": 0}, signed(30), indicesOf(tensor.Int64, 30, l.few), signed(l.few))
			},
			Gradients: gradientOf(func(s scope, x, w handle) handle {
				return ops.ScatterElements(s, x, -1, order(s, x), first(s, w))
			}),
		},
		{
			Name: "ScatterAddElements", types: numbers,
			reference: one(func(c call) Array { return cast(updated(c, wide(c.in[0].DType), add), c.in[0].DType) }),
			cases: func(l *caseList) {
				l.add(attrs{"axis": 0}, Summed, of(3, 5), indicesOf(tensor.Int64, 3, 4, 4), spikesOf(4, 4))
				l.add(attrs{"axis": -1}, Summed, of(3, 7), indicesOf(tensor.Int16, 7, 2, 131), of(2, 131))
			},
			extremes: func(l *extremeList) {
				n := max(l.terms/2, 131)
				l.add(attrs{"axis": 1}, positives(2, 2), indicesOf(tensor.Int32, 2, 2, n), positives(2, n))
			},
			Gradients: gradientOf(func(s scope, x, w handle) handle {
				return ops.ScatterAddElements(s, x, 1, ops.Cast(s, ops.Less(s, x, w), tensor.Int32), w)
			}),
		},
	}
}

// pickedElement returns the index in the first operand that the second picks, for an index in the second.
func pickedElement(c call, index []int) []int {
	return with(index, c.axis(), int(c.in[1].at(index...)))
}

// updated returns the first operand in a type, with each element of the third merged in where the second says.
func updated(c call, dtype tensor.DType, merge operator) Array {
	result := Build(dtype, c.in[0].Shape, func(index []int) uint64 { return c.in[0].at(index...) })
	Build(dtype, c.in[1].Shape, func(index []int) uint64 {
		element := &result.Elements[result.offset(pickedElement(c, index))]
		*element = merge(dtype, *element, c.in[2].at(index...))
		return 0
	})
	return result
}
