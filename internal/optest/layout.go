package optest

import (
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func layoutOps() []*Op {
	return []*Op{
		{
			Name:      "Reshape",
			reference: one(func(c call) Array { return reshape(c.in[0], c.Ints("shape")) }),
			cases: func(l *caseList) {
				l.add(attrs{"shape": []int{3, -1}}, Exact, extremesOf(2, 9))
				l.add(attrs{"shape": []int{}}, Exact, of(1, 1))
				l.add(attrs{"shape": []int{0, 5}}, Exact, of(3, 0))
			},
			extremes:  func(l *extremeList) { l.add(attrs{"shape": []int{1, l.few}}, signed(l.few)) },
			Gradients: gradientOf(func(s scope, x, _ handle) handle { return ops.ExpandDims(s, ops.Reshape(s, x, -1, 2), 1) }),
		},
		{
			Name:      "ReshapeLike",
			reference: one(func(c call) Array { return reshape(c.in[0], c.in[1].Shape) }),
			cases:     func(l *caseList) { l.add(nil, Exact, extremesOf(2, 9), conditionOf(6, 3)) },
			extremes:  func(l *extremeList) { l.add(nil, signed(l.few), signed(1, l.few)) },
		},
		{
			Name:      "ExpandDims",
			reference: one(expandDims),
			cases:     func(l *caseList) { l.add(attrs{"axes": []int{-1, 0}}, Exact, extremesOf(2, 9)) },
			extremes:  func(l *extremeList) { l.add(attrs{"axes": []int{0}}, signed(l.few)) },
		},
		{
			Name:      "Transpose",
			reference: one(transpose),
			cases: func(l *caseList) {
				l.add(attrs{"order": []int{1, 0}}, Exact, extremesOf(19, 37))
				l.add(attrs{"order": []int{2, 0, 3, 1}}, Exact, extremesOf(2, 3, 5, 4))
				l.add(attrs{"order": []int{1, 0, 2}}, Exact, extremesOf(2, 3, 5))
				l.add(attrs{"order": []int{1, 0}}, Exact, of(0, 2))
				l.add(attrs{"order": []int{}}, Exact, of())
			},
			extremes:  func(l *extremeList) { l.add(attrs{"order": []int{1, 0}}, signed(l.few, 17)) },
			Gradients: gradientOf(func(s scope, x, _ handle) handle { return ops.Transpose(s, x, 1, 2, 0) }),
		},
		{
			Name:      "BroadcastTo",
			reference: one(func(c call) Array { return broadcast(c.in[0], c.Ints("shape")) }),
			cases: func(l *caseList) {
				l.add(attrs{"shape": []int{2, 3, 5}}, Exact, extremesOf(3, 1))
				l.add(attrs{"shape": []int{0, 2}}, Exact, of(1, 2))
			},
			extremes:  func(l *extremeList) { l.add(attrs{"shape": []int{1, l.few}}, signed(l.few)) },
			Gradients: gradientOf(func(s scope, _, w handle) handle { return ops.BroadcastTo(s, ops.ExpandDims(s, w, 1), 4, 2, 5, 3) }),
		},
		{
			Name:      "BroadcastLike",
			reference: one(func(c call) Array { return broadcast(c.in[0], c.in[1].Shape) }),
			cases:     func(l *caseList) { l.add(nil, Exact, extremesOf(5), conditionOf(2, 5)) },
			extremes:  func(l *extremeList) { l.add(nil, signed(l.few), signed(1, l.few)) },
			Gradients: gradientOf(func(s scope, x, w handle) handle { return ops.BroadcastLike(s, w, x) }),
		},
	}
}

func reshape(a Array, shape tensor.Shape) Array {
	if free := slices.Index(shape, -1); free >= 0 {
		shape = with(shape, free, len(a.Elements)/-shape.Len())
	}
	return Array{a.DType, shape, a.Elements}
}

func broadcast(a Array, shape tensor.Shape) Array {
	return Build(a.DType, shape, func(index []int) uint64 { return a.at(index...) })
}

func expandDims(c call) Array {
	shape, rank := slices.Clone(c.in[0].Shape), len(c.in[0].Shape)+len(c.Ints("axes"))
	for axis := range rank {
		if names(c.Ints("axes"), axis, rank) {
			shape = slices.Insert(shape, axis, 1)
		}
	}
	return reshape(c.in[0], shape)
}

func names(axes []int, axis, rank int) bool {
	return slices.Contains(axes, axis) || slices.Contains(axes, axis-rank)
}

func transpose(c call) Array {
	a, order := c.in[0], c.Ints("order")
	shape, from := make(tensor.Shape, len(order)), make([]int, len(order))
	for i, axis := range order {
		shape[i] = a.Shape[axis]
	}
	return Build(a.DType, shape, func(index []int) uint64 {
		for i, axis := range order {
			from[axis] = index[i]
		}
		return a.at(from...)
	})
}
