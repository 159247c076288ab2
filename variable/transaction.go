package variable

import (
	"sync"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A transaction is one step's dealings with variables.
type transaction struct {
	mu       sync.Mutex
	started  bool
	finished bool
	time     uint64 // of the snapshot
	uses     map[*Variable]*use
	order    []*use
}

// A use is a transaction's view of one variable.
type use struct {
	variable   *Variable
	snapshot   ops.Handle
	depends    bool // the step has seen the snapshot
	assigned   ops.Handle
	latestRead ops.Handle // until the next assignment
	reads      []ops.Handle
}

func (u *use) current() ops.Handle {
	if !u.assigned.IsZero() {
		return u.assigned
	}
	u.depends = true
	return u.snapshot
}

func (t *transaction) useOf(v *Variable) (*use, error) {
	if t.finished {
		return nil, tensor.Errorf(tensor.FailedPrecondition, "the scope's Run has returned; start another")
	}
	if u := t.uses[v]; u != nil {
		return u, nil
	}
	if !t.started {
		t.started, t.time, t.uses = true, history.open(), map[*Variable]*use{}
	}
	u := &use{variable: v, snapshot: history.valueAt(v, t.time)}
	if u.snapshot.IsZero() {
		return nil, v.errDestroyed()
	}
	t.uses[v], t.order = u, append(t.order, u)
	return u, nil
}

// Finish implements [ops.Participant].
func (t *transaction) Finish(stepErr error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.finished = true
	if !t.started {
		return nil
	}
	defer history.close(t.time)
	if stepErr != nil {
		return nil
	}
	return history.commit(t.time, t.order)
}

// Assigned returns the variables that the step has assigned so far.
func Assigned(s *ops.Scope) (assigned []*Variable) {
	t := ops.Attach[transaction](s)
	if t == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, u := range t.order {
		if !u.assigned.IsZero() {
			assigned = append(assigned, u.variable)
		}
	}
	return assigned
}
