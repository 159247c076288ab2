package optest

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func channelNormOps() []*Op {
	return []*Op{
		{
			Name: "ChannelMoments", types: floats, reference: channelMoments,
			cases: func(l *caseList) {
				for _, n := range normCases() {
					l.add(attrs{"per_example": n.groups > 0}, Summed, of(n.shape...))
				}
				l.add(attrs{"per_example": true}, Summed, spikesOf(2, 5, 7))
				l.add(attrs{"per_example": true}, Exact, of(2, 0, 3))
			},
			extremes: func(l *extremeList) {
				l.add(attrs{"per_example": false}, positives(l.terms, 1))
				l.add(attrs{"per_example": true}, positives(2, 5, 17))
			},
			Gradients: gradientOf(func(s scope, x, w handle) handle {
				both := ops.ApplyN(s, 2, "ChannelMoments", attrs{"per_example": true}, ops.Mul(s, x, w))
				return ops.Mul(s, both[0], both[1])
			}),
		},
		{
			Name: "ChannelNorm", types: floats,
			reference: one(func(c call) Array {
				return buildFloats(c.in[0], func(index []int) float64 {
					_, y := normalizedAt(c.in, index)
					switch c.Text("activation") {
					case "Relu":
						return max(y, 0)
					case "Relu6":
						return min(max(y, 0), 6)
					}
					return y
				})
			}),
			cases: func(l *caseList) {
				for _, n := range normCases() {
					l.add(attrs{"groups": n.groups, "activation": n.activation}, Summed, n.operands(of(n.shape...))...)
				}
			},
			extremes: func(l *extremeList) {
				for _, n := range extremeNorms(37) {
					l.add(attrs{"groups": n.groups, "activation": n.activation}, n.operands(positives(n.shape...))...)
				}
			},
			Gradients: []Gradient{{Label: "of the batch", Of: normOfBatch}, {Label: "of groups", Of: normOfGroups}},
		},
		{
			Name: "ChannelNormWeightGradient", types: floats, reference: channelSums,
			cases: func(l *caseList) {
				for _, n := range normCases() {
					l.add(attrs{"activation": n.activation}, Summed, slices.Insert(n.operands(of(n.shape...)), 0, of(n.shape...))...)
				}
			},
			extremes: func(l *extremeList) {
				for _, n := range extremeNorms(l.terms) {
					l.add(attrs{"activation": n.activation}, slices.Insert(n.operands(within(0, 1, n.shape...)), 0, positives(n.shape...))...)
				}
			},
		},
		{
			Name: "ChannelNormInputGradient", types: floats,
			reference: one(func(c call) Array {
				return buildFloats(c.in[0], func(index []int) float64 {
					normal, g := gradientAt(c, index)
					moment := momentIndex(c.in[4], index)
					return (g*c.in[2].floatAt(index...) - c.in[7].floatAt(moment...) - normal*c.in[6].floatAt(moment...)) / c.in[5].floatAt(moment...)
				})
			}),
			cases: func(l *caseList) {
				for _, n := range normCases() {
					means := []Operand{of(n.moments()...), of(n.moments()...)}
					l.add(attrs{"activation": n.activation}, Summed, slices.Concat([]Operand{of(n.shape...)}, n.operands(of(n.shape...)), means)...)
				}
			},
			extremes: func(l *extremeList) {
				for _, n := range extremeNorms(37) {
					means := []Operand{within(-2, -1, n.moments()...), within(-2, -1, n.moments()...)}
					l.add(attrs{"activation": n.activation}, slices.Concat([]Operand{positives(n.shape...)}, n.operands(within(0, 1, n.shape...)), means)...)
				}
			},
		},
	}
}

type normCase struct {
	shape      []int
	groups     int
	activation string
	extreme    bool // its terms all have one sign, and its factors are below 1
}

func normCases() []normCase {
	return []normCase{
		{shape: []int{2, 3, 7, 5}}, {shape: []int{0, 3}}, {shape: []int{5, 18}, activation: "Relu"},
		{shape: []int{2, 9, 6}, groups: 3, activation: "Relu6"}, {shape: []int{0, 2, 2}, groups: 1},
	}
}

func extremeNorms(rows int) []normCase {
	return []normCase{{[]int{rows, 1}, 0, "", true}, {[]int{2, 3, 17}, 1, "Relu6", true}}
}

func (n normCase) moments() []int {
	if n.groups > 0 {
		return []int{n.shape[0], n.shape[len(n.shape)-1]}
	}
	return n.shape[len(n.shape)-1:]
}

