package autodiff

import (
	"maps"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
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

var (
	rulesMu sync.RWMutex
	rules   = map[string]Rule{}
)

func init() {
	for _, builtIn := range []map[string]Rule{elementwiseRules(), layoutRules(), reductionRules(), matrixRules(), windowRules(), placementRules(), collectiveRules()} {
		maps.Copy(rules, builtIn)
	}
}

// Register gives an op its gradient rule, for the whole process.
func Register(op string, rule Rule) error {
	if _, err := customdevice.LookupOp(op); err != nil {
		return err
	}
	if rule == nil {
		return invalid.Argument("the gradient rule of %s is nil", op)
	}
	rulesMu.Lock()
	defer rulesMu.Unlock()
	if rules[op] != nil || isConstantIn(op, 0) {
		return tensor.Errorf(tensor.AlreadyExists, "op %s already has a gradient rule; define an op of your own for another", op)
	}
	rules[op] = rule
	return nil
}

func ruleOf(op string) Rule {
	rulesMu.RLock()
	defer rulesMu.RUnlock()
	return rules[op]
}

// firstConstant gives the operand from which on an op stops gradients.
var firstConstant = map[string]int{
	"StopGradient": 0, "RandomUniform": 0, "RandomNormal": 0, "RandomAt": 0, "ReluGradient": 1,
	"CreateVariable": 0, "ReadVariable": 0, "AssignVariable": 0, "AssignAddVariable": 0, "AssignSubVariable": 0, "DestroyVariable": 0,
}

func isConstantIn(op string, operand int) bool {
	if first, constant := firstConstant[op]; constant {
		return operand >= first
	}
	def, err := customdevice.LookupOp(op)
	return err == nil && !def.Reads(operand)
}

// A partial gives one operand's gradient from g, that of the op's only result.
type partial func(s *ops.Scope, c *Call, g ops.Handle) ops.Handle

// byOperand makes a rule from a partial for each operand, which is nil if it has no gradient. It computes only
// those that are wanted, and undoes the operands' broadcasting.
func byOperand(partials ...partial) Rule {
	return func(s *ops.Scope, c *Call) []ops.Handle {
		gradients := make([]ops.Handle, len(partials))
		for i, p := range partials {
			if !c.Wanted[i] {
				continue
			}
			if gradients[i] = p(s, c, c.Gradients[0]); !gradients[i].Type().Fits(c.Operands[i].Type()) {
				gradients[i] = ops.SumLike(s, gradients[i], c.Operands[i])
			}
		}
		return gradients
	}
}

func same(_ *ops.Scope, _ *Call, g ops.Handle) ops.Handle { return g }
