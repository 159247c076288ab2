package optest

import (
	"slices"
	"sort"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func orderedOps() []*Op {
	return []*Op{
		{
			Name: "CumSum", types: numbers, reference: one(cumSum),
			cases: func(l *caseList) {
				l.add(attrs{"axis": 1, "reverse": false}, Summed, spikesOf(2, 5, 3))
				l.add(attrs{"axis": -1, "reverse": true}, Summed, of(l.replicas+1, 19).shard())
			},
			extremes: func(l *extremeList) {
				l.add(attrs{"axis": 0, "reverse": false}, positives(l.terms))
				l.add(attrs{"axis": 1, "reverse": true}, positives(2, 3, l.few))
			},
			Gradients: gradientOf(func(s scope, x, _ handle) handle { return ops.CumSum(s, ops.CumSum(s, x, -1), 0) }),
		},
		{
			Name: "ArgSort", types: numbers, reference: one(argSort), NoGradientRule: true,
			cases: func(l *caseList) {
				l.add(attrs{"axis": -1, "descending": false, "count": ops.End}, Exact, extremesOf(2, 67))
				l.add(attrs{"axis": 1, "descending": true, "count": 3}, Exact, extremesOf(2, 37, 2))
			},
			extremes: func(l *extremeList) {
				l.add(attrs{"axis": 0, "descending": true, "count": 30}, signed(max(l.few, 300)))
			},
		},
	}
}

// alongAxis builds an array from a function of each run of the first operand's elements along the axis.
func alongAxis(c call, dtype tensor.DType, length int, f func(run []uint64) []uint64) Array {
	x, axis := c.in[0], c.axis()
	places := Array{Shape: with(x.Shape, axis, 1)}
	results := make([][]uint64, places.Shape.Len())
	return Build(dtype, with(x.Shape, axis, length), func(index []int) uint64 {
		place := places.offset(index)
		if results[place] == nil {
			run := make([]uint64, x.Shape[axis])
			for i := range run {
				run[i] = x.at(with(index, axis, i)...)
			}
			results[place] = f(run)
		}
		return results[place][index[axis]]
	})
}

func cumSum(c call) Array {
	dtype := c.in[0].DType
	sums := alongAxis(c, wide(dtype), c.in[0].Shape[c.axis()], func(run []uint64) []uint64 {
		if c.Bool("reverse") {
			slices.Reverse(run)
			defer slices.Reverse(run)
		}
		for i := 1; i < len(run); i++ {
			run[i] = add(wide(dtype), run[i-1], run[i])
		}
		return run
	})
	return cast(sums, dtype)
}

func argSort(c call) Array {
	dtype := c.in[0].DType
	return alongAxis(c, tensor.Int64, min(c.Int("count"), c.in[0].Shape[c.axis()]), func(run []uint64) []uint64 {
		order := make([]uint64, len(run))
		for i := range order {
			order[i] = uint64(i)
		}
		sort.SliceStable(order, func(i, j int) bool {
			a, b := run[order[i]], run[order[j]]
			if c.Bool("descending") {
				a, b = b, a
			}
			return less(dtype, a, b) || isNaN(dtype, b) && !isNaN(dtype, a)
		})
		return order
	})
}
