package variable

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/bridge"
	"github.com/lockstep/lockstep/internal/steps"
	"github.com/lockstep/lockstep/ops"
)

var core = bridge.Ops.(interface {
	Traced(*ops.Scope) bool
	Import(s *ops.Scope, key any, t customdevice.Type) ops.Handle
})

func init() { bridge.Variables = internals{} }

// A internals lets package function take variables in and out of a graph, with no op for each.
type internals struct{}

// Assignments returns the variables that the step has assigned so far, and their values.
func (internals) Assignments(s *ops.Scope) (assigned []*Variable, values []ops.Handle) {
	t := steps.Attach[transaction](s)
	if t == nil {
		return nil, nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, u := range t.order {
		if !u.assigned.IsZero() {
			assigned, values = append(assigned, u.variable), append(values, u.assigned)
		}
	}
	return assigned, values
}

// HasRead reports whether any of the handles is the step's read of one of the variables.
func (internals) HasRead(s *ops.Scope, variables []*Variable, as []ops.Handle) bool {
	t := steps.Attach[transaction](s)
	if t == nil {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.ContainsFunc(variables, func(v *Variable) bool {
		return t.uses[v] != nil && slices.ContainsFunc(t.uses[v].reads, func(h ops.Handle) bool { return slices.Contains(as, h) })
	})
}

// Exchange gives call the values of the variables that it reads, and takes the next values of those that it assigns.
func (internals) Exchange(s *ops.Scope, read, assigned []*Variable, call func(current []ops.Handle) (next []ops.Handle)) error {
	t := steps.Attach[transaction](s)
	if t == nil {
		return s.Err()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	current := make([]ops.Handle, len(read))
	for i, v := range read {
		u, err := t.useOf(s, v)
		if err != nil {
			return err
		}
		current[i] = u.current()
	}
	for i, next := range call(current) {
		u, err := t.useOf(s, assigned[i])
		if err != nil {
			return err
		}
		u.replace(s.Keep(next))
	}
	return nil
}
