package optest

import (
	"math"
	"math/big"
	"sync"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func mathOps() []*Op {
	rounding := func(f func(float64) float64) operator {
		return numeric(func(a, _ float64) float64 { return f(a) }, func(a, _ uint64) uint64 { return a })
	}
	return []*Op{
		binaryOp("Pow", numbers, pow, positive, anyReal),
		unaryOp("Rsqrt", floats, function(func(x float64) float64 { return 1 / math.Sqrt(x) }), positive),
		unaryOp("Log1p", floats, function(math.Log1p), positive),
		unaryOp("Expm1", floats, function(math.Expm1), anyReal),
		unaryOp("Sin", floats, function(func(x float64) float64 { return sine(x, 0) }), anyReal),
		unaryOp("Cos", floats, function(func(x float64) float64 { return sine(x, 1) }), anyReal),

		unaryOp("Round", numbers, rounding(math.RoundToEven), anyReal),
		unaryOp("Floor", numbers, rounding(math.Floor), anyReal),
		unaryOp("Ceil", numbers, rounding(math.Ceil), anyReal),
		unaryOp("Trunc", numbers, rounding(math.Trunc), anyReal),
		unaryOp("Sign", numbers, sign, anyReal),
		withoutIntegerZero(binaryOp("Fmod", numbers, fmod, anyReal, positive)),
		withoutIntegerZero(binaryOp("Remainder", numbers, remainder, anyReal, positive)),
		{
			Name: "Clip", types: numbers, Elementwise: true,
			reference: one(func(c call) Array {
				dtype := c.in[0].DType
				return each(dtype, c.in, func(x []uint64) uint64 { return minimum(dtype, maximum(dtype, x[0], x[1]), x[2]) })
			}),
			cases: func(l *caseList) {
				l.add(nil, Rounded, of(3, 19), of(), of(19))
				l.add(nil, Rounded, extremesOf(67), extremesOf(67), extremesOf(67))
			},
			extremes: func(l *extremeList) { l.add(nil, signed(l.few), signed(l.few), signed(l.few)) },
			Gradients: gradientOf(func(s scope, x, w handle) handle {
				return ops.ClipBetween(s, x, ops.Neg(s, positive(s, w)), w)
			}),
		},
	}
}

func pow(dtype tensor.DType, a, b uint64) uint64 {
	if dtype.IsFloat() {
		return FromFloat(dtype, floatPow(toFloat(dtype, a), toFloat(dtype, b)))
	}
	if less(dtype, b, 0) && abs(dtype, a, 0) != 1 {
		return 0
	}
	// A negative exponent keeps its parity as an unsigned one, and no more matters to 1 and -1.
	power := new(big.Int).Exp(new(big.Int).SetUint64(a), new(big.Int).SetUint64(b), new(big.Int).Lsh(big.NewInt(1), 64))
	return Wrap(dtype, power.Uint64())
}

// floatPow takes the whole part of a moderate exponent in wide floats, since the error of math.Pow grows with it.
func floatPow(x, y float64) float64 {
	rough := math.Pow(x, y)
	if rough == 0 || math.IsNaN(rough) || math.IsInf(rough, 0) || y == 0 || math.IsNaN(y) || math.Abs(y) > 0x1p53 {
		return rough
	}
	whole, fraction := math.Modf(y)
	power, square := big.NewFloat(math.Pow(x, fraction)).SetPrec(200), big.NewFloat(x).SetPrec(200)
	if y < 0 {
		square.Quo(big.NewFloat(1), square)
	}
	for n := int64(math.Abs(whole)); n > 0; n /= 2 {
		if n%2 == 1 {
			power.Mul(power, square)
		}
		square.Mul(square, square)
	}
	result, _ := power.Float64()
	return result
}

// sine returns that of x plus so many right angles. It reduces x in wide floats, since near the zeros of a large angle
// package math keeps only its absolute error small.
func sine(x float64, quarters int64) float64 {
	if math.Abs(x) > 1 && !math.IsInf(x, 0) {
		angle := big.NewFloat(x).SetPrec(widest)
		whole, _ := new(big.Float).Add(new(big.Float).Quo(angle, halfPi()), big.NewFloat(math.Copysign(0.5, x))).Int(nil)
		x, _ = angle.Sub(angle, new(big.Float).Mul(new(big.Float).SetInt(whole), halfPi())).Float64()
		quarters += whole.Mod(whole, big.NewInt(4)).Int64()
	}
	return []float64{math.Sin(x), math.Cos(x), -math.Sin(x), -math.Cos(x)}[quarters%4]
}

// widest is enough bits to subtract angles as large as any float64.
const widest = 1280

// halfPi sums the series 1 + 1/3 + (1·2)/(3·5) + ..., each of whose terms adds a bit.
var halfPi = sync.OnceValue(func() *big.Float {
	sum, term := new(big.Float), big.NewFloat(1).SetPrec(widest)
	for k := 1.0; k <= widest; k++ {
		sum.Add(sum, term)
		term.Mul(term, big.NewFloat(k))
		term.Quo(term, big.NewFloat(2*k+1))
	}
	return sum
})

func sign(dtype tensor.DType, a, _ uint64) uint64 {
	return pick(less(dtype, 0, a), FromFloat(dtype, 1), pick(less(dtype, a, 0), FromFloat(dtype, -1), 0))
}

func fmod(dtype tensor.DType, a, b uint64) uint64 {
	if dtype.IsFloat() {
		return FromFloat(dtype, math.Mod(toFloat(dtype, a), toFloat(dtype, b)))
	}
	return sub(dtype, a, mul(dtype, div(dtype, a, b), b))
}

func remainder(dtype tensor.DType, a, b uint64) uint64 {
	rest := fmod(dtype, a, b)
	return pick(!equal(dtype, rest, 0) && less(dtype, rest, 0) != less(dtype, b, 0), add(dtype, rest, b), rest)
}
