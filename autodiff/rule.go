package autodiff

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/backprop"
	"github.com/lockstep/lockstep/ops"
)

// A Call is an op on the way back, with the gradients of its results. A rule must not change it.
type Call struct {
	Name              string
	Attrs             customdevice.Attrs
	Operands, Results []ops.Handle
	Line              string // of the user's program

	Gradients []ops.Handle // zeros for a result that the target does not depend on
	Wanted    []bool       // for each operand, whether its gradient is

}

// A Rule returns the gradients of an op's operands, in order, each with its operand's type and shape. A zero or
// missing handle means no gradient. The scope is on the device of the op's first result.
//
// Replicas may differ in shape, so a rule takes shapes from handles, through ops such as [ops.SumLike], and never
// from numbers. It need not mind kinds: the tape sums over the replicas where that is due.
type Rule func(s *ops.Scope, call *Call) []ops.Handle

// Register gives an op its gradient rule, for the whole process. An op that has a decomposition needs none.
func Register(op string, rule Rule) error {
	var inner backprop.Rule
	if rule != nil {
		inner = func(s *ops.Scope, c *backprop.Call) []ops.Handle {
			return rule(s, &Call{Name: c.Name, Attrs: c.Attrs, Operands: c.Operands, Results: c.Results, Line: c.Line, Gradients: c.Gradients, Wanted: c.Wanted})
		}
	}
	return backprop.Register(op, inner)
}
