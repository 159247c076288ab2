package optest

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func elementwiseOps() []*Op {
	return []*Op{
		unaryOp("Neg", numbers, neg, anyReal),
		unaryOp("Abs", numbers, abs, anyReal),
		unaryOp("Exp", floats, function(math.Exp), anyReal),
		unaryOp("Log", floats, function(math.Log), positive),
		unaryOp("Sqrt", floats, function(math.Sqrt), positive),
		unaryOp("Tanh", floats, function(math.Tanh), anyReal),
		unaryOp("Erf", floats, function(math.Erf), anyReal),
		unaryOp("Sigmoid", floats, function(logistic), anyReal),
		unaryOp("Softplus", floats, function(func(x float64) float64 { return max(x, math.Log1p(math.Exp(min(x, 700)))) }), anyReal),
		unaryOp("FlushDenormals", floats, flushDenormal, anyReal),
		unaryOp("Relu", numbers, relu, anyReal),
		unaryOp("Relu6", floats, function(func(x float64) float64 { return min(max(x, 0), 6) }), pastSix),
		unaryOp("Not", bools, func(_ tensor.DType, a, _ uint64) uint64 { return 1 - a }, noGradient),

		binaryOp("Add", numbers, add, anyReal, anyReal),
		binaryOp("Sub", numbers, sub, anyReal, anyReal),
		binaryOp("Mul", numbers, mul, anyReal, anyReal),
		withoutIntegerZero(binaryOp("Div", numbers, div, anyReal, positive)),
		binaryOp("Maximum", numbers, maximum, anyReal, anyReal),
		binaryOp("Minimum", numbers, minimum, anyReal, anyReal),
		binaryOp("ReluGradient", numbers, reluGradient, anyReal, anyReal),
		binaryOp("Relu6Gradient", floats, relu6Gradient, anyReal, pastSix),
		binaryOp("And", bools, func(_ tensor.DType, a, b uint64) uint64 { return a & b }, noGradient, noGradient),
		binaryOp("Or", bools, func(_ tensor.DType, a, b uint64) uint64 { return a | b }, noGradient, noGradient),

		comparisonOp("Equal", numbersAndBools, equal),
		comparisonOp("NotEqual", numbersAndBools, func(dtype tensor.DType, a, b uint64) bool { return !equal(dtype, a, b) }),
		comparisonOp("Less", numbers, less),
		comparisonOp("LessEqual", numbers, lessEqual),

		{
			Name: "MulAdd", types: numbers,
			reference: one(func(c call) Array {
				dtype := c.in[0].DType
				return each(dtype, c.in, func(x []uint64) uint64 { return add(dtype, mul(dtype, x[0], x[1]), x[2]) })
			}),
			cases: func(l *caseList) {
				l.add(nil, Summed, of(), of(3, 19), of(19))
				l.add(nil, Summed, spikesOf(67), spikesOf(67), spikesOf(67))
			},
			extremes:  func(l *extremeList) { l.add(nil, positives(l.elements), positives(l.elements), positives(l.elements)) },
			Gradients: gradientOf(func(s scope, x, w handle) handle { return ops.MulAdd(s, ops.Sum(s, w), x, ops.Slice(s, w, 1, 0, 1)) }),
		},
		{
			Name: "Where",
			reference: one(func(c call) Array {
				return each(c.in[1].DType, c.in, func(x []uint64) uint64 { return pick(x[0] != 0, x[1], x[2]) })
			}),
			cases: func(l *caseList) {
				l.add(nil, Exact, conditionOf(4, 1), extremesOf(19), extremesOf())
				l.add(nil, Exact, conditionOf(0), of(0), of(0))
			},
			extremes: func(l *extremeList) {
				l.add(nil, indicesOf(tensor.Bool, 2, l.elements), signed(l.elements), signed(l.elements))
			},
			Gradients: gradientOf(func(s scope, x, w handle) handle { return ops.Where(s, ops.Less(s, x, w), x, w) }),
		},
		{
			Name:      "Cast",
			reference: one(func(c call) Array { return cast(c.in[0], c.DType("dtype")) }),
			cases: func(l *caseList) {
				for to := tensor.Bool; to <= tensor.Float64; to++ {
					l.add(attrs{"dtype": to}, Exact, extremesOf(67))
					l.add(attrs{"dtype": to}, Exact, of(2, 5))
				}
			},
			extremes: func(l *extremeList) {
				for _, to := range []tensor.DType{tensor.Bool, tensor.Int32, tensor.Uint64, tensor.Float16, tensor.BFloat16, tensor.Float64} {
					l.add(attrs{"dtype": to}, signed(l.few))
				}
			},
			Gradients: gradientOf(func(s scope, x, _ handle) handle { return ops.Cast(s, x, tensor.Float64) }),
		},
	}
}

