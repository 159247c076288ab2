package backprop

import (
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A Call is an op on a tape. Its exported fields are those of autodiff.Call.
type Call struct {
	Name              string
	Attrs             customdevice.Attrs
	Operands, Results []ops.Handle
	Line              string // of the user's program

	Gradients []ops.Handle // zeros for a result that the target does not depend on
	Wanted    []bool       // for each operand, whether its gradient is

	segment *step.Segment // the innermost Recompute that it is in, or nil
}

// A Rule is autodiff.Rule.
type Rule func(s *ops.Scope, call *Call) []ops.Handle

var (
	rulesMu    sync.RWMutex
	rules      = map[string]Rule{} // of the built-in ops
	registered = map[string]Rule{}
)

func init() {
	for _, op := range catalog.All() {
		if op.Gradient == nil {
			continue
		}
		rules[op.Name] = builtInRule(op)
		for _, twin := range op.Twins() {
			rules[twin.Name] = builtInRule(twin)
		}
	}
}

// Register is autodiff.Register.
func Register(op string, rule Rule) error {
	if _, err := customdevice.LookupOp(op); err != nil {
		return err
	}
	if rule == nil {
		return invalid.Argument("the gradient rule of %s is nil", op)
	}
	rulesMu.Lock()
	defer rulesMu.Unlock()
	if lockedRuleOf(op) != nil || isConstantIn(op, 0) {
		return tensor.Errorf(tensor.AlreadyExists, "op %s already has a gradient rule; define an op of your own for another", op)
	}
	registered[op] = rule
	return nil
}

func ruleOf(op string) Rule {
	rulesMu.RLock()
	defer rulesMu.RUnlock()
	return lockedRuleOf(op)
}

// lockedRuleOf passes over the rule of a built-in op whose name a registered one has taken.
func lockedRuleOf(op string) Rule {
	if rule := rules[op]; rule != nil && catalog.Of(op).BuiltIn() {
		return rule
	}
	return registered[op]
}

func isConstantIn(op string, operand int) bool {
	def, err := customdevice.LookupOp(op)
	return err == nil && !def.Reads(operand) || catalog.Of(op).StopsGradient(operand)
}

func isDecomposed(op string) bool {
	def, err := customdevice.LookupOp(op)
	return err == nil && def.Decompose != nil
}

func errNoRule(call *Call, besides string) error {
	return tensor.Errorf(tensor.NotFound, "op %s, used at %s, has no gradient rule%s; give it one with autodiff.Register, or pass its result through ops.StopGradient",
		call.Name, call.Line, besides)
}
