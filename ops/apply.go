package ops

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/step"
)

type attrs = customdevice.Attrs

// Apply runs the op of the given name, which has one result. It is how ops from [customdevice.Register] are called.
func Apply(s *Scope, name string, attrs customdevice.Attrs, operands ...Handle) Handle {
	return apply(s, name, attrs.Clone(), operands...)
}

// ApplyN is [Apply] for an op with n results. It returns n handles even if it fails.
func ApplyN(s *Scope, n int, name string, attrs customdevice.Attrs, operands ...Handle) []Handle {
	results := make([]Handle, max(n, 0))
	s.issue(results, name, attrs.Clone(), operands)
	return results
}

// apply takes over attrs.
func apply(s *Scope, name string, attrs attrs, operands ...Handle) Handle {
	var result [1]Handle
	s.issue(result[:], name, attrs, operands)
	return result[0]
}

func (s *Scope) issue(results []Handle, name string, attrs attrs, operands []Handle) {
	s.engine().Issue(step.Handles(results), name, attrs, step.Handles(operands))
}
