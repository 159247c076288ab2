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

func (u *use) replace(next ops.Handle) {
	u.assigned.Release()
	u.assigned, u.latestRead = next, ops.Handle{}
}

func (t *transaction) useOf(s *ops.Scope, v *Variable) (*use, error) {
	if t.finished {
		return nil, tensor.Errorf(tensor.FailedPrecondition, "the scope's Run has returned; start another")
	}
	if u := t.uses[v]; u != nil {
		return u, nil
	}
	u := &use{variable: v}
	if core.Traced(s) { // each call of the trace is part of a real transaction
		u.snapshot = core.Import(s, v, v.typ)
	} else {
		if !t.started {
			t.started, t.time = true, history.open()
		}
		u.snapshot = history.valueAt(v, t.time)
	}
	if t.uses == nil {
		t.uses = map[*Variable]*use{}
	}
	if u.snapshot.IsZero() {
		return nil, v.errDestroyed()
	}
	t.uses[v], t.order = u, append(t.order, u)
	return u, nil
}

// Finish implements [steps.Participant].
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
