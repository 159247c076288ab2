package collective

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// A plane is a set of members that can form groups.
const (
	processPlane  = iota // one member for each end of the transport
	expandedPlane        // several for each, from Expand
	planeCount
)

type plane struct {
	owners    []int             // the transport's rank of each member
	endpoints map[int]*endpoint // of the members in this process
}

// A node is one end of a transport, which this process's members share. Its goroutine always receives, so a send
// never waits for the program at the other end.
type node struct {
	config
	transport Transport
	rank      int
	planes    [planeCount]atomic.Pointer[plane]
	members   atomic.Int32 // that have not left
	stop      context.CancelFunc
	listening sync.WaitGroup
}

// Connect joins a group over a transport, which it takes over. The member must call [Comm.Leave] when it is done.
// [RunOver] does both.
func Connect(t Transport, options ...Option) (c *Comm, err error) {
	defer guard.Recover(&err)
	if t == nil {
		return nil, invalid.Argument("the transport is nil")
	}
	rank, size := t.Rank(), t.Size()
	settings, err := newConfig(size, options)
	if err == nil && (rank < 0 || rank >= size) {
		err = invalid.Argument("the transport's rank is %d; it must be from 0 to %d", rank, size-1)
	}
	if err != nil {
		return nil, errors.Join(err, t.Close())
	}
	ctx, stop := context.WithCancel(context.Background())
	n := &node{config: settings, transport: t, rank: rank, stop: stop}
	c = n.populate(processPlane, allRanks(size))[0]
	n.listening.Go(func() {
		err := n.listen(ctx)
		n.eachEndpoint(func(_ *plane, e *endpoint) {
			e.fail(tensor.Errorf(tensor.Unavailable, "member %d lost its transport: %w", e.member.rank, err))
		})
	})
	return c, nil
}

func (n *node) populate(index int, owners []int) (comms []*Comm) {
	p, ranks := &plane{owners, map[int]*endpoint{}}, allRanks(len(owners))
	for rank, owner := range owners {
		if owner == n.rank {
			e := newEndpoint(n, index, rank, len(owners))
			p.endpoints[rank], comms = e, append(comms, &Comm{place: e.member.join(rootGroup, ranks, rank, nil)})
		}
	}
	n.members.Add(int32(len(comms)))
	n.planes[index].Store(p)
	return comms
}

func (n *node) eachEndpoint(visit func(*plane, *endpoint)) {
	for i := range n.planes {
		if p := n.planes[i].Load(); p != nil {
			for _, e := range p.endpoints {
				visit(p, e)
			}
		}
	}
}

func (n *node) listen(ctx context.Context) (err error) {
	defer guard.Recover(&err)
	buffer, size := messageBuffers.Get().(*[]byte), n.transport.Size()
	// MPI may still write to the buffer of a receive that was given up, so only a transport's word lets it be reused.
	if _, ok := n.transport.(interface{ KeepsNoBuffer() }); ok {
		defer func() { messageBuffers.Put(buffer) }()
	}
	for {
		process, length, err := n.transport.Receive(ctx, *buffer)
		if process < 0 || process >= size || process == n.rank {
			return cmp.Or(err, errors.New("a message came from no other member"))
		}
		var m message
		if err == nil {
			m, err = decode((*buffer)[:length])
		}
		to := n.addressee(m.header, process)
		switch {
		case err != nil || to == nil:
			n.lose(process, cmp.Or(err, errUnreadable))
			continue
		case m.purpose == forData && length > MaxMessage/8:
			m.pooled, buffer = buffer, messageBuffers.Get().(*[]byte)
		default:
			m.payload = append(memory.New(len(m.payload))[:0], m.payload...)
		}
		to.dispatch(m)
	}
}

// addressee returns nil unless the message is from a member of that process, and for one of this.
func (n *node) addressee(h header, process int) *endpoint {
	if p := n.planes[h.plane].Load(); p != nil && h.from < len(p.owners) && p.owners[h.from] == process {
		return p.endpoints[h.to]
	}
	return nil
}

func (n *node) lose(process int, cause error) {
	code := tensor.Unavailable
	if errors.Is(cause, tensor.ResourceExhausted) { // which trying again would not mend
		code = tensor.ResourceExhausted
	}
	n.eachEndpoint(func(p *plane, e *endpoint) {
		for rank, owner := range p.owners {
			if owner == process {
				e.markGone(rank, absence{err: tensor.Errorf(code, "member %d is lost: %w", rank, cause), status: "is lost"})
			}
		}
	})
}

func (n *node) send(ctx context.Context, h header, payload []byte) (err error) {
	defer guard.Recover(&err)
	p := n.planes[h.plane].Load()
	to := p.endpoints[h.to]
	if to == nil {
		return n.transport.Send(ctx, p.owners[h.to], h.encode(), payload)
	}
	m := message{header: h}
	if h.purpose == forData && len(payload) > MaxMessage/8 {
		m.pooled = messageBuffers.Get().(*[]byte)
		m.payload = (*m.pooled)[:len(payload)]
	} else {
		m.payload = memory.New(len(payload))
	}
	copy(m.payload, payload)
	to.dispatch(m)
	return nil
}

// release closes the transport when the last member has left.
func (n *node) release() {
	if n.members.Add(-1) > 0 {
		return
	}
	n.stop()
	n.listening.Wait()
	defer func() { _ = recover() }()
	_ = n.transport.Close() // everyone has been told, so nothing depends on it
}
