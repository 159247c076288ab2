package nn

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

const normEpsilon = 1e-5

// LayerNorm gives the last axis a mean of 0 and a variance of 1, and then scales and shifts it.
type LayerNorm struct {
	Weight, Bias *variable.Variable // [features]; Bias may be nil
	Epsilon      float64
}

// NewLayerNorm makes the parameters name.weight and name.bias, as PyTorch's LayerNorm does.
func NewLayerNorm(b *Builder, name string, features int) *LayerNorm {
	return &LayerNorm{b.Parameter(name+".weight", Constant(1), features), b.bias(name+".bias", nil, features), normEpsilon}
}

// Forward implements [Layer].
func (n *LayerNorm) Forward(s *ops.Scope, x ops.Handle) ops.Handle {
	weight := featureWeight(s, "LayerNorm", x, n.Weight)
	column := func(x ops.Handle) ops.Handle { return ops.ExpandDims(s, x, -1) }
	features := ops.Scalar(s, x, float64(weight.Dim(-1)))
	m := grouping{
		mean:     func(x ops.Handle) ops.Handle { return column(ops.Div(s, ops.Sum(s, x, -1), features)) },
		extremes: func(x ops.Handle) (low, high ops.Handle) { return column(ops.Min(s, x, -1)), column(ops.Max(s, x, -1)) },
	}.moments(s, x, n.Epsilon)
	normal := ops.Mul(s, m.centered, inverseDeviation(s, m.variance, m.epsilon))
	return biased(s, ops.Mul(s, normal, weight), n.Bias)
}

// featureWeight reads a weight that must match the last axis of x, and not just broadcast against it.
func featureWeight(s *ops.Scope, layer string, x ops.Handle, v *variable.Variable) ops.Handle {
	weight := readFor(s, v, x)
	if s.Err() == nil && x.Err() == nil && x.Dim(-1) != weight.Dim(-1) {
		return s.Fail(layer, invalid.Argument("the input is %v, but its last axis must have the layer's %d features", x.Type(), weight.Dim(-1)))
	}
	return weight
}
