package optest

import "slices"

func collectives() map[string]definition {
	return map[string]definition{
		"AllReduce": func(c call) (results []Array) {
			for operand := range c.in {
				results = append(results, allReduce(c, operand))
			}
			return results
		},
		"Reduce": one(func(c call) Array {
			if c.replica != c.Int("root") {
				return fill(c.in[0].DType, c.in[0].Shape, 0)
			}
			return allReduce(c, 0)
		}),
		"ReduceScatter": one(func(c call) Array { return Shard(allReduce(c, 0), len(c.all))[c.replica] }),
		"Broadcast":     one(func(c call) Array { return c.all[c.Int("root")][0] }),
		"AllGather":     one(allGather),
		"GatherToRoot": one(func(c call) Array {
			if c.replica != c.Int("root") {
				return window(c.in[0], 0, 0, 0)
			}
			return allGather(c)
		}),
		"ScatterFromRoot": one(func(c call) Array { return Split(c.all[c.Int("root")][0], 0, c.Ints("rows"))[c.replica] }),
		"AllToAll": one(func(c call) Array {
			var parts []Array
			for from, in := range c.all {
				parts = append(parts, Split(in[0], 0, c.Ints("rows")[from*len(c.all):][:len(c.all)])[c.replica])
			}
			return concat(parts, 0)
		}),
		"Permute": one(func(c call) Array { return c.all[slices.Index(c.Ints("destinations"), c.replica)][0] }),
		"OwnRows": one(func(c call) Array {
			return Array{c.in[0].DType, c.in[1].Shape, c.in[0].Elements[c.Ints("offsets")[c.replica]:][:len(c.in[1].Elements)]}
		}),
	}
}

// Shard deals out the rows of a in order, larger parts first.
func Shard(a Array, replicas int) []Array {
	rows := make([]int, replicas)
	for row := range a.Shape[0] {
		rows[row%replicas]++
	}
	return Split(a, 0, rows)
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
