package main

import "math"

// These take the steps of their namesakes in kernel/activations.go and kernel/exponentials.go, which explain them.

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
		formula{op: "larger", operands: 2, compute: func(x []*term) *term { return larger.of(x[0], x[1]) }},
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
	return mul.of(x, g.value(x))
}

func (g gate) gradient(in []*term) *term {
	x := atMost(atLeast(in[1], -gateRange), gateRange)
	value := g.value(x)
	return mul.of(add.of(value, mul.of(x, g.density(x, value))), in[0])
}

func logisticDensity(value *term) *term { return mul.of(value, sub.of(number(1), value)) }

func cubicGate(x *term) *term {
	return sigmoid(mul.of(x, polynomial(mul.of(x, x), cubicGateCubic, cubicGateLinear)))
}

func cubicDensity(x, value *term) *term {
	return mul.of(logisticDensity(value), polynomial(mul.of(x, x), 3*cubicGateCubic, cubicGateLinear))
}

func normalGate(x *term) *term {
	tail := exp2Below(polynomial(atMost(abs(x), 12),
		-7.09386e-07, 1.49078505e-05, -7.5637414e-05, -0.00038699072, 0.0073626735, -0.052679677, -0.4591574, -1.1511097, -1))
	return pick.of(less.of(x, number(0)), tail, sub.of(number(1), tail))
}

func normalDensity(x, _ *term) *term {
	return mul.of(exp2Below(mul.of(mul.of(x, x), number(-math.Log2E/2))), number(1/math.Sqrt2/math.SqrtPi))
}

const (
	lowestPower = 100
	rounder     = 0x1.8p23 + lowestPower
	unbias      = 1 << (127 - lowestPower)
)

var fractionalPowers = []float64{
	0.0013264727 * unbias, 0.009671513 * unbias, 0.055507336 * unbias, 0.24022242 * unbias, 0.693147 * unbias, unbias,
}

func exp2Below(x *term) *term {
	x = atLeast(x, -lowestPower)
	shift := number(rounder)
	rounded := add.of(x, shift)
	return mul.of(polynomial(add.of(x, sub.of(shift, rounded)), fractionalPowers...), toExponent.of(rounded))
}

func expBelow(in []*term) *term {
	x, log2E, shift := atLeast(sub.of(in[0], in[1]), -lowestPower*math.Ln2), number(math.Log2E), number(rounder)
	rounded := fusedMulAdd.of(x, log2E, shift)
	fraction := fusedMulAdd.of(x, log2E, sub.of(shift, rounded))
	power := number(fractionalPowers[0])
	for _, coefficient := range fractionalPowers[1:] {
		power = fusedMulAdd.of(power, fraction, number(coefficient))
	}
	return mul.of(power, toExponent.of(rounded))
}
