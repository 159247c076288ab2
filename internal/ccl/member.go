package ccl

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/tensor"
)

// A fabric connects members: in shared memory, or over a transport.
type fabric interface {
	link(p *place) link
	// interrupt fails the member's calls that are under way.
	interrupt(m *member, cause error)
	// leave tells everyone that the member, whose calls are all over, is gone.
	leave(m *member, places []*place, cause error)
	report(ctx context.Context) Report
}

// A member is one participant, over all the groups that it is in.
type member struct {
	*Config
	fabric   fabric
	schedule *schedule
	rank     int
	busy     atomic.Bool

	mu         sync.Mutex
	places     map[*place]bool
	inside     []*place // those with a call under way
	oneInside  [1]*place
	last       *summary
	background []*Pending // not yet waited for
	left       bool
	cause      error
	_          cacheLine
}

// A summary keeps enough of a finished call to describe it, at no cost until then.
type summary struct {
	Call
	dtype  tensor.DType
	length int
	err    error
}

func (m *member) join(id groupID, ranks []int, rank int, parent *place) *place {
	p := &place{member: m, parent: parent, id: id, ranks: ranks, rank: rank}
	p.request.signature, p.request.buffers = p.request.shortSignature[:0], p.request.oneBuffer[:0]
	p.link = m.fabric.link(p)
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.places == nil {
		m.places = map[*place]bool{}
	}
	m.places[p] = true
	return p
}

// forget reports whether the member was still in the place's group.
func (m *member) forget(p *place) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	known := m.places[p] && !m.left
	delete(m.places, p)
	p.left = true
	return known
}

func (m *member) errLeft() error {
	return tensor.Errorf(tensor.FailedPrecondition, "member %d has left the group", m.rank)
}

func (m *member) begin(p *place) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.left || p.left {
		return m.errLeft()
	}
	if m.inside == nil {
		m.inside = m.oneInside[:0]
	}
	m.inside = append(m.inside, p)
	p.underWay = &p.summaries[p.rounds%2] // the other may be the member's last
	p.underWay.Call = p.request.Call
	p.underWay.Table, p.underWay.dtype, p.underWay.length, p.underWay.err = nil, 0, 0, nil // the table is the caller's
	for i := range p.request.buffers {
		p.underWay.dtype, p.underWay.length = p.request.buffers[i].dtype, p.underWay.length+p.request.buffers[i].length()
	}
	return nil
}

func (m *member) end(p *place, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	i := slices.Index(m.inside, p)
	m.inside[i], m.inside = m.inside[len(m.inside)-1], m.inside[:len(m.inside)-1]
	m.last, p.underWay.err = p.underWay, err
}

// leave waits for the calls in the background only if the caller cannot be one of them.
func (m *member) leave(cause error, wait bool) {
	if cause == nil && wait {
		_ = m.forgotten() // the caller chose not to ask
	}
	m.mu.Lock()
	already := m.left
	if !already {
		m.left, m.cause = true, cause
	}
	m.mu.Unlock()
	if !already {
		m.fabric.interrupt(m, cause)
	}
	if !wait {
		return
	}
	_ = m.forgotten() // the cause says more
	m.mu.Lock()
	places, cause := slices.Collect(maps.Keys(m.places)), m.cause
	m.places = nil
	m.mu.Unlock()
	if len(places) > 0 {
		m.fabric.leave(m, places, cause)
	}
}
