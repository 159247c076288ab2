package nn

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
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
	if n == nil {
		return s.Fail("LayerNorm", errNilLayer)
	}
	weight := featureWeight(s, "LayerNorm", x, n.Weight)
	var bias ops.Handle
	if n.Bias != nil {
		bias = readFor(s, n.Bias, x)
	}
	fits := func(h ops.Handle) bool { return h.Err() != nil || h.Type().Shape().Equal(tensor.Shape{x.Dim(-1)}) }
	if fits(weight) && fits(bias) {
		return ops.LayerNorm(s, x, weight, bias, n.Epsilon)
	}
	// Parameters of other shapes broadcast.
	normal := ops.LayerNorm(s, x, ops.Fill(s, x.DType(), 1, x.Dim(-1)), ops.Handle{}, n.Epsilon)
	return biased(s, ops.Mul(s, normal, weight), n.Bias)
}

// RMSNorm gives the last axis a mean square of 1, and then scales it.
type RMSNorm struct {
	Weight  *variable.Variable // [features]
	Epsilon float64
}

// NewRMSNorm makes the parameter name.weight, as PyTorch's RMSNorm does. Models differ in epsilon: most have 1e-5 or 1e-6.
func NewRMSNorm(b *Builder, name string, features int, epsilon float64) *RMSNorm {
	return &RMSNorm{b.Parameter(name+".weight", Constant(1), features), epsilon}
}

// Forward implements [Layer].
func (n *RMSNorm) Forward(s *ops.Scope, x ops.Handle) ops.Handle {
	if n == nil {
		return s.Fail("RMSNorm", errNilLayer)
	}
	return ops.RMSNorm(s, x, featureWeight(s, "RMSNorm", x, n.Weight), n.Epsilon)
}

// featureWeight reads a weight that must match the last axis of x, and not just broadcast against it.
func featureWeight(s *ops.Scope, layer string, x ops.Handle, v *variable.Variable) ops.Handle {
	if err := checkMade(v); err != nil {
		return s.Fail(layer, err)
	}
	if err := checkType(x, v); err != nil {
		return s.Fail(layer, err)
	}
	weight := readFor(s, v, x)
	if features := weight.Dim(-1); weight.Err() == nil && !endsIn(x, features) {
		return s.Fail(layer, invalid.Argument("the input is %v, but its last axis must have the layer's %d features; reshape or transpose it, "+
			"or resize the layer of %q", x.Type(), features, v.Name()))
	}
	return weight
}
