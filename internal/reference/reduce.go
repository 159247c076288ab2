package reference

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
			return floats(c.in[0], func(index []int) float64 { return math.Exp(logSoftmax(c.in[0], index)) })
		}),
		"LogSoftmax": one(func(c call) Array {
			return floats(c.in[0], func(index []int) float64 { return logSoftmax(c.in[0], index) })
		}),
		"CrossEntropy": one(func(c call) Array {
			return floats(Array{DType: c.in[0].DType, Shape: c.in[1].Shape}, func(index []int) float64 {
				return -logSoftmaxOrLimit(c.in[0], append(index, int(c.in[1].at(index...))))
			})
		}),
		"CrossEntropyGradient": one(func(c call) Array {
			return floats(c.in[1], func(index []int) float64 {
				row, class := index[:len(index)-1], index[len(index)-1]
				isLabel := fromBool(c.in[2].at(row...) == uint64(class))
				return (math.Exp(logSoftmaxOrLimit(c.in[1], index)) - float64(isLabel)) * c.in[0].floatAt(row...)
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

// logSoftmaxOrLimit gives all the probability to a logit of +∞, if every other is less.
func logSoftmaxOrLimit(logits Array, index []int) float64 {
	last := len(index) - 1
	first, classes := logits.offset(with(index, last, 0)), logits.Shape[last]
	infinite, less := 0, 0
	for class := range classes {
		infinite += int(fromBool(logits.Float(first+class) == math.Inf(1)))
		less += int(fromBool(logits.Float(first+class) < math.Inf(1)))
	}
	switch {
	case infinite != 1 || less != classes-1:
		return logSoftmax(logits, index)
	case math.IsInf(logits.floatAt(index...), 1):
		return 0
	}
	return math.Inf(-1)
}

func logSoftmax(logits Array, index []int) float64 {
	last := len(index) - 1
	first, classes := logits.offset(with(index, last, 0)), logits.Shape[last]
	largest, sum := math.Inf(-1), 0.0
	for class := range classes {
		largest = max(largest, logits.Float(first+class))
	}
	for class := range classes {
		sum += math.Exp(logits.Float(first+class) - largest)
	}
	return logits.floatAt(index...) - largest - math.Log(sum)
}