// unaryOp is the whole entry of an op of one operand. Its gradient is checked within the domain.
func unaryOp(name string, types typeSet, f operator, within domain) *Op {
	op := &Op{
		Name: name, types: types, reference: elementwise(f), Elementwise: true, readsNoFloats: !types(nil, tensor.Float32),
		Gradients: unaryGradient(name, within), NoGradientRule: within == nil,
		cases: func(l *caseList) {
			for _, x := range []Operand{of(), of(2, 0), of(3, 23), extremesOf(131)} {
				l.add(nil, Rounded, x)
			}
		},
	}
	if !op.readsNoFloats {
		op.extremes = func(l *extremeList) { l.add(nil, signed(l.elements)) }
	}
	return op
}

// binaryOp is the whole entry of an op of two operands, with a domain for each.
func binaryOp(name string, types typeSet, f operator, left, right domain) *Op {
	op := &Op{
		Name: name, types: types, reference: elementwise(f), Elementwise: true, readsNoFloats: !types(nil, tensor.Float32),
		Gradients: binaryGradient(name, left, right), NoGradientRule: left == nil,
		cases: func(l *caseList) {
			for _, pair := range [][]Operand{
				{of(), of()}, {of(0, 3), of(3)}, {of(37), of()}, {of(1), of(37)}, {of(3, 1, 5), of(4, 1)}, {extremesOf(19, 1), extremesOf(41)},
				{extremesOf(131), extremesOf(131)}, {of(l.replicas+1, 2).shard(), of(2)},
			} {
				l.add(nil, Rounded, pair...)
			}
		},
	}
	if !op.readsNoFloats {
		op.extremes = func(l *extremeList) { l.add(nil, signed(l.elements), signed(l.elements)) }
	}
	return op
}

func comparisonOp(name string, types typeSet, holds func(dtype tensor.DType, a, b uint64) bool) *Op {
	op := binaryOp(name, types, nil, noGradient, noGradient)
	op.reference = one(func(c call) Array {
		return each(tensor.Bool, c.in, func(x []uint64) uint64 { return fromBool(holds(c.in[0].DType, x[0], x[1])) })
	})
	return op
}

// withoutIntegerZero keeps it out of the second operand of the op's cases.
func withoutIntegerZero(op *Op) *Op {
	cases := op.cases
	op.cases = func(l *caseList) {
		cases(l)
		for _, c := range l.cases {
			values := c.Operands[1].Values
			c.Operands[1].Values = func(random *rand.Rand, dtype tensor.DType) uint64 {
				if dtype.IsInteger() {
					return max(values(random, dtype), 1)
				}
				return values(random, dtype)
			}
		}
	}
	return op
}

// An operator computes one element from two of a type. Unary ones ignore the second.
type operator func(dtype tensor.DType, a, b uint64) uint64

func elementwise(f operator) reference {
	return one(func(c call) Array {
		dtype := c.in[0].DType
		return each(dtype, c.in, func(x []uint64) uint64 { return f(dtype, x[0], x[len(x)-1]) })
	})
}

func numeric(onFloats func(a, b float64) float64, onIntegers func(a, b uint64) uint64) operator {
	return func(dtype tensor.DType, a, b uint64) uint64 {
		if dtype.IsFloat() {
			return FromFloat(dtype, onFloats(toFloat(dtype, a), toFloat(dtype, b)))
		}
		return Wrap(dtype, onIntegers(a, b))
	}
}

