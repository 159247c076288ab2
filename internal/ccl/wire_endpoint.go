package ccl

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

// noticeTimeout bounds the sending of a notice, which a member that is frozen would never take.
const noticeTimeout = 5 * time.Second

// An endpoint is the backend of one member over a transport. Messages come in through dispatch, on the node's listener
// or on the goroutine of a sender in this process, so dispatch must never wait.
type endpoint struct {
	// These never change.
	*node
	member      *member
	world, size int
	ranks       []int // all of the world's
	peers       *peerTable
	worldLayout func() *layout // of the groups that have all members in order

	// responders answer status queries. One starts only under mu while ctx lasts, and stop is called under mu, so none
	// starts once leave waits for them.
	ctx        context.Context // ends when the member has left
	stop       context.CancelFunc
	responders errgroup.Group

	mu        sync.Mutex // guards the fields below, and the inboxes; it is taken before the peerTable's
	inboxes   map[groupID]*inbox
	broken    error                 // why no call can succeed
	queries   map[uint64]chan reply // that are awaiting replies, by number
	lastQuery uint64
}

func newEndpoint(n *node, index int, w *world, rank int) *endpoint {
	e := &endpoint{node: n, world: index, peers: w.peerTable, worldLayout: w.layout, ranks: w.ranks, size: len(w.ranks), inboxes: map[groupID]*inbox{}, queries: map[uint64]chan reply{}}
	e.member = &member{Config: &n.Config, backend: e, detector: &deadlockDetector{}, rank: rank}
	e.ctx, e.stop = context.WithCancel(context.Background())
	return e
}

func (e *endpoint) link(ms *membership) link {
	e.mu.Lock()
	defer e.mu.Unlock()
	w := &wireLink{endpoint: e, membership: ms, inbox: e.inbox(ms.id), layout: e.layoutOf(ms)}
	if ms.parent != nil {
		w.parent = ms.parent.link.(*wireLink).peers
	}
	w.peers = e.peers.register(w)
	return w
}

// layoutOf puts off working it out, since many groups are left unused.
func (e *endpoint) layoutOf(ms *membership) func() *layout {
	switch {
	case e.version == version1: // where each member is as if it had a process to itself
		return sync.OnceValue(func() *layout { return newLayout(ms.ranks, e.member.rank) })
	case &ms.ranks[0] == &e.ranks[0]:
		return e.worldLayout
	}
	return sync.OnceValue(func() *layout {
		owners := make([]int, len(ms.ranks))
		for i, rank := range ms.ranks {
			owners[i] = e.peers.owners[rank]
		}
		return newLayout(owners, e.rank)
	})
}

// neighbour returns the endpoint of a member in this process.
func (e *endpoint) neighbour(rank int) *endpoint { return e.worlds[e.world].Load().endpoints[rank] }

// inbox needs the mutex.
func (e *endpoint) inbox(id groupID) *inbox {
	if e.inboxes[id] == nil {
		e.inboxes[id] = newInbox()
	}
	return e.inboxes[id]
}

func (e *endpoint) dispatch(m message) {
	switch from := m.from; m.typ {
	case msgGoodbye:
		e.peers.markGone(from, departure{err: errDeparted(from, m.cause()), status: goneBecause(m.cause())})
	case msgLeft:
		for _, w := range e.peers.markLeft(m.group, from, departure{err: errDeparted(from, m.cause()), from: m.round}) {
			w.endpoint.dropInbox(m.group)
		}
	case msgQuery:
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.ctx.Err() == nil {
			e.responders.Go(func() error { return e.handleQuery(from, m) })
		}
	case msgReply:
		e.handleReply(from, m)
	default:
		e.mu.Lock()
		defer e.mu.Unlock()
		if in := e.inboxes[m.group]; in != nil {
			in.add(m)
		} else if !e.peers.isForgotten(m.group) {
			e.inbox(m.group).add(m)
		}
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

// send encodes the header in the scratch memory, which may be nil.
func (e *endpoint) send(ctx context.Context, to int, h header, scratch, payload []byte) error {
	h.world, h.from, h.to = e.world, e.member.rank, to
	return e.node.send(ctx, h, scratch, payload)
}

// notify sends a message to those of the given members that are not gone.
func (e *endpoint) notify(ctx context.Context, ranks []int, h header, payload []byte) {
	e.multicast(ctx, slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool {
		_, gone := e.peers.whyGone(rank)
		return gone || rank == e.member.rank
	}), h, payload)
}

// announce sends news for the peerTable once to each process that has one of the given members, this one included.
func (e *endpoint) announce(ranks []int, h header, payload []byte) {
	e.multicast(e.ctx, e.peers.onePerProcess(ranks), h, payload)
}

// multicast waits for no member longer than a notice may take. One that misses the message has its timeout.
func (e *endpoint) multicast(ctx context.Context, ranks []int, h header, payload []byte) {
	ctx, cancel := context.WithTimeout(ctx, min(noticeTimeout, e.timeout))
	defer cancel()
	var sending errgroup.Group // with no context or limit, so that a member that is lost or frozen holds up no other
	for _, rank := range ranks {
		if e.peers.owners[rank] == e.peers.owners[e.member.rank] {
			_ = e.send(ctx, rank, h, nil, payload) // which never waits
		} else {
			sending.Go(func() error { return e.send(ctx, rank, h, nil, payload) })
		}
	}
	_ = sending.Wait()
}

func (e *endpoint) interrupt(m *member, cause error) { e.fail(errDeparted(m.rank, cause)) }

func (e *endpoint) leave(_ *member, memberships []*membership, cause error) {
	// Pairs go first: leaving their group speaks for any that has not.
	for _, pairs := range []bool{true, false} {
		for _, ms := range memberships {
			if pairs == (ms.parent != nil) {
				ms.link.leave(cause)
			}
		}
	}
	h, payload := withCause(header{typ: msgGoodbye}, cause)
	e.announce(e.ranks, h, payload)
	e.mu.Lock()
	e.stop()
	e.mu.Unlock()
	_ = e.responders.Wait() // a member without a reply reports that this one does not answer
	e.release()
}
