package main

import (
	"math"
	"slices"
	"strings"
)

// An opcode is an operation on every lane of some vectors.
type opcode int

const (
	operand opcode = iota
	constant
	add
	sub
	mul
	div
	fusedMulAdd // a·b + c, rounded once
	larger      // of a and b, and a if they are equal or either is NaN
	smaller
	sqrt
	and
	or
	xor
	less // the comparisons give masks, which only pick takes
	lessEqual
	equal
	pick
	toInt // to the nearest, ties to even
	toFloat
	addInt
	subInt
	halveInt     // rounding down
	toExponent   // shifts an integer to where a float32 has its exponent
	fromExponent // shifts it back, with its sign
	spreadSign   // copies the sign to every bit
)

// A term is a node of a formula. Each instruction set has its own way to compute one.
type term struct {
	op    opcode
	in    []*term
	value float64 // of a constant
	index int     // of an operand
	uses  int     // by other terms
	depth int     // the steps of the longest way to it
}

func (op opcode) of(in ...*term) *term {
	t := &term{op: op, in: in}
	for _, taken := range in {
		taken.uses++
		t.depth = max(t.depth, taken.depth+1)
	}
	return t
}

// disposable reports whether the one term that takes this one may overwrite it.
func (t *term) disposable() bool { return t.uses == 1 && t.op != constant && t.op != operand }

func number(value float64) *term { return &term{op: constant, value: value} }

// integer is a constant for 32-bit lanes, whose bits must not be those of a NaN.
func integer(value uint32) *term { return number(float64(math.Float32frombits(value))) }

func (t *term) bits(p precision) uint64 {
	return choose(p, uint64(math.Float32bits(float32(t.value))), math.Float64bits(t.value))
}

// A formula is the body of an elementwise loop. It gives the bits of the plain Go loop for the same op.
type formula struct {
	op         string
	operands   int
	singleOnly bool
	integer    bool
	compute    func(x []*term) *term
}

func (f formula) name(p precision) string {
	return strings.ToLower(f.op[:1]) + f.op[1:] + f.types(p)[0]
}

func (f formula) types(p precision) []string {
	if f.integer {
		return choose(p, []string{"Int32", "Uint32"}, []string{"Int64", "Uint64"})
	}
	return []string{p.name}
}

// steps lists the formula's terms, each after those that it takes. The deepest of those come first, so that fewer wait in registers.
func (f formula) steps() (steps []*term) {
	seen := map[*term]bool{}
	var visit func(*term)
	visit = func(t *term) {
		if seen[t] {
			return
		}
		seen[t] = true
		for _, in := range slices.SortedStableFunc(slices.Values(t.in), func(a, b *term) int { return b.depth - a.depth }) {
			visit(in)
		}
		steps = append(steps, t)
	}
	visit(f.compute([]*term{{index: 0}, {index: 1}, {index: 2}, {index: 3}}))
	return steps
}

