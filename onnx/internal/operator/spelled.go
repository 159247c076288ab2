package operator

import (
	"slices"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// The operators of this file stand for several nodes that an exporter has written for one layer. Only a run knows the
// types and shapes, so each declines, by giving no outputs, if those show that the nodes do something else.

// FusedActivation returns the operator of one op.
func FusedActivation(name string, op unaryOp) *Operator {
	return &Operator{Name: name, Compute: func(_ *Node, in []Array) []Array {
		if !in[0].DType().IsFloat() || in[0].Rank() == 0 { // a constant may be a vector of one
			return nil
		}
		return []Array{in[0].Unary(op)}
	}}
}

// FoldedNorm gives the filters and the bias with which a convolution does the work of the batch norm after it.
var FoldedNorm = &Operator{Name: "BatchNormalization", Inputs: "scale B mean variance W bias?", Compute: func(n *Node, in []Array) []Array {
	filters := wide(in[4])
	factor, shift := normFactor(n, in[0].Cast(filters.DType()), in[3]), in[2].Cast(filters.DType()).Unary(ops.Neg)
	if !in[5].IsZero() {
		shift = shift.Add(wide(in[5]))
	}
	require(factor.Shape().Equal(tensor.Shape{filters.Dim(0)}), "its scale is %v, and must have one number for each of the filters %v", in[0], filters)
	return []Array{
		filters.Mul(spread(factor, filters.Shape())).Cast(in[4].DType()),
		shift.Mul(factor).Add(in[1].Cast(filters.DType())).Cast(in[4].DType()),
	}
}}

// A SpelledRowNorm has the attributes of the nodes of a layer norm or an RMS norm. Mean and Cast may be nil.
type SpelledRowNorm struct {
	Mean, Variance, Cast Attributes
	Epsilon              float64
}

// Operator takes the input, the scale, the bias, and the axes of the variance and of the mean. All but the first may be left out.
func (r SpelledRowNorm) Operator() *Operator {
	return &Operator{Name: "LayerNormalization", Compute: func(_ *Node, in []Array) []Array {
		x, scale, bias := in[0], in[1], in[2]
		axesOf := func(a Attributes, input Array) []int {
			if !a.Bool("keepdims", true) {
				return nil
			}
			return slices.Sorted(slices.Values(array.AxesOf((&Node{Attributes: a}).list("axes", input), x.Rank())))
		}
		axes := axesOf(r.Variance, in[3])
		switch {
		case len(axes) == 0 || !x.DType().IsFloat() || r.Cast.DType("to", x.DType()) != x.DType():
			return nil
		case r.Mean != nil && !slices.Equal(axes, axesOf(r.Mean, in[4])):
			return nil
		case slices.Equal(axes, array.Axes(axes[0], x.Rank())):
			return []Array{rowNorm(x, axes[0], scale, bias, r.Epsilon, r.Mean != nil)}
		case len(axes) > 1 || max(scale.Rank(), bias.Rank()) > x.Rank():
			return nil
		}
		last := func(a Array) Array { // as for the channels of images
			if a.IsZero() {
				return a
			}
			return a.WithRank(x.Rank()).MoveAxis(axes[0], -1)
		}
		return []Array{rowNorm(last(x), -1, last(scale), last(bias), r.Epsilon, r.Mean != nil).MoveAxis(-1, axes[0])}
	}}
}

// SpelledGroupNorm takes the input, the shape that groups it, an instance norm's scale and bias, and the shape after that.
func SpelledGroupNorm(norm Attributes) *Operator {
	return &Operator{Name: "GroupNormalization", Compute: func(_ *Node, in []Array) []Array {
		x, grouped, groups := in[0], in[1].Ints(), in[2].Len()
		if x.Rank() < 2 || groups == 0 || x.Dim(1)%groups != 0 || !slices.Equal(in[4].Ints(), x.Shape()) || in[3].Len() != groups || x.Len() == 0 {
			return nil
		}
		if !slices.Equal(grouped, []int{0, groups, -1}) && !slices.Equal(grouped, []int{x.Dim(0), groups, -1}) {
			return nil
		}
		byChannel := func(p Array) Array { return repeated(wide(p).Reshape(groups), 1, x.Dim(1)/groups).Merge(0, 2) }
		return []Array{groupNorm(wide(x), byChannel(in[2]), byChannel(in[3]), groups, norm.Float("epsilon", 1e-5)).Cast(x.DType())}
	}}
}