func function(f func(float64) float64) operator {
	return numeric(func(a, _ float64) float64 { return f(a) }, nil)
}

var (
	add = numeric(func(a, b float64) float64 { return a + b }, func(a, b uint64) uint64 { return a + b })
	sub = numeric(func(a, b float64) float64 { return a - b }, func(a, b uint64) uint64 { return a - b })
	mul = numeric(func(a, b float64) float64 { return a * b }, func(a, b uint64) uint64 { return a * b })
	neg = numeric(func(a, _ float64) float64 { return -a }, func(a, _ uint64) uint64 { return -a })
)

func div(dtype tensor.DType, a, b uint64) uint64 {
	if isSigned(dtype) {
		return Wrap(dtype, uint64(int64(a)/int64(b)))
	}
	return numeric(func(a, b float64) float64 { return a / b }, func(a, b uint64) uint64 { return a / b })(dtype, a, b)
}

func abs(dtype tensor.DType, a, _ uint64) uint64  { return pick(less(dtype, a, 0), neg(dtype, a, 0), a) }
func relu(dtype tensor.DType, a, _ uint64) uint64 { return pick(less(dtype, a, 0), 0, a) }

// pastSix spreads values beyond both ends of a ReLU6.
func pastSix(s scope, x handle) handle { return ops.Scale(s, x, 7) }

func relu6Gradient(dtype tensor.DType, gradient, x uint64) uint64 {
	return pick(toFloat(dtype, x) >= 6, 0, reluGradient(dtype, gradient, x))
}

func reluGradient(dtype tensor.DType, a, b uint64) uint64 { return pick(lessEqual(dtype, b, 0), 0, a) }

func flushDenormal(dtype tensor.DType, a, _ uint64) uint64 {
	x := math.Abs(toFloat(dtype, a))
	return pick(x < 0x1p-1022 || x < 0x1p-126 && dtype == tensor.Float32, 0, a)
}

func less(dtype tensor.DType, a, b uint64) bool {
	switch {
	case dtype.IsFloat():
		return toFloat(dtype, a) < toFloat(dtype, b)
	case isSigned(dtype):
		return int64(a) < int64(b)
	}
	return a < b
}

func equal(dtype tensor.DType, a, b uint64) bool {
	if dtype.IsFloat() {
		return toFloat(dtype, a) == toFloat(dtype, b)
	}
	return a == b
}

func lessEqual(dtype tensor.DType, a, b uint64) bool { return less(dtype, a, b) || equal(dtype, a, b) }

func isNaN(dtype tensor.DType, a uint64) bool { return !equal(dtype, a, a) }

func pick(condition bool, a, b uint64) uint64 {
	if condition {
		return a
	}
	return b
}

func maximum(dtype tensor.DType, a, b uint64) uint64 {
	return pick(isNaN(dtype, a) || less(dtype, b, a), a, b)
}

func minimum(dtype tensor.DType, a, b uint64) uint64 {
	return pick(isNaN(dtype, a) || less(dtype, a, b), a, b)
}

func broadcastShape(shapes ...tensor.Shape) (result tensor.Shape) {
	for _, shape := range shapes {
		for len(result) < len(shape) {
			result = slices.Insert(result, 0, 1)
		}
		for axis, length := range shape {
			if length != 1 {
				result[len(result)-len(shape)+axis] = length
			}
		}
	}
	return result
}

// each applies f to the operands' elements at every place.
func each(dtype tensor.DType, in []Array, f func(x []uint64) uint64) Array {
	shapes, x := make([]tensor.Shape, len(in)), make([]uint64, len(in))
	for i, a := range in {
		shapes[i] = a.Shape
	}
	return Build(dtype, broadcastShape(shapes...), func(index []int) uint64 {
		for i, a := range in {
			x[i] = a.at(index...)
		}
		return f(x)
	})
}

func cast(a Array, to tensor.DType) Array {
	return each(to, []Array{a}, func(x []uint64) uint64 {
		if a.DType.IsInteger() && to.IsInteger() {
			return Wrap(to, x[0])
		}
		return FromFloat(to, toFloat(a.DType, x[0]))
	})
}
