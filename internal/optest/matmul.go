package optest

import (
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func matMulOps() []*Op {
	return []*Op{{
		Name: "MatMul", types: numbers, reference: one(matMul),
		cases: func(l *caseList) {
			for _, transposed := range [][2]bool{{false, false}, {false, true}, {true, false}, {true, true}} {
				product := func(a, b Operand) {
					for i, shape := range []tensor.Shape{a.Shape, b.Shape} {
						if transposed[i] {
							slices.Reverse(shape[len(shape)-2:])
						}
					}
					l.add(transposing(transposed[0], transposed[1]), Summed, a, b)
				}
				product(of(1, 1), of(1, 1))
				product(of(0, 3), of(3, 2))
				product(of(2, 0), of(0, 3))
				product(of(13, 5), of(5, 35))
				product(of(2, 263), of(263, 3))
				product(spikesOf(7, 3), spikesOf(3, 9))
				product(of(2, 1, 2, 3), of(3, 3, 4))
				product(of(2, 4, 3), of(3, 2))
			}
		},
		extremes: func(l *extremeList) {
			n := l.terms
			l.add(transposing(false, false), positives(1, n), positives(n, 2))
			l.add(transposing(true, false), positives(n, 2), positives(n, 1))
			l.add(transposing(false, true), positives(2, 1, n/2), positives(2, 1, n/2))
			l.add(transposing(true, true), positives(n, 1), positives(1, n))
		},
		Gradients: []Gradient{
			{Of: func(s scope, x, w handle) handle { return ops.MatMul(s, x, ops.Transpose(s, w)) }},
			{Label: "a", Of: func(s scope, x, w handle) handle { return ops.MatMul(s, w, x, ops.TransposeA) }},
			{Label: "b", Of: func(s scope, x, w handle) handle { return ops.MatMul(s, ops.Reshape(s, x, -1, 3), w, ops.TransposeB) }},
			{Label: "a b", Of: func(s scope, x, w handle) handle {
				return ops.MatMul(s, x, ops.Transpose(s, w), ops.TransposeA, ops.TransposeB)
			}},
		},
	}}
}

func transposing(a, b bool) attrs { return attrs{"transpose_a": a, "transpose_b": b} }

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
