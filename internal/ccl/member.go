package ccl

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/tensor"
)

// A backend connects members: in shared memory, or over a transport. Its methods are called without the member's mutex,
// and may overlap.
type backend interface {
	link(ms *membership) link
	// interrupt fails the member's calls that are under way.
	interrupt(m *member, cause error)
	// leave tells everyone that the member, whose calls are all over, is gone.
	leave(m *member, memberships []*membership, cause error)
	report(ctx context.Context) Report
}

// A member is one participant, over all the groups that it is in. Its goroutines are the user's, and one for each
// started call.
type member struct {
	*Config
	backend  backend
	detector *deadlockDetector
	rank     int         // in the outermost group
	busy     atomic.Bool // held through a plain call, a Start or a Wait, so that one which overlaps it is refused

	mu          sync.Mutex // guards the fields below, and is never held while waiting
	memberships map[*membership]bool
	active      []*membership  // those with a call under way
	oneActive   [1]*membership // holds active at first, which saves an allocation
	last        *summary
	background  []*Pending // not yet waited for
	left        bool
	cause       error // why it has left
	_           cacheLine
}

// A summary keeps enough of a finished call to describe it, at no cost until then.
type summary struct {
	Call
	dtype  tensor.DType
	length int
	err    error
}

func (m *member) join(id groupID, ranks []int, rank int, parent *membership) *membership {
	ms := &membership{member: m, parent: parent, id: id, ranks: ranks, rank: rank}
	ms.request.signature, ms.request.buffers = ms.request.shortSignature[:0], ms.request.oneBuffer[:0]
	ms.link = m.backend.link(ms)
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.memberships == nil {
		m.memberships = map[*membership]bool{}
	}
	m.memberships[ms] = true
	return ms
}

// remove reports whether the member was still in the group.
func (m *member) remove(ms *membership) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	known := m.memberships[ms] && !m.left
	delete(m.memberships, ms)
	ms.left = true
	return known
}

func (m *member) errLeft() error {
	return tensor.Errorf(tensor.FailedPrecondition, "member %d has left the group", m.rank)
}

func (m *member) begin(ms *membership) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.left || ms.left {
		return m.errLeft()
	}
	if m.active == nil {
		m.active = m.oneActive[:0]
	}
	m.active = append(m.active, ms)
	ms.current = &ms.summaries[ms.rounds%2] // the other may be the member's last
	ms.current.Call = ms.request.Call
	ms.current.Table, ms.current.dtype, ms.current.length, ms.current.err = nil, 0, 0, nil // the table is the caller's
	for i := range ms.request.buffers {
		ms.current.dtype, ms.current.length = ms.request.buffers[i].dtype, ms.current.length+ms.request.buffers[i].length()
	}
	return nil
}

func (m *member) end(ms *membership, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	i := slices.Index(m.active, ms)
	m.active[i], m.active = m.active[len(m.active)-1], m.active[:len(m.active)-1]
	m.last, ms.current.err = ms.current, err
}

// leave waits for the calls in the background only if the caller cannot be one of them.
func (m *member) leave(cause error, wait bool) {
	if cause == nil && wait {
		_ = m.waitAll() // the caller chose not to ask
	}
	m.mu.Lock()
	already := m.left
	if !already {
		m.left, m.cause = true, cause
	}
	m.mu.Unlock()
	if !already {
		m.backend.interrupt(m, cause)
	}
	if !wait {
		return
	}
	_ = m.waitAll() // the cause says more
	m.mu.Lock()
	memberships, cause := slices.Collect(maps.Keys(m.memberships)), m.cause
	m.memberships = nil
	m.mu.Unlock()
	if len(memberships) > 0 {
		m.backend.leave(m, memberships, cause)
	}
}
