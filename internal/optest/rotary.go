package optest

import (
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func rotaryOps() []*Op {
	return []*Op{{
		Name: "Rotate", types: floats,
		reference: one(func(c call) Array {
			x, last := c.in[0], len(c.in[0].Shape)-1
			half := x.Shape[last] / 2
			return buildFloats(x, func(index []int) float64 {
				partner := x.floatAt(with(index, last, (index[last]+half)%(2*half))...)
				if index[last] < half {
					partner = -partner
				}
				return x.floatAt(index...)*c.in[1].floatAt(index...) + partner*c.in[2].floatAt(index...)
			})
		}),
		cases: func(l *caseList) {
			l.add(nil, Summed, of(2), of(1), of(1))
			l.add(nil, Summed, of(0, 4), of(2), of(2))
			l.add(nil, Summed, of(2, 5, 3, 22), of(5, 1, 11), of(5, 1, 11))
			l.add(nil, Summed, of(2, 3, 6), of(2, 3, 3), of(2, 3, 3))
		},
		extremes: func(l *extremeList) {
			l.add(nil, signed(l.few, 6), indicesOf(tensor.Float32, 2, l.few, 3), indicesOf(tensor.Float32, 1, l.few, 3))
		},
		Gradients: gradientOf(func(s scope, x, w handle) handle {
			return ops.Rotate(s, ops.Concat(s, 2, x, ops.Mul(s, x, x)), w, ops.Mul(s, w, w))
		}),
	}}
}
