package optest

import (
	"slices"

	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/tensor"
)

func routingOps() []*Op {
	return []*Op{
		{
			Name: "LookUp",
			reference: one(func(c call) Array {
				table, indices := allGather(c), c.in[1]
				return Build(table.DType, with(table.Shape, 0, indices.Shape...), func(index []int) uint64 {
					row := int(indices.at(index[:len(indices.Shape)]...))
					return table.at(slices.Concat([]int{row}, index[len(indices.Shape):])...)
				})
			}),
			cases: func(l *caseList) {
				rows := 2*l.replicas - 1
				l.add(attrs{"rows": even.Parts(rows, l.replicas)}, Exact, unevenShards(l), indicesOf(tensor.Int32, uint64(rows), l.replicas+1, 3).shard())
				l.add(attrs{"rows": even.Parts(1, l.replicas)}, Exact, of(1).shard(), indicesOf(tensor.Int64, 1, 1).shard())
			},
			extremes: func(l *extremeList) {
				l.add(attrs{"rows": []int{2, 1}}, positives(3, l.few).shard(), indicesOf(tensor.Int64, 3, 5).shard())
			},
		},
		{
			Name: "SendRows", reference: sendRows,
			cases: func(l *caseList) {
				count := 4*l.replicas + 1
				l.add(attrs{"rows": even.Parts(7, l.replicas), "counts": even.Parts(count, l.replicas)}, Exact,
					strayIndices(7, count).shard(), extremesOf(count, 3).shard())
			},
			extremes: func(l *extremeList) {
				l.add(attrs{"rows": []int{2, 1}, "counts": []int{3, 2}}, strayIndices(3, 5).shard(), positives(5, l.few).shard())
			},
		},
	}
}

func sendRows(c call) []Array {
	var indices, rows []Array
	for _, in := range c.all {
		indices, rows = append(indices, in[0]), append(rows, in[1])
	}
	first, named := 0, concat(indices, 0)
	for _, held := range c.Ints("rows")[:c.replica] {
		first += held
	}
	own := func(all Array, otherwise float64) Array {
		return Build(all.DType, all.Shape, func(index []int) uint64 {
			if row := int(int64(named.at(index[0]))); first <= row && row < first+c.Ints("rows")[c.replica] {
				return all.at(index...)
			}
			return FromFloat(all.DType, otherwise)
		})
	}
	return []Array{own(named, -1), own(concat(rows, 0), 0)}
}
