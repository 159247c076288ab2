package ops

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/step"
)

type attrs = customdevice.Attrs

// Apply runs the op of the given name, which has one result. It is how ops from [customdevice.Register] are called.
func Apply(s *Scope, name string, attrs customdevice.Attrs, operands ...Handle) Handle {
	var result [1]Handle
	s.engine().Issue(step.Handles(result[:]), name, attrs.Clone(), step.Handles(operands))
	return result[0]
}

// ApplyN is [Apply] for an op with n results. It returns n handles even if it fails.
func ApplyN(s *Scope, n int, name string, attrs customdevice.Attrs, operands ...Handle) []Handle {
	results := make([]Handle, max(n, 0))
	s.engine().Issue(step.Handles(results), name, attrs.Clone(), step.Handles(operands))
	return results
}

// apply runs a built-in op, and takes over attrs.
func apply(s *Scope, name string, attrs attrs, operands ...Handle) Handle {
	var result [1]Handle
	s.issue(result[:], name, attrs, operands)
	return result[0]
}

func (s *Scope) issue(results []Handle, name string, attrs attrs, operands []Handle) {
	s.engine().Issue(step.Handles(results), catalog.Own(name), attrs, step.Handles(operands))
}
