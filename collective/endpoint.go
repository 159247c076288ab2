package collective

import (
	"context"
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

	ctx     context.Context // ends when the member has left
	stop    context.CancelFunc
	workers sync.WaitGroup

	mu        sync.Mutex
	inboxes   map[groupID]*inbox
	gone      map[int]absence
	broken    error // why no call can succeed
	questions map[uint64]chan reply
	asked     uint64
}

// An absence is why a member will make no more calls.
type absence struct {
	err    error // for the calls that would wait for it
	status string
	from   uint64 // the first round that it misses
}

// An inbox holds what has arrived for one group, which this member may not have joined yet.
type inbox struct {
	entered, finished uint64 // counts of this member's rounds
	data              map[sender][]message
	aborts            map[uint64]error
	left              map[int]absence
	interrupted       error
	closedFor         []int // the group's members, once this one has left it
	changed           chan struct{}
}

type sender struct {
	round uint64
	rank  int
}

func newEndpoint(n *node, plane, rank, size int) *endpoint {
	e := &endpoint{node: n, plane: plane, size: size, inboxes: map[groupID]*inbox{}, gone: map[int]absence{}, questions: map[uint64]chan reply{}}
	e.member = &member{config: &n.config, fabric: e, schedule: &schedule{}, rank: rank}
	e.ctx, e.stop = context.WithCancel(context.Background())
	return e
}

func (e *endpoint) link(p *place) link {
	e.mu.Lock()
	defer e.mu.Unlock()
	w := &wire{endpoint: e, place: p, inbox: e.inbox(p.id)}
	if p.parent != nil {
		w.parent = p.parent.link.(*wire).inbox
	}
	return w
}

// inbox needs the mutex.
func (e *endpoint) inbox(id groupID) *inbox {
	if e.inboxes[id] == nil {
		e.inboxes[id] = &inbox{data: map[sender][]message{}, aborts: map[uint64]error{}, left: map[int]absence{}, changed: make(chan struct{}, 1)}
	}
	return e.inboxes[id]
}

// dropIfOver forgets a group that everyone has left. It needs the mutex.
func (e *endpoint) dropIfOver(id groupID, in *inbox) {
	if in.closedFor == nil {
		return
	}
	for _, rank := range in.closedFor {
		if rank != e.member.rank && in.left[rank].err == nil && e.gone[rank].err == nil {
			return
		}
	}
	delete(e.inboxes, id)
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
		e.markGone(from, absence{err: departure(from, m.cause()), status: goneBecause(m.cause())})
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
		case m.purpose == forLeft:
			in.left[from] = absence{err: departure(from, m.cause()), from: m.round}
			e.signalAll() // sends within the group wait on other inboxes
			e.dropIfOver(m.group, in)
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

func (e *endpoint) markGone(rank int, why absence) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if _, known := e.gone[rank]; !known {
		e.gone[rank] = why
		e.signalAll()
	}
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

// notify sends a message to the given members at once. One that misses it has its timeout.
func (e *endpoint) notify(ctx context.Context, ranks []int, h header, payload []byte) {
	ctx, cancel := context.WithTimeout(ctx, min(noticeTimeout, e.timeout))
	defer cancel()
	var sending sync.WaitGroup
	for _, rank := range ranks {
		e.mu.Lock()
		_, gone := e.gone[rank]
		e.mu.Unlock()
		if rank != e.member.rank && !gone {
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
	e.notify(e.ctx, allRanks(e.size), h, payload)
	e.mu.Lock()
	e.stop()
	e.mu.Unlock()
	e.workers.Wait()
	e.release()
}
