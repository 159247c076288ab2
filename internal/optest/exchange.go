package optest

import (
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

func exchangeOps() []*Op {
	return []*Op{
		{
			Name: "Reduce", types: reducible,
			reference: one(func(c call) Array {
				if c.replica != c.Int("root") {
					return fill(c.in[0].DType, c.in[0].Shape, 0)
				}
				return allReduce(c, 0)
			}),
			cases: func(l *caseList) {
				l.add(attrs{"reduction": "sum", "root": l.replicas - 1}, Summed, of(l.replicas, 5).shard())
			},
			extremes: func(l *extremeList) {
				for _, reduction := range reductions {
					l.add(attrs{"reduction": reduction, "root": 1}, positives(4, l.few).shard())
				}
			},
			Gradients: gradientOf(func(s scope, x, w handle) handle {
				return parallel.Reduce(s, perReplica(s, x, w), collective.Max, lastRank(s))
			}),
		},
		{
			Name: "ReduceScatter", types: reducible,
			reference: one(func(c call) Array { return Shard(allReduce(c, 0), len(c.all))[c.replica] }),
			cases:     func(l *caseList) { l.add(attrs{"reduction": "max"}, Summed, of(3*l.replicas, 2).shard()) },
			extremes:  extremesOfEachReduction,
			Gradients: gradientOf(func(s scope, x, w handle) handle {
				return parallel.ReduceScatter(s, perReplica(s, x, w), collective.Mean)
			}),
		},
		{
			Name: "ReduceScatter.2", types: reducible,
			reference: one(func(c call) Array { return ownBlocks(c, allReduce(c, 0)) }),
			cases:     func(l *caseList) { l.add(attrs{"reduction": "sum", "block": 3}, Summed, of(5*l.replicas, 2).shard()) },
			extremes:  func(l *extremeList) { l.add(attrs{"reduction": "sum", "block": 2}, positives(6, l.few).shard()) },
			Gradients: gradientOf(func(s scope, x, w handle) handle {
				return ops.Apply(s, "ReduceScatter", attrs{"reduction": "sum", "block": 2}, ops.Transpose(s, perReplica(s, x, w), 1, 0))
			}),
		},
		{
			Name: "OwnBlocks", ReadsRank: true,
			reference: one(func(c call) Array { return ownBlocks(c, c.in[0]) }),
			cases: func(l *caseList) {
				l.add(attrs{"block": 2}, Exact, extremesOf(7, 3))
				l.add(attrs{"block": 9}, Exact, of(5))
			},
			extremes: func(l *extremeList) { l.add(attrs{"block": 2}, signed(3, l.few)) },
		},
		{
			Name: "GatherToRoot",
			reference: one(func(c call) Array {
				if c.replica != c.Int("root") {
					return window(c.in[0], 0, 0, 0)
				}
				return allGather(c)
			}),
			cases:    func(l *caseList) { l.add(attrs{"root": l.replicas - 1}, Exact, unevenShards(l)) },
			extremes: func(l *extremeList) { l.add(attrs{"root": 1}, positives(2, l.few).shard()) },
			Gradients: []Gradient{
				{Of: func(s scope, x, _ handle) handle {
					return parallel.Scatter(s, parallel.Gather(s, x, lastRank(s)), lastRank(s))
				}},
				{Label: "scalars", Of: func(s scope, x, _ handle) handle { return parallel.Gather(s, ops.Sum(s, x), 0) }},
			},
		},
		{
			Name:      "ScatterFromRoot",
			reference: one(func(c call) Array { return split(c.all[c.Int("root")][0], 0, c.Ints("rows"))[c.replica] }),
			cases: func(l *caseList) {
				l.add(attrs{"root": l.replicas - 1, "rows": even.Parts(3, l.replicas)}, Exact, extremesOf(3*l.replicas, 2).shard())
			},
			extremes: func(l *extremeList) { l.add(attrs{"root": 1, "rows": []int{1, 1}}, positives(4, l.few).shard()) },
			Gradients: []Gradient{
				{Of: func(s scope, x, w handle) handle { return parallel.Scatter(s, perReplica(s, x, w), lastRank(s)) }},
				{Label: "mirrored", Of: func(s scope, _, w handle) handle { return parallel.Scatter(s, w, 0) }},
			},
		},
		{
			Name: "AllToAll",
			reference: one(func(c call) Array {
				var parts []Array
				for from, in := range c.all {
					parts = append(parts, split(in[0], 0, c.Ints("rows")[from*len(c.all):][:len(c.all)])[c.replica])
				}
				return concat(parts, 0)
			}),
			cases: func(l *caseList) {
				l.add(attrs{"rows": slices.Repeat(even.Parts(3, l.replicas), l.replicas)}, Exact, extremesOf(3*l.replicas, 2).shard())
			},
			extremes:  func(l *extremeList) { l.add(attrs{"rows": []int{1, 1, 1, 1}}, positives(4, l.few).shard()) },
			Gradients: gradientOf(func(s scope, x, w handle) handle { return parallel.AllToAll(s, ops.Mul(s, x, w)) }),
		},
		{
			Name:      "Permute",
			reference: one(func(c call) Array { return c.all[slices.Index(c.Ints("destinations"), c.replica)][0] }),
			cases: func(l *caseList) {
				l.add(attrs{"destinations": collective.Shift(l.replicas, 1)}, Exact, unevenShards(l))
			},
			extremes:  func(l *extremeList) { l.add(attrs{"destinations": []int{1, 0}}, positives(3, l.few).shard()) },
			Gradients: gradientOf(func(s scope, x, _ handle) handle { return parallel.Permute(s, x, collective.Shift(lastRank(s)+1, 1)) }),
		},
		{Name: "Barrier", reference: noResults, HasEffect: true, readsNoFloats: true, cases: func(l *caseList) { l.add(nil, Exact) }},
	}
}

// ownBlocks deals out the rows of a in blocks, and returns the replica's.
func ownBlocks(c call, a Array) Array {
	rows, start := make([]int, len(c.all)), 0
	for block := 0; block*c.Int("block") < a.Shape[0]; block++ {
		rows[block%len(rows)] += c.Int("block")
	}
	for _, earlier := range rows[:c.replica] {
		start += earlier
	}
	return window(a, 0, min(start, a.Shape[0]), min(start+rows[c.replica], a.Shape[0]))
}
