package optest

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

func reductions() map[string]definition {
	over := func(op operator, identity float64) definition {
		return one(func(c call) Array {
			kept, dropped := reducedShapes(c)
			return reshape(reduce(c.in[0], kept, op, identity), dropped)
		})
	}
	return map[string]definition{
		"Sum": over(add, 0), "Max": over(maximum, math.Inf(-1)), "Min": over(minimum, math.Inf(1)),
		"SumLike": one(func(c call) Array { return reduce(c.in[0], c.in[1].Shape, add, 0) }),
		"Count": one(func(c call) Array {
			kept, _ := reducedShapes(c)
			count := 1
			for axis, length := range c.in[0].Shape {
				if kept[axis] != length {
					count *= length
				}
			}
			return fill(c.in[0].DType, nil, float64(count))
		}),
		"ArgMax":    one(argMax),
		"AllFinite": one(allFinite),
		"MatMul":    one(matMul),
		"Softmax": one(func(c call) Array {
			logs := byRow(c.in[0], logSoftmax)
			return floats(c.in[0], func(index []int) float64 { return math.Exp(logs.floatAt(index...)) })
		}),
		"LogSoftmax": one(func(c call) Array { return cast(byRow(c.in[0], logSoftmax), c.in[0].DType) }),
		"CrossEntropy": one(func(c call) Array {
			logs := byRow(c.in[0], logSoftmaxOrLimit)
			return floats(Array{DType: c.in[0].DType, Shape: c.in[1].Shape}, func(index []int) float64 {
				return -logs.floatAt(append(index, int(c.in[1].at(index...)))...)
			})
		}),
		"CrossEntropyGradient": one(func(c call) Array {
			logs := byRow(c.in[1], logSoftmaxOrLimit)
			return floats(c.in[1], func(index []int) float64 {
				row, class := index[:len(index)-1], index[len(index)-1]
				isLabel := fromBool(c.in[2].at(row...) == uint64(class))
				return (math.Exp(logs.floatAt(index...)) - float64(isLabel)) * c.in[0].floatAt(row...)
			})
		}),
	}
}

// floats is Build for an array of like's type and shape, computed in float64.
func floats(like Array, element func(index []int) float64) Array {
	return Build(like.DType, like.Shape, func(index []int) uint64 { return FromFloat(like.DType, element(index)) })
}

// wide is the type in which sums are formed.
func wide(dtype tensor.DType) tensor.DType {
	if dtype.IsFloat() {
		return tensor.Float64
	}
	return dtype
}

// reducedShapes gives the result's shape with the reduced axes as 1, and without them.
func reducedShapes(c call) (kept, dropped tensor.Shape) {
	for axis, length := range c.in[0].Shape {
		if axes := c.Ints("axes"); len(axes) == 0 || names(axes, axis, len(c.in[0].Shape)) {
			kept = append(kept, 1)
		} else {
			kept, dropped = append(kept, length), append(dropped, length)
		}
	}
	return kept, dropped
}

// reduce combines the elements of a that each element of the given shape would broadcast to.
func reduce(a Array, shape tensor.Shape, op operator, identity float64) Array {
	result := fill(wide(a.DType), shape, identity)
	Build(a.DType, a.Shape, func(index []int) uint64 {
		total := &result.Elements[result.offset(index)]
		*total = op(result.DType, *total, a.at(index...))
		return 0
	})
	return cast(result, a.DType)
}

func argMax(c call) Array {
	a, axis := c.in[0], c.axis()
	return Build(tensor.Int64, with(a.Shape, axis), func(index []int) uint64 {
		return firstLargest(a.DType, a.Shape[axis], func(i int) uint64 { return a.at(slices.Concat(index[:axis], []int{i}, index[axis:])...) })
	})
}

func firstLargest(dtype tensor.DType, count int, at func(int) uint64) uint64 {
	best := 0
	for i := range count {
		if !isNaN(dtype, at(best)) && (isNaN(dtype, at(i)) || less(dtype, at(best), at(i))) {
			best = i
		}
	}
	return uint64(best)
}

func allFinite(c call) Array {
	for _, a := range c.in {
		for i := range a.Elements {
			if x := a.Float(i); math.IsNaN(x) || math.IsInf(x, 0) {
				return fill(tensor.Bool, nil, 0)
			}
		}
	}
	return fill(tensor.Bool, nil, 1)
}

func matMul(c call) Array {
	factor := func(a Array, transposed bool) Array {
		order := make([]int, len(a.Shape))
		for axis := range order {
			order[axis] = axis
		}
		if transposed {
			slices.Reverse(order[len(order)-2:])
		}
		return transpose(call{attrs: attrs{"order": order}, in: []Array{a}})
	}
	a, b := factor(c.in[0], c.Bool("transpose_a")), factor(c.in[1], c.Bool("transpose_b"))
	dtype, depth := wide(a.DType), a.Shape[len(a.Shape)-1]
	shape := broadcastShape(with(a.Shape, len(a.Shape)-1, 1), with(b.Shape, len(b.Shape)-2, 1))
	return cast(Build(dtype, shape, func(index []int) (sum uint64) {
		inA, inB := slices.Clone(index), slices.Clone(index)
		for k := range depth {
			inA[len(index)-1], inB[len(index)-2] = k, k
			sum = add(dtype, sum, mul(dtype, a.at(inA...), b.at(inB...)))
		}
		return sum
	}), a.DType)
}

// byRow returns a as float64, with each row along its last axis changed by f.
func byRow(a Array, f func(row []float64)) Array {
	result, row := Array{DType: tensor.Float64, Shape: a.Shape}, make([]float64, a.Shape[len(a.Shape)-1])
	for len(result.Elements) < len(a.Elements) {
		for i := range row {
			row[i] = a.Float(len(result.Elements) + i)
		}
		f(row)
		for _, x := range row {
			result.Elements = append(result.Elements, math.Float64bits(x))
		}
	}
	return result
}

func logSoftmax(row []float64) {
	largest, sum := slices.Max(row), 0.0
	for _, x := range row {
		sum += math.Exp(x - largest)
	}
	for i, x := range row {
		row[i] = x - largest - math.Log(sum)
	}
}

// logSoftmaxOrLimit gives all the probability to a logit of +∞, if every other is less.
func logSoftmaxOrLimit(row []float64) {
	notLess := slices.DeleteFunc(slices.Clone(row), func(x float64) bool { return x < math.Inf(1) })
	if slices.Equal(notLess, []float64{math.Inf(1)}) {
		certain := slices.Index(row, math.Inf(1))
		for i := range row {
			row[i] = math.Inf(-1)
		}
		row[certain] = 0
	}
	logSoftmax(row)
}
