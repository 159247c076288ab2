package optest

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// nearOne is the rounding of a float32 probability near 1, which is all of the error in its logarithm or in 1 less it.
const nearOne = 3e-7

func softmaxOps() []*Op {
	return []*Op{
		{
			Name: "Softmax", types: floats, cases: softmaxCases, extremes: softmaxExtremes,
			reference: one(func(c call) Array {
				logs := byRow(c.in[0], logSoftmax)
				return buildFloats(c.in[0], func(index []int) float64 { return math.Exp(logs.floatAt(index...)) })
			}),
			Gradients: unaryGradient("Softmax", anyReal),
		},
		{
			Name: "LogSoftmax", types: floats, cases: softmaxCases, extremes: softmaxExtremes, ExtremesFloor: nearOne,
			reference: one(func(c call) Array { return cast(byRow(c.in[0], logSoftmax), c.in[0].DType) }),
			Gradients: unaryGradient("LogSoftmax", anyReal),
		},
		{
			Name: "CrossEntropy", types: floats, ExtremesFloor: nearOne,
			reference: one(func(c call) Array {
				logs := byRow(c.in[0], logSoftmaxOrLimit)
				return buildFloats(Array{DType: c.in[0].DType, Shape: c.in[1].Shape}, func(index []int) float64 {
					return -logs.floatAt(append(index, int(c.in[1].at(index...)))...)
				})
			}),
			cases: func(l *caseList) {
				for _, logits := range caseLogits(masked) {
					l.add(nil, Summed, logits, labelsOf(tensor.Int32, logits))
				}
			},
			extremes: func(l *extremeList) {
				for _, logits := range extremeLogits(l) {
					l.add(nil, logits, labelsOf(tensor.Int32, logits))
				}
			},
			Gradients: gradientOf(func(s scope, x, w handle) handle { return ops.CrossEntropy(s, ops.Mul(s, x, w), ops.ArgMax(s, x, 2)) }),
		},
		{
			Name: "CrossEntropyGradient", types: floats, ExtremesFloor: nearOne,
			reference: one(func(c call) Array {
				logs := byRow(c.in[1], logSoftmaxOrLimit)
				return buildFloats(c.in[1], func(index []int) float64 {
					row, class := index[:len(index)-1], index[len(index)-1]
					isLabel := fromBool(c.in[2].at(row...) == uint64(class))
					return (math.Exp(logs.floatAt(index...)) - float64(isLabel)) * c.in[0].floatAt(row...)
				})
			}),
			cases: func(l *caseList) {
				for _, logits := range caseLogits(masked) {
					labels := labelsOf(tensor.Uint8, logits)
					l.add(nil, Summed, of(labels.Shape...), logits, labels)
				}
			},
			extremes: func(l *extremeList) {
				for _, logits := range extremeLogits(l) {
					labels := labelsOf(tensor.Int32, logits)
					l.add(nil, indicesOf(tensor.Float32, 3, labels.Shape...), logits, labels)
				}
			},
		},
	}
}

func softmaxCases(l *caseList) {
	for _, logits := range caseLogits(spiked) {
		l.add(nil, Summed, logits)
	}
}

func softmaxExtremes(l *extremeList) {
	for _, logits := range extremeLogits(l) {
		l.add(nil, logits)
	}
}

func caseLogits(awkward func(*rand.Rand, tensor.DType) uint64) []Operand {
	large := func(random *rand.Rand, dtype tensor.DType) uint64 { return FromFloat(dtype, 1000+4*random.Float64()) }
	return []Operand{of(1), of(0, 4), of(2, 3, 37), {Shape: tensor.Shape{31, 4}, Values: awkward}, {Shape: tensor.Shape{3, 5}, Values: large}}
}

func extremeLogits(l *extremeList) []Operand { return []Operand{positives(1, l.terms), signed(31, 3)} }

func labelsOf(dtype tensor.DType, logits Operand) Operand {
	last := len(logits.Shape) - 1
	return indicesOf(dtype, uint64(logits.Shape[last]), logits.Shape[:last]...)
}

// masked values are spiked, but never with +∞. At such a logit, a device may give the limit of the loss or NaN.
func masked(random *rand.Rand, dtype tensor.DType) uint64 {
	value := spiked(random, dtype)
	if value == FromFloat(dtype, math.Inf(1)) {
		return FromFloat(dtype, math.Inf(-1))
	}
	return value
}

// byRow returns a as float64, with each row along its last axis changed by f.
func byRow(a Array, f func(row []float64)) Array {
	result, row := Array{DType: tensor.Float64, Shape: a.Shape}, make([]float64, a.Shape[len(a.Shape)-1])
	for len(result.Elements) < len(a.Elements) {
		for i := range row {
			row[i] = a.Float(len(result.Elements) + i)
		}
		f(row)
		for _, x := range row {
			result.Elements = append(result.Elements, math.Float64bits(x))
		}
	}
	return result
}

func logSoftmax(row []float64) {
	largest, sum := slices.Max(row), 0.0
	for _, x := range row {
		sum += math.Exp(x - largest)
	}
	for i, x := range row {
		row[i] = x - largest - math.Log(sum)
	}
}

// logSoftmaxOrLimit gives all the probability to a logit of +∞, if every other is less.
func logSoftmaxOrLimit(row []float64) {
	notLess := slices.DeleteFunc(slices.Clone(row), func(x float64) bool { return x < math.Inf(1) })
	if slices.Equal(notLess, []float64{math.Inf(1)}) {
		certain := slices.Index(row, math.Inf(1))
		for i := range row {
			row[i] = math.Inf(-1)
		}
		row[certain] = 0
	}
	logSoftmax(row)
}
