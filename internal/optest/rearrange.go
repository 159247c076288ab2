package optest

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func rearrangingOps() []*Op {
	return []*Op{
		{
			Name: "Split",
			reference: func(c call) []Array {
				lengths, rest := slices.Clone(c.Ints("lengths")), c.in[0].Shape[c.axis()]
				for _, length := range lengths {
					rest -= max(length, 0)
				}
				if free := slices.Index(lengths, -1); free >= 0 {
					lengths[free] = rest
				}
				return split(c.in[0], c.axis(), lengths)
			},
			cases: func(l *caseList) {
				l.add(attrs{"axis": -1, "lengths": []int{2, 0, 3}}, Exact, extremesOf(2, 5))
				l.add(attrs{"axis": 0, "lengths": []int{-1, 1}}, Exact, of(2*l.replicas+1, 2).shard())
			},
			extremes: func(l *extremeList) { l.add(attrs{"axis": 0, "lengths": []int{2, -1}}, signed(l.few)) },
			Gradients: gradientOf(func(s scope, x, _ handle) handle {
				parts := ops.Split(s, ops.Split(s, x, 0, 0, -1)[1], -1, 1, 1, 1)
				return ops.Mul(s, parts[0], parts[2])
			}),
		},
		{
			Name: "Tile",
			reference: one(func(c call) Array {
				shape := slices.Clone(c.in[0].Shape)
				for axis, count := range c.Ints("repeats") {
					shape[axis] *= count
				}
				return Build(c.in[0].DType, shape, func(index []int) uint64 { return c.in[0].at(index...) })
			}),
			cases: func(l *caseList) {
				l.add(attrs{"repeats": []int{2, 1, 3}}, Exact, extremesOf(3, 2, 2))
				l.add(attrs{"repeats": []int{0, 2}}, Exact, of(2, 1))
			},
			extremes:  func(l *extremeList) { l.add(attrs{"repeats": []int{2}}, signed(l.few)) },
			Gradients: gradientOf(func(s scope, x, _ handle) handle { return ops.Tile(s, x, 2, 1, 2) }),
		},
		{
			Name: "SumTilesLike", types: numbers,
			reference: one(func(c call) Array { return reduce(c.in[0], c.in[1].Shape, add, 0) }),
			cases: func(l *caseList) {
				l.add(attrs{"repeats": []int{2, 1, 3}}, Summed, spikesOf(6, 2, 6), of(3, 2, 2))
				l.add(attrs{"repeats": []int{0, 2}}, Summed, of(0, 2), of(2, 1))
			},
			extremes: func(l *extremeList) { l.add(attrs{"repeats": []int{l.terms}}, positives(l.terms), positives(1)) },
		},
		{
			Name: "Flip",
			reference: one(func(c call) Array {
				x, axis := c.in[0], c.axis()
				return Build(x.DType, x.Shape, func(index []int) uint64 { return x.at(with(index, axis, x.Shape[axis]-1-index[axis])...) })
			}),
			cases: func(l *caseList) {
				l.add(attrs{"axis": 1}, Exact, extremesOf(2, 4, 3))
				l.add(attrs{"axis": -1}, Exact, extremesOf(l.replicas-1, 5).shard())
			},
			extremes:  func(l *extremeList) { l.add(attrs{"axis": 0}, signed(l.few)) },
			Gradients: gradientOf(func(s scope, x, _ handle) handle { return ops.Flip(s, x, 0, -1) }),
		},
		{
			Name: "Subsample",
			reference: one(func(c call) Array {
				x, axis, step := c.in[0], c.axis(), c.Int("step")
				count := int(math.Ceil(float64(x.Shape[axis]) / float64(step)))
				return Build(x.DType, with(x.Shape, axis, count), func(index []int) uint64 { return x.at(with(index, axis, index[axis]*step)...) })
			}),
			cases: func(l *caseList) {
				l.add(attrs{"axis": -1, "step": 3}, Exact, extremesOf(2, 8))
				l.add(attrs{"axis": 0, "step": math.MaxInt}, Exact, extremesOf(3, 2))
			},
			extremes: func(l *extremeList) { l.add(attrs{"axis": 0, "step": 2}, signed(l.few)) },
			Gradients: gradientOf(func(s scope, x, _ handle) handle {
				return ops.StridedSlice(s, ops.StridedSlice(s, x, 0, 0, ops.End, 2), -1, 0, 3, 2)
			}),
		},
		{
			Name: "SpreadLike",
			reference: one(func(c call) Array {
				axis, step := c.axis(), c.Int("step")
				return Build(c.in[0].DType, c.in[1].Shape, func(index []int) uint64 {
					return pick(index[axis]%step == 0, c.in[0].at(with(index, axis, index[axis]/step)...), 0)
				})
			}),
			cases: func(l *caseList) {
				l.add(attrs{"axis": -1, "step": 3}, Exact, extremesOf(2, 3), of(2, 8))
				l.add(attrs{"axis": 0, "step": math.MaxInt}, Exact, extremesOf(1, 3), of(2, 3))
			},
			extremes: func(l *extremeList) { l.add(attrs{"axis": 0, "step": 2}, signed(l.few), signed(2*l.few)) },
		},
		{
			Name: "Triangle",
			reference: one(func(c call) Array {
				return Build(c.in[0].DType, c.in[0].Shape, func(index []int) uint64 {
					above, diagonal := index[len(index)-1]-index[len(index)-2], c.Int("diagonal")
					return pick(above == diagonal || above > diagonal == c.Bool("upper"), c.in[0].at(index...), 0)
				})
			}),
			cases: func(l *caseList) {
				l.add(attrs{"diagonal": 1, "upper": true}, Exact, extremesOf(2, 5, 3))
				l.add(attrs{"diagonal": -2, "upper": false}, Exact, extremesOf(2, 6, 3))
				l.add(attrs{"diagonal": math.MaxInt, "upper": false}, Exact, Operand{Shape: tensor.Shape{2, 3}, DType: tensor.Float32, Values: extreme})
			},
			extremes:  func(l *extremeList) { l.add(attrs{"diagonal": 0, "upper": true}, signed(7, 9)) },
			Gradients: gradientOf(func(s scope, x, w handle) handle { return ops.Mul(s, ops.Triu(s, x, 0), ops.Tril(s, w, 1)) }),
		},
	}
}
