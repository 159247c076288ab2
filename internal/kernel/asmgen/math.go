package main

import "math"

// mathFormulas take the steps of their namesakes in kernel/math.go, which explain them.
func mathFormulas(p precision) []formula {
	unary := func(name string, f func(*term) *term) formula {
		return formula{op: name, operands: 1, compute: func(x []*term) *term { return f(x[0]) }}
	}
	all := []formula{
		unary("Rsqrt", func(x *term) *term { return div.of(number(1), sqrt.of(x)) }),
		unary("Sign", func(x *term) *term {
			return pick.of(less.of(number(0), abs(x)), or.of(number(1), signOf(x)), number(0))
		}),
		unary("Round", func(x *term) *term { return or.of(nearest(abs(x), p), signOf(x)) }),
		unary("Trunc", func(x *term) *term { return or.of(floor(abs(x), p), signOf(x)) }),
		unary("Floor", func(x *term) *term { return floor(x, p) }),
		unary("Ceil", func(x *term) *term { return neg(floor(neg(x), p)) }),
		{op: "Clip", operands: 3, compute: func(x []*term) *term {
			raised := extreme(x[0], x[1], x[1], x[0], and)
			return extreme(raised, x[2], raised, x[2], or)
		}},
	}
	if p == double {
		return all
	}
	return append(all,
		unary("Log1p", log1p), unary("Expm1", expm1),
		unary("nearSin", func(x *term) *term { return xor.of(sinTurned(x, 0), signOf(x)) }),
		unary("nearCos", func(x *term) *term { return sinTurned(x, 1) }))
}

// nearest rounds a magnitude to a whole number, by way of a sum that has no bits left for a fraction.
func nearest(a *term, p precision) *term {
	large := number(choose(p, 0x1p23, 0x1p52))
	return pick.of(less.of(a, large), sub.of(add.of(a, large), large), a)
}

func floor(x *term, p precision) *term {
	rounded := or.of(nearest(abs(x), p), signOf(x))
	return pick.of(less.of(x, rounded), sub.of(rounded, number(1)), rounded)
}

func log1p(x *term) *term {
	finite := or.of(logOfSum(number(1), x), signOf(x)) // for the sign of a zero
	within := pick.of(less.of(x, number(math.Inf(1))), finite, x)
	outside := pick.of(equal.of(x, number(-1)), number(math.Inf(-1)), number(math.NaN()))
	return pick.of(less.of(number(-1), x), within, outside)
}

func expm1(x *term) *term {
	lowest := number(-20)
	r := atMost(larger.of(x, lowest), 89)
	n := toInt.of(mul.of(r, number(math.Log2E)))
	whole := toFloat.of(n)
	r = sub.of(sub.of(r, mul.of(whole, number(ln2High))), mul.of(whole, number(ln2Low)))
	excess := add.of(r, mul.of(mul.of(r, r), polynomial(r, 1.0/40320, 1.0/5040, 1.0/720, 1.0/120, 1.0/24, 1.0/6, 1.0/2)))
	half := addInt.of(toExponent.of(n), number(0.5))
	result := add.of(mul.of(half, excess), sub.of(half, number(0.5)))
	return pick.of(less.of(abs(x), number(0x1p-25)), x, add.of(result, result))
}

func sinTurned(x *term, quarters uint32) *term {
	x = atMost(abs(x), 25000)
	n := toInt.of(mul.of(x, number(2/math.Pi)))
	whole := toFloat.of(n)
	for _, part := range []float64{0x324p-9, 0x3f6p-21, 0x2a2p-31, 0x216p-43, math.Pi/2 - 0x324p-9 - 0x3f6p-21 - 0x2a2p-31 - 0x216p-43} {
		x = sub.of(x, mul.of(whole, number(part)))
	}
	if quarters > 0 {
		n = addInt.of(n, integer(quarters))
	}
	square := mul.of(x, x)
	sine := add.of(x, mul.of(x, mul.of(square, polynomial(square, 1.0/362880, -1.0/5040, 1.0/120, -1.0/6))))
	cosine := polynomial(square, -1.0/3628800, 1.0/40320, -1.0/720, 1.0/24, -1.0/2, 1)
	clearAt := func(bit uint32) *term { return equal.of(toFloat.of(and.of(n, integer(bit))), number(0)) }
	result := pick.of(clearAt(1), sine, cosine)
	return pick.of(clearAt(2), result, neg(result))
}
