package nn

import (
	"cmp"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/moments"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

// GroupNorm divides the channels, which are the last axis, into groups of equal size. It gives each group of each example a mean
// of 0 and a variance of 1, and then scales and shifts each channel. With a group for each channel, it is an instance norm.
type GroupNorm struct {
	Weight, Bias *variable.Variable // [channels]; Bias may be nil
	Groups       int
	Epsilon      float64
}

// NewGroupNorm makes the parameters name.weight and name.bias, as PyTorch's GroupNorm does.
func NewGroupNorm(b *Builder, name string, groups, channels int) *GroupNorm {
	b.err = cmp.Or(b.err, checkNormGroups(name, groups, channels))
	return &GroupNorm{b.Parameter(name+".weight", Constant(1), channels), b.bias(name+".bias", nil, channels), groups, normEpsilon}
}

func checkNormGroups(name string, groups, channels int) error {
	if groups < 1 || channels < 1 || channels%groups != 0 {
		return invalid.Argument("the %d groups of %q do not divide its %d channels; choose a number that does", groups, name, channels)
	}
	return nil
}

// Forward implements [Layer].
func (n *GroupNorm) Forward(s *ops.Scope, x ops.Handle) ops.Handle {
	if n == nil {
		return s.Fail("GroupNorm", errNilLayer)
	}
	weight, rank := featureWeight(s, "GroupNorm", x, n.Weight), len(x.Type().Shape())
	if weight.Err() != nil {
		return weight
	}
	if err := checkNormGroups(n.Weight.Name(), n.Groups, weight.Dim(-1)); err != nil {
		return s.Fail("GroupNorm", err)
	}
	switch rank {
	case 1:
		return s.Fail("GroupNorm", invalid.Argument("the input is %v; it must be [examples, ..., channels]", x.Type()))
	case 2:
		return ops.ReshapeLike(s, n.Forward(s, ops.ExpandDims(s, x, 1)), x)
	}
	return moments.GroupNorm(s, x, weight, shiftFor(s, n.Bias, x, weight), n.Groups, n.Epsilon)
}
