package optest

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// An operator computes one element from two of a type. Unary ones ignore the second.
type operator func(dtype tensor.DType, a, b uint64) uint64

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
func isNaN(dtype tensor.DType, a uint64) bool        { return !equal(dtype, a, a) }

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

func elementwise() map[string]definition {
	all := map[string]definition{
		"MulAdd": one(func(c call) Array {
			dtype := c.in[0].DType
			return each(dtype, c.in, func(x []uint64) uint64 { return add(dtype, mul(dtype, x[0], x[1]), x[2]) })
		}),
		"Where": one(func(c call) Array {
			return each(c.in[1].DType, c.in, func(x []uint64) uint64 { return pick(x[0] != 0, x[1], x[2]) })
		}),
		"Cast": one(func(c call) Array { return cast(c.in[0], c.DType("dtype")) }),
	}
	for name, op := range map[string]operator{
		"Add": add, "Sub": sub, "Mul": mul, "Div": div, "Maximum": maximum, "Minimum": minimum, "Neg": neg,
		"AssignAddVariable": add, "AssignSubVariable": sub,
		"Exp": function(math.Exp), "Log": function(math.Log), "Sqrt": function(math.Sqrt), "Tanh": function(math.Tanh),
		"Erf": function(math.Erf), "Sigmoid": function(func(x float64) float64 { return 1 / (1 + math.Exp(-x)) }),
		"Softplus": function(func(x float64) float64 { return max(x, math.Log1p(math.Exp(min(x, 700)))) }),
		"FlushDenormals": func(dtype tensor.DType, a, _ uint64) uint64 {
			x := math.Abs(toFloat(dtype, a))
			return pick(x < 0x1p-1022 || x < 0x1p-126 && dtype == tensor.Float32, 0, a)
		},
		"Abs":          func(dtype tensor.DType, a, _ uint64) uint64 { return pick(less(dtype, a, 0), neg(dtype, a, 0), a) },
		"Relu":         func(dtype tensor.DType, a, _ uint64) uint64 { return pick(less(dtype, a, 0), 0, a) },
		"ReluGradient": func(dtype tensor.DType, a, b uint64) uint64 { return pick(lessEqual(dtype, b, 0), 0, a) },
		"And":          func(_ tensor.DType, a, b uint64) uint64 { return a & b },
		"Or":           func(_ tensor.DType, a, b uint64) uint64 { return a | b },
		"Not":          func(_ tensor.DType, a, _ uint64) uint64 { return 1 - a },
	} {
		all[name] = one(func(c call) Array {
			return each(c.in[0].DType, c.in, func(x []uint64) uint64 { return op(c.in[0].DType, x[0], x[len(x)-1]) })
		})
	}
	for name, holds := range map[string]func(tensor.DType, uint64, uint64) bool{
		"Less": less, "LessEqual": lessEqual, "Equal": equal,
		"NotEqual": func(dtype tensor.DType, a, b uint64) bool { return !equal(dtype, a, b) },
	} {
		all[name] = one(func(c call) Array {
			return each(tensor.Bool, c.in, func(x []uint64) uint64 { return fromBool(holds(c.in[0].DType, x[0], x[1])) })
		})
	}
	return all
}

func cast(a Array, to tensor.DType) Array {
	return each(to, []Array{a}, func(x []uint64) uint64 {
		if a.DType.IsInteger() && to.IsInteger() {
			return Wrap(to, x[0])
		}
		return FromFloat(to, toFloat(a.DType, x[0]))
	})
}