func formulas(p precision) []formula {
	plain := func(name string, operands int, op opcode) formula {
		return formula{op: name, operands: operands, integer: op == addInt, compute: func(x []*term) *term { return op.of(x[:operands]...) }}
	}
	unary := func(name string, singleOnly bool, f func(*term) *term) formula {
		return formula{op: name, operands: 1, singleOnly: singleOnly, compute: func(x []*term) *term { return f(x[0]) }}
	}
	all := []formula{
		plain("Add", 2, add), plain("Sub", 2, sub), plain("Mul", 2, mul), plain("Div", 2, div), plain("Sqrt", 1, sqrt), plain("Add", 2, addInt),
		{op: "Maximum", operands: 2, compute: func(x []*term) *term { return extreme(x[0], x[1], x[1], x[0], and) }},
		{op: "Minimum", operands: 2, compute: func(x []*term) *term { return extreme(x[0], x[1], x[0], x[1], or) }},
		{op: "MulAdd", operands: 3, compute: func(x []*term) *term { return add.of(mul.of(x[0], x[1]), x[2]) }},
		{op: "throughSigmoid", operands: 3, compute: throughSigmoid}, {op: "throughTanh", operands: 3, compute: throughTanh},
		{op: "ReluGradient", operands: 2, compute: func(x []*term) *term { return zeroWhere(lessEqual, x[1], 0, x[0]) }},
		unary("Neg", false, neg), unary("Abs", false, abs),
		unary("Relu", false, func(x *term) *term { return zeroWhere(less, x, 0, x) }),
		unary("Relu6", false, func(x *term) *term { return zeroWhere(less, x, 0, atMost(x, 6)) }),
		{op: "Relu6Gradient", operands: 2, compute: func(x []*term) *term {
			return zeroWhere(lessEqual, x[1], 0, pick.of(lessEqual.of(number(6), x[1]), number(0), x[0]))
		}},
		unary("FlushDenormals", false, func(x *term) *term { return flushDenormals(p, x) }),
		unary("Exp", true, exp), unary("Sigmoid", true, sigmoid), unary("Tanh", true, tanh), unary("Erf", true, erf),
		unary("Log", true, logarithm), unary("Softplus", true, softplus),
		{op: "boxMuller", operands: 2, singleOnly: true, compute: func(x []*term) *term { return normal(x[0], x[1]) }},
	}
	all = slices.Concat(all, mathFormulas(p), activationFormulas())
	return slices.DeleteFunc(all, func(f formula) bool { return f.singleOnly && p != single })
}

func signOf(x *term) *term { return and.of(x, number(math.Copysign(0, -1))) }
func neg(x *term) *term    { return xor.of(x, number(math.Copysign(0, -1))) }
func abs(x *term) *term    { return xor.of(x, signOf(x)) }

func zeroWhere(compare opcode, x *term, bound float64, otherwise *term) *term {
	return pick.of(compare.of(x, number(bound)), number(0), otherwise)
}

func flushDenormals(p precision, x *term) *term {
	return zeroWhere(less, abs(x), choose(p, 0x1p-126, 0x1p-1022), x)
}

// extreme follows Go's max and min: merging equal values settles the sign of zero, and a sum hands on a NaN.
func extreme(a, b, ifLess, ifGreater *term, merge opcode) *term {
	return pick.of(less.of(a, b), ifLess, pick.of(less.of(b, a), ifGreater, pick.of(equal.of(a, b), merge.of(a, b), add.of(a, b))))
}

func throughSigmoid(x []*term) *term {
	return mul.of(mul.of(x[0], x[1]), mul.of(x[2], sub.of(number(1), x[2])))
}
func throughTanh(x []*term) *term {
	return mul.of(mul.of(x[0], x[1]), sub.of(number(1), mul.of(x[2], x[2])))
}

func atMost(x *term, bound float64) *term  { return smaller.of(x, number(bound)) }
func atLeast(x *term, bound float64) *term { return larger.of(x, number(bound)) }

func polynomial(x *term, coefficients ...float64) *term {
	sum := number(coefficients[0])
	for _, coefficient := range coefficients[1:] {
		sum = add.of(mul.of(sum, x), number(coefficient))
	}
	return sum
}

// The rest take the steps of their namesakes in kernel/functions.go and kernel/random.go, which explain them.

const (
	ln2High = 355.0 / 512
	ln2Low  = math.Ln2 - ln2High
)

func exp(x *term) *term {
	r := atMost(atLeast(x, -104), 89)
	n := toInt.of(mul.of(r, number(math.Log2E)))
	whole, half := toFloat.of(n), halveInt.of(n)
	r = sub.of(sub.of(r, mul.of(whole, number(ln2High))), mul.of(whole, number(ln2Low)))
	series := polynomial(r, 1.0/5040, 1.0/720, 1.0/120, 1.0/24, 1.0/6, 1.0/2, 1, 1)
	for _, exponent := range []*term{half, subInt.of(n, half)} {
		series = mul.of(series, addInt.of(toExponent.of(exponent), number(1)))
	}
	return series
}

