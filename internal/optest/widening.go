package optest

import "github.com/lockstep/lockstep/tensor"

func wideningOps() []*Op {
	weight := func(dtype tensor.DType, shape ...int) Operand {
		return Operand{Shape: shape, DType: dtype, Values: ordinary}
	}
	plain, transposed := attrs{"transpose_b": false}, attrs{"transpose_b": true}
	return []*Op{{
		Name: "WideningMatMul", types: func(_ attrs, dtype tensor.DType) bool { return dtype == tensor.Float32 },
		reference: one(func(c call) Array {
			return matMul(call{attrs: c.attrs, in: []Array{c.in[0], cast(c.in[1], tensor.Float32)}})
		}),
		cases: func(l *caseList) {
			l.add(plain, Summed, of(0, 3), weight(tensor.BFloat16, 3, 2))
			l.add(plain, Summed, of(2, 0), weight(tensor.BFloat16, 0, 3))
			l.add(plain, Summed, of(2, 3, 5), weight(tensor.Float16, 5, 35))
			l.add(transposed, Summed, spikesOf(7, 3), weight(tensor.BFloat16, 9, 3))
		},
		extremes: func(l *extremeList) {
			l.add(transposed, positives(1, l.terms), indicesOf(tensor.BFloat16, 3, 2, l.terms))
		},
		GradientsTestedElsewhere: true,
	}}
}
