package optest

import (
	"math"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func linearLossOps() []*Op {
	cases := [][]Operand{
		{of(3), of(1, 3), indicesOf(tensor.Int64, 1)},
		{of(0, 3), of(5, 3), indicesOf(tensor.Int32, 5, 0)},
		{of(2, 7, 5), of(37, 5), indicesOf(tensor.Uint8, 37, 2, 7)},
	}
	// The logits are the weight's column, since the input is 1.
	extreme := func(l *extremeList) []Operand {
		return []Operand{{Shape: tensor.Shape{2, 1}, Values: constantly(1)}, positives(l.terms, 1), indicesOf(tensor.Int32, 3, 2)}
	}
	return []*Op{
		{
			Name: "LinearCrossEntropy", types: floats, ExtremesFloor: nearOne,
			reference: func(c call) []Array { return linearLoss(c)[:1] },
			cases: func(l *caseList) {
				for _, operands := range cases {
					l.add(nil, Summed, operands...)
				}
			},
			extremes: func(l *extremeList) { l.add(nil, extreme(l)...) },
			Gradients: gradientOf(func(s scope, x, w handle) handle {
				return ops.LinearCrossEntropy(s, x, w, ops.Cast(s, ops.Less(s, ops.Sum(s, x, 2), ops.Scalar(s, x, 0)), tensor.Int32))
			}),
		},
		{
			Name: "LinearCrossEntropyGradient", types: floats, reference: linearLoss, ExtremesFloor: 1e-6,
			cases: func(l *caseList) {
				for _, operands := range cases {
					for _, weight := range []bool{false, true} {
						l.add(attrs{"weight": weight}, Summed, append(operands[:3:3], of(operands[2].Shape...))...)
					}
				}
			},
			extremes: func(l *extremeList) {
				rows, half := l.terms/8, constantly(0.5)
				l.add(attrs{"weight": true}, Operand{Shape: tensor.Shape{rows, 1}, Values: constantly(0x1p-6)}, Operand{Shape: tensor.Shape{2, 1}, Values: half},
					indicesOf(tensor.Int32, 1, rows), positives(rows))
			},
		},
	}
}

// linearLoss gives the losses and, if there is a fourth operand, the gradients.
func linearLoss(c call) []Array {
	x, weight, labels := c.in[0], c.in[1], c.in[2]
	classes, features := weight.Shape[0], weight.Shape[1]
	losses, ofX, ofWeight := newSums(tensor.Shape{len(labels.Elements)}), newSums(tensor.Shape{len(x.Elements)}), newSums(weight.Shape)
	for row, label := range labels.Elements {
		logs := make([]float64, classes)
		for i := range weight.Elements {
			logs[i/features] += x.Float(row*features+i%features) * weight.Float(i)
		}
		logSoftmaxOrLimit(logs)
		losses.add(-logs[label], row)
		for i := 0; len(c.in) > 3 && i < len(weight.Elements); i++ {
			class, feature := i/features, i%features
			ofLogit := (math.Exp(logs[class]) - float64(fromBool(uint64(class) == label))) * c.in[3].Float(row)
			ofX.add(ofLogit*weight.Float(i), row*features+feature)
			ofWeight.add(ofLogit*x.Float(row*features+feature), class, feature)
		}
	}
	losses.Shape, ofX.Shape = labels.Shape, x.Shape
	return []Array{losses.as(x.DType), ofX.as(x.DType), ofWeight.as(x.DType)}[:2+fromBool(c.Bool("weight"))]
}
