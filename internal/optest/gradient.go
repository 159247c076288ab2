package optest

import "github.com/lockstep/lockstep/ops"

type (
	scope  = *ops.Scope
	handle = ops.Handle
)

// A Gradient is a function whose first and second derivatives are compared with finite differences.
type Gradient struct {
	// Of takes x, a sharded [rows,2,3] that may be empty on a replica, and w, a mirrored [2,3]. Both are standard normal.
	Of func(s *ops.Scope, x, w ops.Handle) ops.Handle

	Label          string // tells it from the op's others
	FirstOrderOnly bool
}

func gradientOf(f func(s scope, x, w handle) handle) []Gradient { return []Gradient{{Of: f}} }

// A domain maps standard normal values to those at which an op is smooth.
type domain func(s scope, x handle) handle

// noGradient is the domain of an op that has no gradient rule.
var noGradient domain

func anyReal(_ scope, x handle) handle  { return x }
func positive(s scope, x handle) handle { return ops.Add(s, ops.Abs(s, x), ops.Scalar(s, x, 0.5)) }

// unaryGradient checks an op of one operand and no attributes.
func unaryGradient(name string, within domain) []Gradient {
	if within == nil {
		return nil
	}
	return gradientOf(func(s scope, x, w handle) handle { return ops.Apply(s, name, nil, within(s, ops.Mul(s, x, w))) })
}

// binaryGradient checks an op of two operands that broadcast, and no attributes.
func binaryGradient(name string, left, right domain) []Gradient {
	if left == nil {
		return nil
	}
	return gradientOf(func(s scope, x, w handle) handle { return ops.Apply(s, name, nil, left(s, x), right(s, w)) })
}