func logarithm(x *term) *term {
	denormal := less.of(x, number(0x1p-126))
	scaled := pick.of(denormal, mul.of(x, number(0x1p23)), x)
	result := logOfScaled(scaled, pick.of(denormal, number(23), number(0)))
	result = pick.of(less.of(x, number(math.Inf(1))), result, x)
	result = pick.of(less.of(x, number(0)), number(math.NaN()), result)
	return pick.of(equal.of(x, number(0)), number(math.Inf(-1)), result)
}

// logOfScaled takes nil for a scale of 0.
func logOfScaled(x, scale *term) *term {
	n := fromExponent.of(subInt.of(x, number(math.Sqrt2/2)))
	f := sub.of(subInt.of(x, toExponent.of(n)), number(1))
	s := div.of(f, add.of(f, number(2)))
	square := mul.of(s, s)
	tail := mul.of(square, polynomial(square, 2.0/9, 2.0/7, 2.0/5, 2.0/3))
	whole := toFloat.of(n)
	if scale != nil {
		whole = sub.of(whole, scale)
	}
	small := sub.of(mul.of(whole, number(ln2Low)), mul.of(s, sub.of(f, tail)))
	return add.of(add.of(mul.of(whole, number(ln2High)), f), small)
}

func logOfSum(a, b *term) *term {
	sum := add.of(a, b)
	lost := sub.of(b, sub.of(sum, a))
	return add.of(div.of(lost, sum), logOfScaled(sum, nil))
}

func softplus(x *term) *term {
	return add.of(logOfSum(number(1), exp(neg(abs(x)))), zeroWhere(less, x, 0, x))
}

func sigmoid(x *term) *term {
	e, one := exp(neg(abs(x))), number(1)
	return div.of(pick.of(less.of(x, number(0)), e, one), add.of(one, e))
}

func tanh(x *term) *term {
	a, square := abs(x), mul.of(x, x)
	far := sub.of(number(1), div.of(number(2), add.of(exp(add.of(a, a)), number(1))))
	near := add.of(a, mul.of(a, mul.of(square, polynomial(square, -0.005704911, 0.020639023, -0.053739697, 0.13331442, -0.3333328))))
	return or.of(pick.of(less.of(a, number(0.625)), near, far), signOf(x))
}

func erf(x *term) *term {
	a := abs(x)
	far := sub.of(number(1), exp(polynomial(sub.of(atMost(a, 4), number(1)),
		-2.1686761e-05, 0.00028952793, -0.0020119664, 0.010046452, -0.04156348, -0.8431071, -2.6389675, -1.8496056)))
	near := add.of(a, mul.of(a, polynomial(mul.of(a, a),
		7.8537734e-05, -0.00080101687, 0.005188325, -0.026853811, 0.112835854, -0.37612626, 0.12837917)))
	return or.of(pick.of(less.of(a, number(1)), near, far), signOf(x))
}

func normal(distance, angle *term) *term {
	step := mul.of(distance, number(-0x1p-53))
	end := pick.of(less.of(number(0), step), number(0), number(1))
	radius := sqrt.of(mul.of(logOfSum(end, step), number(-2)))
	return mul.of(radius, cosOfTurn(angle))
}

func cosOfTurn(angle *term) *term {
	const quarterTurn = 1 << 30
	magnitude := xor.of(angle, spreadSign.of(angle))
	x := mul.of(toFloat.of(subInt.of(integer(quarterTurn), magnitude)), number(math.Pi/2/quarterTurn))
	square := mul.of(x, x)
	series := polynomial(square, 1.0/6227020800, -1.0/39916800, 1.0/362880, -1.0/5040, 1.0/120, -1.0/6)
	return add.of(x, mul.of(x, mul.of(square, series)))
}
