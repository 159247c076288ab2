package main

import "math"

// These take the steps of their namesakes in kernel/activations.go and kernel/rows.go, which explain them.

func activationFormulas() (all []formula) {
	for _, g := range []gate{
		{"Silu", sigmoid, func(_, value *term) *term { return logisticDensity(value) }},
		{"GeluTanh", cubicGate, cubicDensity},
		{"Gelu", normalGate, normalDensity},
	} {
		all = append(all,
			formula{op: g.name, operands: 1, singleOnly: true, compute: g.activation},
			formula{op: g.name + "Gradient", operands: 2, singleOnly: true, compute: g.gradient})
	}
	return append(all,
		formula{op: "Leak", operands: 3, compute: func(x []*term) *term { return pick.of(less.of(number(0), x[1]), x[0], mul.of(x[0], x[2])) }},
		formula{op: "larger", operands: 2, compute: func(x []*term) *term { return pick.of(less.of(x[0], x[1]), x[1], x[0]) }},
		formula{op: "expBelow", operands: 2, singleOnly: true, compute: expBelow})
}

const (
	gateRange       = 800
	cubicGateLinear = 2 * math.Sqrt2 / math.SqrtPi
	cubicGateCubic  = cubicGateLinear * 0.044715
)

type gate struct {
	name    string
	value   func(x *term) *term
	density func(x, value *term) *term
}

func (g gate) activation(in []*term) *term {
	x := atLeast(in[0], -gateRange)
	return mul.of(x, g.value(atMost(x, gateRange)))
}

func (g gate) gradient(in []*term) *term {
	x := atMost(atLeast(in[1], -gateRange), gateRange)
	value := g.value(x)
	return mul.of(add.of(value, mul.of(x, g.density(x, value))), in[0])
}

func atLeast(x *term, bound float64) *term {
	limit := number(bound)
	return pick.of(less.of(x, limit), limit, x)
}

func logisticDensity(value *term) *term { return mul.of(value, sub.of(number(1), value)) }

func cubicGate(x *term) *term {
	return sigmoid(mul.of(x, polynomial(mul.of(x, x), cubicGateCubic, cubicGateLinear)))
}

func cubicDensity(x, value *term) *term {
	return mul.of(logisticDensity(value), polynomial(mul.of(x, x), 3*cubicGateCubic, cubicGateLinear))
}

func normalGate(x *term) *term { return polynomial(erf(mul.of(x, number(1/math.Sqrt2))), 0.5, 0.5) }

func normalDensity(x, _ *term) *term {
	return mul.of(exp(mul.of(mul.of(x, x), number(-0.5))), number(1/math.Sqrt2/math.SqrtPi))
}

func expBelow(in []*term) *term {
	const rounder = 0x1.8p23 + 127
	x := mul.of(sub.of(in[0], in[1]), number(math.Log2E))
	biased := add.of(x, number(rounder))
	r := sub.of(x, sub.of(biased, number(rounder)))
	power := mul.of(polynomial(r, 0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1), toExponent.of(biased))
	return pick.of(less.of(x, number(-100)), number(0), power)
}
