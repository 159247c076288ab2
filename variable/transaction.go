package variable

import (
	"slices"
	"sync"

	"github.com/lockstep/lockstep/internal/steps"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A transaction is one step's dealings with variables.
type transaction struct {
	mu       sync.Mutex
	started  bool
	finished bool
	time     uint64 // of the snapshot
	ticket   uint64 // its place among the transactions that assign, from 1, once it is prepared
	uses     map[*Variable]*use
	order    []*use
	created  *use // a variable that nobody else can see yet
}

var _ steps.Preparer = (*transaction)(nil)

// A use is a transaction's view of one variable.
type use struct {
	variable   *Variable
	snapshot   ops.Handle
	depends    bool // the step has seen the snapshot
	assigned   ops.Handle
	latestRead ops.Handle // until the next assignment
	reads      []ops.Handle
}

func (u *use) assigns() bool { return !u.assigned.IsZero() }

func (u *use) current() ops.Handle {
	if u.assigns() {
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

// Prepare implements [steps.Preparer].
func (t *transaction) Prepare(write func(variable string, value ops.Handle)) (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.finished = true
	if t.created != nil {
		write(t.created.variable.name, t.created.assigned)
	}
	if !t.started || !slices.ContainsFunc(t.order, (*use).assigns) {
		return nil
	}
	t.ticket, err = history.prepare(t.time, t.order)
	if err != nil {
		return err
	}
	for _, u := range t.order {
		if u.assigns() {
			write(u.variable.name, u.assigned)
		}
	}
	return nil
}

// Finish implements [steps.Participant].
func (t *transaction) Finish(stepErr error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.finished = true
	if t.ticket > 0 {
		history.decide(t.ticket, t.order, stepErr == nil)
	}
	if t.started {
		history.close(t.time)
	}
}
