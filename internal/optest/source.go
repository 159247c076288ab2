package optest

import (
	"math"
	"math/bits"

	"github.com/lockstep/lockstep/tensor"
)

func sources() map[string]definition {
	return map[string]definition{
		"Fill":        one(func(c call) Array { return fill(c.DType("dtype"), c.Ints("shape"), c.Float("value")) }),
		"FillLike":    one(func(c call) Array { return fill(c.in[0].DType, c.in[0].Shape, c.Float("value")) }),
		"DeviceIndex": one(func(c call) Array { return fill(tensor.Int32, nil, float64(c.replica)) }),
		"Const":       one(func(c call) Array { return From(c.Tensor("value")) }),
		"Iota": one(func(c call) Array {
			return Build(tensor.Int64, tensor.Shape{c.Int("length")}, func(index []int) uint64 { return uint64(index[0]) })
		}),
		"RandomUniform": one(func(c call) Array { return random(c, uniformOf, listedOffset(c)) }),
		"RandomNormal":  one(func(c call) Array { return random(c, normalOf, listedOffset(c)) }),
		"RandomAt": one(func(c call) Array {
			first := int(c.in[0].Elements[3+c.replica])
			if c.Bool("normal") {
				return random(c, normalOf, first)
			}
			return random(c, uniformOf, first)
		}),
	}
}

func fill(dtype tensor.DType, shape tensor.Shape, value float64) Array {
	return Build(dtype, shape, func([]int) uint64 { return FromFloat(dtype, value) })
}

func listedOffset(c call) int {
	if offsets := c.Ints("offsets"); len(offsets) > 0 {
		return offsets[c.replica]
	}
	return 0
}

func random(c call, draw func(dtype tensor.DType, key []uint64, position int) float64, first int) Array {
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
