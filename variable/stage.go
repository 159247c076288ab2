package variable

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/staging"
	"github.com/lockstep/lockstep/ops"
)

var core = staging.Ops.(interface {
	Traced(*ops.Scope) bool
	Import(s *ops.Scope, key any, t customdevice.Type) ops.Handle
})

func init() { staging.Variables = stager{} }

// A stager lets package function take variables in and out of a graph, with no op for each.
type stager struct{}

// Assignments returns the variables that the step has assigned so far, and their values.
func (stager) Assignments(s *ops.Scope) (assigned []*Variable, values []ops.Handle) {
	t := ops.Attach[transaction](s)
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
func (stager) HasRead(s *ops.Scope, variables []*Variable, as []ops.Handle) bool {
	t := ops.Attach[transaction](s)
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
func (stager) Exchange(s *ops.Scope, read, assigned []*Variable, call func(current []ops.Handle) (next []ops.Handle)) error {
	t := ops.Attach[transaction](s)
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
