package optest

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func reductionOps() []*Op {
	return []*Op{
		{
			Name: "Sum", types: numbers, reference: overAxes(add, 0), cases: casesOverAxes,
			extremes: func(l *extremeList) {
				l.add(attrs{"axes": []int{0}}, positives(l.terms, 2))
				l.add(attrs{"axes": []int{1}}, positives(2, l.terms))
				l.add(attrs{"axes": []int{0, 2}}, positives(l.terms/2, 2, 2))
			},
			Gradients: gradientOf(func(s scope, x, _ handle) handle { return ops.Sum(s, x, 0, -1) }),
		},
		{
			Name: "Max", types: numbers, reference: overAxes(maximum, math.Inf(-1)), cases: casesOverAxes,
			extremes:  func(l *extremeList) { l.add(attrs{"axes": []int{0}}, signed(l.terms)) },
			Gradients: gradientOf(func(s scope, x, w handle) handle { return ops.Add(s, ops.Max(s, x, 1), ops.Max(s, w)) }),
		},
		{
			Name: "Min", types: numbers, reference: overAxes(minimum, math.Inf(1)), cases: casesOverAxes,
			extremes:  func(l *extremeList) { l.add(attrs{"axes": []int{0}}, signed(l.terms)) },
			Gradients: gradientOf(func(s scope, x, _ handle) handle { return ops.Min(s, x, -1) }),
		},
		{
			Name: "Prod", types: numbers, reference: overAxes(mul, 1),
			cases: func(l *caseList) {
				l.add(attrs{"axes": []int{0, -1}}, Summed, spikesOf(2, 9, 3))
				l.add(attrs{"axes": []int{}}, Summed, of(0, 2))
			},
			extremes:  func(l *extremeList) { l.add(attrs{"axes": []int{1}}, signed(l.few, 2)) },
			Gradients: gradientOf(func(s scope, x, w handle) handle { return ops.Add(s, ops.Prod(s, x, 0), ops.Prod(s, w)) }),
		},
		{Name: "Count", types: floats, reference: one(count), cases: casesOverAxes, readsNoFloats: true},
		{
			Name: "AllFinite", types: floats, reference: one(allFinite), NoGradientRule: true,
			cases: func(l *caseList) {
				l.add(nil, Exact, of(3, 23), of(0), of())
				l.add(nil, Exact, of(2), spikesOf(67))
			},
			extremes: func(l *extremeList) { l.add(nil, signed(l.elements)) },
		},
		{
			Name: "BlockSquares", types: floats, reference: one(blockSquares),
			cases: func(l *caseList) {
				l.add(attrs{"length": 7}, Summed, of(3, 23), within(2, 3))
				l.add(attrs{"length": 5}, Summed, of(10), within(2, 3))
				l.add(attrs{"length": 5}, Summed, of(0), within(2, 3))
			},
			extremes: func(l *extremeList) { l.add(attrs{"length": l.terms}, within(0, 1, l.terms+3), within(2, 3)) },
			Gradients: gradientOf(func(s scope, _, w handle) handle {
				return ops.Apply(s, "BlockSquares", attrs{"length": 4}, w, positive(s, ops.Sum(s, w)))
			}),
		},
		{
			Name: "SumLike", types: numbers,
			reference: one(func(c call) Array { return reduce(c.in[0], c.in[1].Shape, add, 0) }),
			cases: func(l *caseList) {
				l.add(nil, Summed, spikesOf(2, 3, 5), of(3, 1))
				l.add(nil, Summed, of(0, 5), of(5))
				l.add(nil, Summed, of(2, 5), of(2, 5))
			},
			extremes:  func(l *extremeList) { l.add(nil, positives(l.terms, 2), positives(2)) },
			Gradients: gradientOf(ops.SumLike),
		},
		{
			Name: "ArgMax", types: numbers, reference: one(argMax), NoGradientRule: true,
			cases: func(l *caseList) {
				for _, x := range []Operand{of(7, 37), extremesOf(9, 11), of(1, 1)} {
					l.add(attrs{"axis": 0}, Exact, x)
					l.add(attrs{"axis": -1}, Exact, x)
				}
				l.add(attrs{"axis": -1}, Exact, of(0, 3))
			},
			extremes: func(l *extremeList) { l.add(attrs{"axis": 0}, signed(l.terms)) },
		},
	}
}

func casesOverAxes(l *caseList) {
	for _, axes := range [][]int{{}, {0}, {-1}, {0, 2}} {
		l.add(attrs{"axes": axes}, Summed, of(3, 5, 7))
		l.add(attrs{"axes": axes}, Summed, of(0, 2, 3))
	}
	l.add(attrs{"axes": []int{}}, Summed, of())
	l.add(attrs{"axes": []int{0}}, Summed, spikesOf(4, 37))
	l.add(attrs{"axes": []int{1}}, Summed, spikesOf(23, 9))
	l.add(attrs{"axes": []int{1}}, Summed, of(2, 1031))
}

func overAxes(op operator, identity float64) reference {
	return one(func(c call) Array {
		kept, dropped := reducedShapes(c)
		return reshape(reduce(c.in[0], kept, op, identity), dropped)
	})
}

func count(c call) Array {
	kept, _ := reducedShapes(c)
	n := 1
	for axis, length := range c.in[0].Shape {
		if kept[axis] != length {
			n *= length
		}
	}
	return fill(c.in[0].DType, nil, float64(n))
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

func blockSquares(c call) Array {
	x, length := c.in[0], c.Int("length")
	return buildFloats(Array{DType: x.DType, Shape: tensor.Shape{(len(x.Elements) + length - 1) / length}}, func(index []int) (sum float64) {
		for i := index[0] * length; i < min((index[0]+1)*length, len(x.Elements)); i++ {
			sum += math.Pow(x.Float(i)/c.in[1].Float(0), 2)
		}
		return sum
	})
}
