package operator

import (
	"slices"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func lossOperators() []*Operator {
	const attributes = "ignore_index reduction"
	return []*Operator{
		{Name: "NegativeLogLikelihoodLoss", Inputs: "input target =weight?", Attributes: attributes, Compute: widened(one(likelihoodLoss))},
		{Name: "SoftmaxCrossEntropyLoss", Inputs: "scores labels =weights?", Outputs: 2, Attributes: attributes, Compute: widened(func(n *Node, in []Array) []Array {
			logarithms := rowwise(in[0], 1, ops.LogSoftmax)
			return []Array{likelihoodLoss(n, []Array{logarithms, in[1], in[2]}), logarithms}
		})},
	}
}

func likelihoodLoss(n *Node, in []Array) Array {
	logarithms, labels, zero := in[0], in[1].Cast(tensor.Int64), in[0].Scalar(0)
	require(labels.Shape().Equal(slices.Delete(logarithms.Shape(), 1, logarithms.Axis(1)+1)), "the labels are %v, which does not fit %v", labels, logarithms)
	counts := n.Known(true).Expand(labels.Shape()...)
	if n.Has("ignore_index") {
		counts = labels.Binary(ops.NotEqual, n.Known(n.Int("ignore_index", 0)))
		labels = counts.Where(labels, n.Known(0))
	}
	weights := counts.Cast(zero.DType())
	if !in[2].IsZero() {
		weights = weights.Mul(in[2].Reshape(logarithms.Dim(1)).Gather(0, labels))
	}
	picked := logarithms.GatherElements(1, labels.Unsqueeze(1)).Squeeze(1)
	losses := counts.Where(picked, zero).Mul(weights).Unary(ops.Neg)
	total := func(x Array) Array { return x.Reduce(ops.Sum, array.Axes(0, x.Rank())...).Reshape() }
	switch n.Choice("reduction", "mean", "sum", "none") {
	case "mean":
		return total(losses).Div(total(weights))
	case "sum":
		return total(losses)
	}
	return losses
}
