package backprop

import (
	"maps"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
)

// BuiltInOps are listed before any test can register another.
var BuiltInOps = customdevice.Ops()

// IsConstantIn reports whether an op stops the gradient of an operand.
var IsConstantIn = isConstantIn

// WatchRules has each rule report its calls until stop is called, and returns the ops that have one.
func WatchRules(report func(*Call)) (ruled []string, stop func()) {
	rulesMu.Lock()
	defer rulesMu.Unlock()
	plain := maps.Clone(rules)
	for op, rule := range plain {
		rules[op] = func(s *ops.Scope, c *Call) []ops.Handle {
			report(c)
			return rule(s, c)
		}
	}
	return slices.Collect(maps.Keys(plain)), func() {
		rulesMu.Lock()
		defer rulesMu.Unlock()
		maps.Copy(rules, plain)
	}
}
