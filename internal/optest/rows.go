package optest

import (
	"math/rand/v2"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

func rowOps() []*Op {
	return []*Op{
		{
			Name: "Coalesce", types: numbers, reference: coalesce,
			cases: func(l *caseList) {
				l.add(nil, Summed, strayIndices(20, 67), spikesOf(67, 3))
				l.add(nil, Summed, strayIndices(3, 9), of(4, 2, 2), of(0, 2, 2), of(5, 2, 2))
				l.add(nil, Summed, strayIndices(3, 1), of(1))
				l.add(nil, Summed, strayIndices(3, 0), of(0, 2))
			},
			extremes: func(l *extremeList) { l.add(nil, indicesOf(tensor.Int64, 2, l.terms), positives(l.terms)) },
		},
		{
			Name: "PickRows",
			reference: one(func(c call) Array {
				return Build(c.in[0].DType, with(c.in[0].Shape, 0, c.in[1].Shape...), func(index []int) uint64 {
					if row := c.in[1].at(index[0]); row < uint64(c.in[0].Shape[0]) {
						return c.in[0].at(with(index, 0, int(row))...)
					}
					return 0
				})
			}),
			cases: func(l *caseList) {
				l.add(nil, Exact, extremesOf(5, 2, 3), strayIndices(5, 11))
				l.add(nil, Exact, of(0), strayIndices(5, 3))
			},
			extremes: func(l *extremeList) { l.add(nil, signed(30, 2), strayIndices(30, l.few)) },
		},
		{
			Name: "PutRows",
			reference: one(func(c call) Array {
				return Build(c.in[0].DType, c.in[0].Shape, func(index []int) uint64 {
					for turn, row := range slices.Backward(c.in[1].Elements) {
						if row == uint64(index[0]) {
							return c.in[2].at(with(index, 0, turn)...)
						}
					}
					return c.in[0].at(index...)
				})
			}),
			cases: func(l *caseList) {
				l.add(nil, Exact, extremesOf(9, 2, 3), strayIndices(9, 11), extremesOf(11, 2, 3))
				l.add(nil, Exact, of(4), strayIndices(4, 0), of(0))
			},
			extremes: func(l *extremeList) { l.add(nil, signed(l.few, 2), strayIndices(l.few, 30), signed(30, 2)) },
		},
	}
}

// strayIndices gives those of a table of so many rows, and some that lie before and after it.
func strayIndices(rows int, shape ...int) Operand {
	return Operand{Shape: shape, DType: tensor.Int64, Values: func(random *rand.Rand, _ tensor.DType) uint64 {
		return FromFloat(tensor.Int64, float64(random.IntN(rows+4)-2))
	}}
}

func coalesce(c call) []Array {
	indices, rows := c.in[0], concat(c.in[1:], 0)
	firsts := map[uint64]int{}
	for place, index := range slices.Backward(indices.Elements) {
		firsts[index] = place
	}
	sums := fill(wide(rows.DType), rows.Shape, 0)
	Build(sums.DType, rows.Shape, func(index []int) uint64 {
		total := &sums.Elements[sums.offset(with(index, 0, firsts[indices.at(index[0])]))]
		*total = add(sums.DType, *total, rows.at(index...))
		return 0
	})
	return []Array{cast(sums, rows.DType), Build(tensor.Int64, indices.Shape, func(index []int) uint64 {
		if firsts[indices.at(index...)] != index[0] {
			return FromFloat(tensor.Int64, -1)
		}
		return indices.at(index...)
	})}
}
