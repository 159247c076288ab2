package txn

import (
	"slices"
	"sync"

	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/tensor"
)

// A transaction is one step's dealings with variables.
type transaction struct {
	mu       sync.Mutex // guards the rest; taken before the step's and the history's
	started  bool
	finished bool
	time     uint64 // of the snapshot
	ticket   uint64 // its place among the transactions that assign, from 1, once it is prepared
	uses     map[*Cell]*Use
	order    []*Use
	created  *Use // a variable that nobody else can see yet
}

var _ step.Preparer = (*transaction)(nil)

// A Use is a transaction's view of one variable. The transaction's mutex guards it.
type Use struct {
	cell       *Cell
	snapshot   step.Handle
	depends    bool // the step has seen the snapshot
	assigned   step.Handle
	latestRead step.Handle // until the next assignment
	reads      []step.Handle
}

func (u *Use) assigns() bool { return !u.assigned.IsZero() }

// Current returns the variable's value as the step sees it.
func (u *Use) Current() step.Handle {
	if u.assigns() {
		return u.assigned
	}
	u.depends = true
	return u.snapshot
}

// Assign takes over a kept handle as the variable's next value.
func (u *Use) Assign(next step.Handle) {
	u.assigned.Release()
	u.assigned, u.latestRead = next, step.Handle{}
}

// Read returns the step's read of the current value. If there is none that can be used, it has read make one.
func (u *Use) Read(read func(current step.Handle) step.Handle) step.Handle {
	if u.latestRead.Err() != nil {
		u.latestRead = read(u.Current())
		u.reads = append(u.reads, u.latestRead)
	}
	return u.latestRead
}

// Reads returns all of the step's reads so far.
func (u *Use) Reads() []step.Handle { return slices.Clip(u.reads) }

// With calls f with the step's view of a cell. It fails if the step is over, or the cell has been destroyed.
func With(s *step.Scope, c *Cell, f func(*Use)) error {
	t := step.Attach[transaction](s)
	if t == nil {
		return s.Err()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	u, err := t.useOf(s, c)
	if err == nil {
		f(u)
	}
	return err
}

func (t *transaction) useOf(s *step.Scope, c *Cell) (*Use, error) {
	if t.finished {
		return nil, tensor.Errorf(tensor.FailedPrecondition, "the scope's Run has returned; start another")
	}
	if u := t.uses[c]; u != nil {
		return u, nil
	}
	u := &Use{cell: c}
	switch { // each call of a trace is part of a real transaction
	case s.Traced() && c.Sharded:
		u.snapshot = s.ImportSharded(c, c.Type)
	case s.Traced():
		u.snapshot = s.Import(c, c.Type)
	default:
		if !t.started {
			t.started, t.time = true, history.open()
		}
		u.snapshot = history.valueAt(c, t.time)
	}
	if t.uses == nil {
		t.uses = map[*Cell]*Use{}
	}
	if u.snapshot.IsZero() {
		return nil, c.errDestroyed()
	}
	t.uses[c], t.order = u, append(t.order, u)
	return u, nil
}

// Prepare implements [step.Preparer].
func (t *transaction) Prepare(write func(variable string, value step.Handle)) (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.finished = true
	if t.created != nil {
		write(t.created.cell.Name, t.created.assigned)
	}
	if !t.started || !slices.ContainsFunc(t.order, (*Use).assigns) {
		return nil
	}
	t.ticket, err = history.prepare(t.time, t.order)
	if err != nil {
		return err
	}
	for _, u := range t.order {
		if u.assigns() {
			write(u.cell.Name, u.assigned)
		}
	}
	return nil
}

// Finish implements [step.Participant].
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
