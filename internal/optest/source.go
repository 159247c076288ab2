package optest

import (
	"math"
	"math/bits"
	"math/rand/v2"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/tensor"
)

func sourceOps() []*Op {
	return []*Op{
		{
			Name: "Fill", types: holdsValue, readsNoFloats: true,
			reference: one(func(c call) Array { return fill(c.DType("dtype"), c.Ints("shape"), c.Float("value")) }),
			cases: func(l *caseList) {
				for _, value := range []float64{0, 7, -0.1, math.Inf(-1), math.NaN()} {
					l.add(attrs{"dtype": tensor.DType(0), "shape": []int{3, 11}, "value": value}, Exact)
				}
				l.add(attrs{"dtype": tensor.DType(0), "shape": []int{}, "value": 1.0}, Exact)
			},
		},
		{
			Name: "FillLike", types: holdsValue, readsNoFloats: true,
			reference: one(func(c call) Array { return fill(c.in[0].DType, c.in[0].Shape, c.Float("value")) }),
			cases:     func(l *caseList) { l.add(attrs{"value": 3.0}, Exact, of(l.replicas+1, 3).shard()) },
		},
		{
			Name: "Iota", readsNoFloats: true,
			reference: one(func(c call) Array { return sequence(tensor.Int64, 0, c.Int("length")) }),
			cases: func(l *caseList) {
				l.add(attrs{"length": 0}, Exact)
				l.add(attrs{"length": 37}, Exact)
			},
		},
		{
			Name: "Const", readsNoFloats: true,
			reference: one(func(c call) Array { return From(c.Tensor("value")) }),
			cases:     func(l *caseList) { l.add(attrs{"value": sequence(tensor.Float32, 1, 1000).Tensor()}, Exact) },
		},
		{
			Name: "Assert", reference: noResults, HasEffect: true, readsNoFloats: true, NoGradientRule: true,
			cases: func(l *caseList) {
				allTrue := conditionOf(3)
				allTrue.Values = func(*rand.Rand, tensor.DType) uint64 { return 1 }
				l.add(attrs{"message": "all is well"}, Exact, allTrue)
			},
		},
		randomOp("RandomUniform", uniformOf, Exact),
		randomOp("RandomNormal", normalOf, Summed),
		{
			Name: "RandomAt", types: floats, ReadsRank: true, readsNoFloats: true,
			reference: one(func(c call) Array {
				first := int(c.in[0].Elements[3+c.replica])
				if c.Bool("normal") {
					return random(c, normalOf, first)
				}
				return random(c, uniformOf, first)
			}),
			cases: func(l *caseList) {
				keyAndOffsets := indicesOf(tensor.Uint64, 1<<30, 3+l.replicas)
				l.add(attrs{"normal": false}, Exact, keyAndOffsets, of(3, 7))
				l.add(attrs{"normal": true}, Summed, keyAndOffsets, of(3, 7))
			},
		},
	}
}

func randomOp(name string, draw distribution, accuracy Accuracy) *Op {
	return &Op{
		Name: name, types: floats, readsNoFloats: true,
		reference: one(func(c call) Array { return random(c, draw, listedOffset(c)) }),
		cases: func(l *caseList) {
			key := Operand{Shape: tensor.Shape{3}, DType: tensor.Uint64, Values: extreme}
			for _, offsets := range [][]int{{}, collective.Shift(l.replicas, 1)} {
				l.add(attrs{"offsets": offsets}, accuracy, key, of(3, 7))
			}
		},
	}
}

// holdsValue leaves out the integer types that would change the value.
func holdsValue(a attrs, dtype tensor.DType) bool {
	value := a.Float("value")
	return !dtype.IsInteger() || !math.IsInf(value, 0) && toFloat(dtype, FromFloat(dtype, value)) == value
}

func fill(dtype tensor.DType, shape tensor.Shape, value float64) Array {
	return Build(dtype, shape, func([]int) uint64 { return FromFloat(dtype, value) })
}

// sequence is the vector first, first+1 and so on.
func sequence(dtype tensor.DType, first, length int) Array {
	return Build(dtype, tensor.Shape{length}, func(index []int) uint64 { return FromFloat(dtype, float64(first+index[0])) })
}

func listedOffset(c call) int {
	if offsets := c.Ints("offsets"); len(offsets) > 0 {
		return offsets[c.replica]
	}
	return 0
}

// A distribution gives the value at a position in the sequence of a key.
type distribution func(dtype tensor.DType, key []uint64, position int) float64

func random(c call, draw distribution, first int) Array {
	like := c.in[1]
	return Build(like.DType, like.Shape, func(index []int) uint64 {
		return FromFloat(like.DType, draw(like.DType, c.in[0].Elements, first+like.offset(index)))
	})
}

func uniformOf(dtype tensor.DType, key []uint64, position int) float64 {
	if dtype == tensor.Float32 {
		return uniform(key, position, 24)
	}
	return uniform(key, position, 53)
}

func normalOf(_ tensor.DType, key []uint64, position int) float64 {
	pair := position - position%2
	radius, angle := math.Sqrt(-2*math.Log(1-uniform(key, pair, 53))), 2*math.Pi*uniform(key, pair+1, 53)
	if position == pair {
		return radius * math.Cos(angle)
	}
	return radius * math.Sin(angle)
}

// uniform takes the leading digits of one word of Philox4x64-10, whose key is the seed and the step, and whose
// counter is the number of the word's block and the stream.
func uniform(key []uint64, position, digits int) float64 {
	a, b, c, d := uint64(position/4), key[2], uint64(0), uint64(0)
	for round := range uint64(10) {
		highA, lowA := bits.Mul64(a, 0xD2E7470EE14C6C93)
		highC, lowC := bits.Mul64(c, 0xCA5A826395121157)
		a, b, c, d = highC^b^(key[0]+round*0x9E3779B97F4A7C15), lowC, highA^d^(key[1]+round*0xBB67AE8584CAA73B), lowA
	}
	return math.Ldexp(float64([]uint64{a, b, c, d}[position%4]>>(64-digits)), -digits)
}
