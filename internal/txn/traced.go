package txn

import (
	"slices"

	"github.com/lockstep/lockstep/internal/step"
)

// These take variables in and out of a graph, with no op for each.

// Assignments returns the cells that the step has assigned so far, and their values.
func Assignments(s *step.Scope) (assigned []*Cell, values []step.Handle) {
	t := step.Attached[transaction](s)
	if t == nil {
		return nil, nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, u := range t.order {
		if u.assigns() {
			assigned, values = append(assigned, u.cell), append(values, u.assigned)
		}
	}
	return assigned, values
}

// Discard forgets the step's assignments so far, so that it can succeed and change nothing.
func Discard(s *step.Scope) {
	t := step.Attached[transaction](s)
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, u := range t.order {
		u.Assign(step.Handle{})
	}
}

// HasRead reports whether any of the handles is the step's read of one of the cells.
func HasRead(s *step.Scope, cells []*Cell, as []step.Handle) bool {
	t := step.Attached[transaction](s)
	if t == nil {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.ContainsFunc(cells, func(c *Cell) bool {
		return t.uses[c] != nil && slices.ContainsFunc(t.uses[c].reads, func(h step.Handle) bool { return slices.Contains(as, h) })
	})
}

// Exchange gives call the values of the cells that it reads, and takes the next values of those that it assigns.
func Exchange(s *step.Scope, read, assigned []*Cell, call func(current []step.Handle) (next []step.Handle)) error {
	t := step.Attach[transaction](s)
	if t == nil {
		return s.Err()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	current := make([]step.Handle, len(read))
	for i, c := range read {
		u, err := t.useOf(s, c)
		if err != nil {
			return err
		}
		current[i] = u.Current()
	}
	for i, next := range call(current) {
		u, err := t.useOf(s, assigned[i])
		if err != nil {
			return err
		}
		u.Assign(s.Keep(next))
	}
	return nil
}
