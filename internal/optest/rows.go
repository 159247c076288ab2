package optest

import (
	"math/rand/v2"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

func rowOps() []*Op {
	return []*Op{
		{
			Name: "Distinct", readsNoFloats: true, NoGradientRule: true,
			reference: func(c call) []Array {
				x := c.in[0]
				places := Build(tensor.Int64, x.Shape, func(index []int) uint64 { return uint64(slices.Index(x.Elements, x.at(index...))) })
				return []Array{places, Build(tensor.Int64, x.Shape, func(index []int) uint64 {
					if places.at(index...) != uint64(index[0]) {
						return FromFloat(tensor.Int64, -1)
					}
					return x.at(index...)
				})}
			},
			cases: func(l *caseList) {
				for _, length := range []int{0, 1, 67} {
					l.add(nil, Exact, strayIndices(20, length))
				}
			},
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
