package optest

import (
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func collectiveOps() []*Op {
	return []*Op{
		{
			Name: "AllReduce", types: reducible,
			reference: func(c call) (results []Array) {
				for operand := range c.in {
					results = append(results, allReduce(c, operand))
				}
				return results
			},
			cases: func(l *caseList) {
				for _, reduction := range reductions {
					l.add(attrs{"reduction": reduction}, Summed, spikesOf(l.replicas, 37).shard(), of(0).shard())
				}
			},
			extremes: extremesOfEachReduction,
			Gradients: []Gradient{
				{Label: "sum", Of: allReduced(collective.Sum)},
				{Label: "mean", Of: allReduced(collective.Mean)},
				{Label: "product", Of: allReduced(collective.Product), FirstOrderOnly: true},
				{Label: "min", Of: allReduced(collective.Min)},
				{Label: "max", Of: allReduced(collective.Max)},
			},
		},
		{
			Name:      "Broadcast",
			reference: one(func(c call) Array { return c.all[c.Int("root")][0] }),
			cases:     func(l *caseList) { l.add(attrs{"root": l.replicas - 1}, Exact, extremesOf(l.replicas, 5).shard()) },
			extremes:  func(l *extremeList) { l.add(attrs{"root": 1}, positives(2, l.few).shard()) },
			Gradients: gradientOf(func(s scope, x, w handle) handle { return parallel.Broadcast(s, ops.Mul(s, w, ops.Sum(s, x, 0)), 0) }),
		},
		{
			Name:      "AllGather",
			reference: one(allGather),
			cases: func(l *caseList) {
				l.add(nil, Exact, unevenShards(l))
				l.add(nil, Exact, of(1, 2).shard())
			},
			extremes:  func(l *extremeList) { l.add(nil, positives(3, l.few).shard()) },
			Gradients: gradientOf(func(s scope, x, w handle) handle { return parallel.AllGather(s, ops.Mul(s, x, w)) }),
		},
		{
			Name: "OwnRows",
			reference: one(func(c call) Array {
				return Array{c.in[0].DType, c.in[1].Shape, c.in[0].Elements[c.Ints("offsets")[c.replica]:][:len(c.in[1].Elements)]}
			}),
			cases: func(l *caseList) {
				l.add(attrs{"offsets": collective.Shift(l.replicas, 1)}, Exact, extremesOf(2*l.replicas, 3), unevenShards(l))
			},
			extremes: func(l *extremeList) {
				l.add(attrs{"offsets": []int{0, l.few}}, signed(2, l.few), positives(2, l.few).shard())
			},
		},
	}
}

var reductions = []string{"sum", "product", "min", "max", "mean"}

func reducible(a attrs, dtype tensor.DType) bool {
	return dtype.IsFloat() || dtype.IsInteger() && a.Text("reduction") != "mean"
}

func unevenShards(l *caseList) Operand { return extremesOf(2*l.replicas-1, 3).shard() }

func extremesOfEachReduction(l *extremeList) {
	for _, reduction := range reductions {
		l.add(attrs{"reduction": reduction}, positives(4, l.few).shard())
	}
}

func allReduced(reduction collective.Reduction) func(s scope, x, w handle) handle {
	return func(s scope, x, w handle) handle { return parallel.AllReduce(s, perReplica(s, x, w), reduction) }
}

// perReplica gives every replica a different [2,3], even one that has no rows.
func perReplica(s scope, x, w handle) handle {
	return ops.MulAdd(s, w, ops.Cast(s, parallel.DeviceIndex(s), tensor.Float64), ops.Sum(s, x, 0))
}

func lastRank(s scope) int { return customdevice.Replicas(s.Device()) - 1 }

// Shard deals out the rows of a in order, larger parts first.
func Shard(a Array, replicas int) []Array {
	rows := make([]int, replicas)
	for row := range a.Shape[0] {
		rows[row%replicas]++
	}
	return split(a, 0, rows)
}

func allGather(c call) Array {
	var parts []Array
	for _, in := range c.all {
		parts = append(parts, in[0])
	}
	return concat(parts, 0)
}

func allReduce(c call, operand int) Array {
	var parts []Array
	for _, in := range c.all {
		parts = append(parts, in[operand])
	}
	reduction, dtype := c.Text("reduction"), wide(parts[0].DType)
	op := map[string]operator{"sum": add, "mean": add, "product": mul, "min": minimum, "max": maximum}[reduction]
	return cast(each(dtype, parts, func(x []uint64) uint64 {
		total := x[0]
		for _, e := range x[1:] {
			total = op(dtype, total, e)
		}
		if reduction == "mean" {
			return div(dtype, total, FromFloat(dtype, float64(len(x))))
		}
		return total
	}), parts[0].DType)
}
