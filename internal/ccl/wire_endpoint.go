package ccl

import (
	"context"
	"slices"
	"sync"
	"time"
)

// noticeTimeout bounds the sending of a notice, which a member that is frozen would never take.
const noticeTimeout = 5 * time.Second

// An endpoint is the fabric of one member over a transport.
type endpoint struct {
	*node
	member      *member
	plane, size int
	ranks       []int // all of the plane's
	roster      *roster

	ctx     context.Context // ends when the member has left
	stop    context.CancelFunc
	workers sync.WaitGroup

	mu        sync.Mutex // guards the fields below, and the inboxes
	inboxes   map[groupID]*inbox
	broken    error // why no call can succeed
	questions map[uint64]chan reply
	asked     uint64
}

// An inbox holds what has arrived for one group, which this member may not have joined yet.
type inbox struct {
	entered, finished uint64 // counts of this member's rounds
	data              map[sender][]message
	aborts            map[uint64]error
	interrupted       error
	changed           chan struct{}
}

type sender struct {
	round uint64
	rank  int
}

func newEndpoint(n *node, index int, p *plane, rank int) *endpoint {
	e := &endpoint{node: n, plane: index, roster: p.roster, ranks: p.ranks, size: len(p.ranks), inboxes: map[groupID]*inbox{}, questions: map[uint64]chan reply{}}
	e.member = &member{Config: &n.Config, fabric: e, schedule: &schedule{}, rank: rank}
	e.ctx, e.stop = context.WithCancel(context.Background())
	return e
}

func (e *endpoint) link(p *place) link {
	e.mu.Lock()
	defer e.mu.Unlock()
	w := &wire{endpoint: e, place: p, inbox: e.inbox(p.id)}
	if p.parent != nil {
		w.parent = p.parent.link.(*wire).attendance
	}
	w.attendance = e.roster.enter(w)
	return w
}

// inbox needs the mutex.
func (e *endpoint) inbox(id groupID) *inbox {
	if e.inboxes[id] == nil {
		e.inboxes[id] = &inbox{data: map[sender][]message{}, aborts: map[uint64]error{}, changed: make(chan struct{}, 1)}
	}
	return e.inboxes[id]
}

func (in *inbox) signal() {
	select {
	case in.changed <- struct{}{}:
	default:
	}
}

func (e *endpoint) dispatch(m message) {
	switch from := m.from; m.purpose {
	case forGoodbye:
		e.roster.markGone(from, absence{err: departure(from, m.cause()), status: goneBecause(m.cause())})
	case forLeft:
		for _, w := range e.roster.markLeft(m.group, from, absence{err: departure(from, m.cause()), from: m.round}) {
			w.endpoint.dropInbox(m.group)
		}
	case forQuestion:
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.ctx.Err() == nil {
			e.workers.Go(func() { e.answer(from, m) })
		}
	case forAnswer:
		e.hear(from, m)
	default:
		e.mu.Lock()
		defer e.mu.Unlock()
		in := e.inbox(m.group)
		switch {
		case m.round < in.finished: // left over from a round that failed
			m.release()
		case m.purpose == forData:
			key := sender{m.round, from}
			in.data[key] = append(in.data[key], m)
		case in.aborts[m.round] == nil:
			in.aborts[m.round] = m.cause()
		}
		in.signal()
	}
}

// dropInbox forgets a group that everyone has left.
func (e *endpoint) dropInbox(id groupID) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.inboxes, id)
}

func (e *endpoint) fail(err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.broken == nil {
		e.broken = err
		e.signalAll()
	}
}

func (e *endpoint) signalAll() {
	for _, in := range e.inboxes {
		in.signal()
	}
}

func (e *endpoint) send(ctx context.Context, to int, h header, payload []byte) error {
	h.plane, h.from, h.to = e.plane, e.member.rank, to
	return e.node.send(ctx, h, payload)
}

// notify sends a message to those of the given members that are not gone.
func (e *endpoint) notify(ctx context.Context, ranks []int, h header, payload []byte) {
	e.sendAtOnce(ctx, slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool {
		_, gone := e.roster.whyGone(rank)
		return gone || rank == e.member.rank
	}), h, payload)
}

// announce sends news for the roster once to each process that has one of the given members, this one included.
func (e *endpoint) announce(ranks []int, h header, payload []byte) {
	e.sendAtOnce(e.ctx, e.roster.delegates(ranks), h, payload)
}

// sendAtOnce waits for no member longer than a notice may take. One that misses the message has its timeout.
func (e *endpoint) sendAtOnce(ctx context.Context, ranks []int, h header, payload []byte) {
	ctx, cancel := context.WithTimeout(ctx, min(noticeTimeout, e.timeout))
	defer cancel()
	var sending sync.WaitGroup
	for _, rank := range ranks {
		if e.roster.owners[rank] == e.roster.owners[e.member.rank] {
			_ = e.send(ctx, rank, h, payload) // which never waits
		} else {
			sending.Go(func() { _ = e.send(ctx, rank, h, payload) })
		}
	}
	sending.Wait()
}

func (e *endpoint) interrupt(m *member, cause error) { e.fail(departure(m.rank, cause)) }

func (e *endpoint) leave(_ *member, places []*place, cause error) {
	// Pairs go first: leaving their group speaks for any that has not.
	for _, pairs := range []bool{true, false} {
		for _, p := range places {
			if pairs == (p.parent != nil) {
				p.link.leave(cause)
			}
		}
	}
	h, payload := withCause(header{purpose: forGoodbye}, cause)
	e.announce(e.ranks, h, payload)
	e.mu.Lock()
	e.stop()
	e.mu.Unlock()
	e.workers.Wait()
	e.release()
}