// operands returns those of ChannelNorm. No weight is so small, and no bias so round, that a result lies on a bound.
func (n normCase) operands(x Operand) []Operand {
	channels := n.shape[len(n.shape)-1:]
	weight, bias, mean, deviation := within(1, 3, channels...), within(-1, 3, channels...), within(-1, 1, n.moments()...), within(1, 2, n.moments()...)
	if n.extreme {
		weight, bias, mean, deviation = within(0.5, 1, channels...), within(0, 1, channels...), within(-2, -1, n.moments()...), within(3, 4, n.moments()...)
	}
	mean.DType, deviation.DType = tensor.Float64, tensor.Float64
	return []Operand{x, weight, bias, mean, deviation}
}

// momentIndex returns the index of the moment that an element has.
func momentIndex(moments Array, index []int) []int {
	if len(moments.Shape) == 2 {
		return []int{index[0], index[len(index)-1]}
	}
	return index[len(index)-1:]
}

func channelMoments(c call) []Array {
	x, shape := c.in[0], c.in[0].Shape[len(c.in[0].Shape)-1:]
	if c.Bool("per_example") {
		shape = tensor.Shape{x.Shape[0], shape[0]}
	}
	means, deviations := fill(tensor.Float64, shape, 0), fill(tensor.Float64, shape, 0)
	members := make([][]float64, shape.Len())
	Build(tensor.Bool, x.Shape, func(index []int) uint64 {
		i := means.offset(momentIndex(means, index))
		members[i] = append(members[i], x.floatAt(index...))
		return 0
	})
	for i, values := range members {
		if len(values) == 0 {
			continue
		}
		var offset, squares float64
		for _, value := range values {
			offset += (value - values[0]) / float64(len(values))
		}
		for _, value := range values {
			squares += (value - values[0] - offset) * (value - values[0] - offset)
		}
		means.Elements[i] = math.Float64bits(values[0] + offset + 0*squares)
		deviations.Elements[i] = math.Float64bits(math.Sqrt(squares / float64(len(values))))
	}
	return []Array{means, deviations}
}

// normalizedAt takes the operands of ChannelNorm, and returns an element as it is normalized, and then scaled and shifted.
func normalizedAt(in []Array, index []int) (normal, y float64) {
	moment := momentIndex(in[3], index)
	normal = (in[0].floatAt(index...) - in[3].floatAt(moment...)) / in[4].floatAt(moment...)
	return normal, normal*in[1].floatAt(index...) + in[2].floatAt(index...)
}

// gradientAt returns a normalized element, and its result's gradient from before the activation.
func gradientAt(c call, index []int) (normal, g float64) {
	normal, y := normalizedAt(c.in[1:], index)
	if activation := c.Text("activation"); activation != "" && y <= 0 || activation == "Relu6" && y >= 6 {
		return normal, 0
	}
	return normal, c.in[0].floatAt(index...)
}

func channelSums(c call) []Array {
	products, gradients := fill(tensor.Float64, c.in[4].Shape, 0), fill(tensor.Float64, c.in[4].Shape, 0)
	Build(tensor.Bool, c.in[0].Shape, func(index []int) uint64 {
		normal, g := gradientAt(c, index)
		products.addAt(momentIndex(products, index), g*normal)
		gradients.addAt(momentIndex(gradients, index), g)
		return 0
	})
	return []Array{cast(products, c.in[0].DType), cast(gradients, c.in[0].DType)}
}

// normBy gives ChannelNorm the moments that it asks for, from a mean that broadcasts against x.
func normBy(s scope, x, w handle, groups int, mean func(handle) handle) handle {
	center := mean(x)
	distances := ops.Sub(s, x, center)
	deviation := ops.Sqrt(s, ops.Add(s, mean(ops.Mul(s, distances, distances)), ops.Scalar(s, x, 0.1)))
	if groups > 0 {
		like := ops.Sum(s, x, 1)
		center, deviation = ops.BroadcastLike(s, ops.Sum(s, center, 1), like), ops.BroadcastLike(s, ops.Sum(s, deviation, 1), like)
	}
	return ops.Apply(s, "ChannelNorm", attrs{"groups": groups, "activation": "Relu"}, x, ops.Sum(s, w, 0), ops.Max(s, w, 0), center, deviation)
}

func normOfBatch(s scope, x, w handle) handle {
	return normBy(s, x, w, 0, func(x handle) handle { return parallel.Mean(s, x, 0, 1) })
}

func normOfGroups(s scope, x, w handle) handle {
	return normBy(s, x, w, 1, func(x handle) handle { return ops.ExpandDims(s, ops.Mean(s, x, 1, 2), 1, 2) })
}
