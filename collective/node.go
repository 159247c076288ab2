package collective

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// A plane is a set of members that can form groups.
const (
	processPlane  = iota // the members that the transport was connected with
	expandedPlane        // several for each, from Expand
	planeCount
)

type plane struct {
	*roster
	ranks     []int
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
func Connect(t Transport, options ...Option) (*Comm, error) {
	comms, err := connect(t, allRanks, options)
	if err != nil {
		return nil, err
	}
	return comms[0], nil
}

// ConnectGroup is [Connect] for a group whose members share the ends of a transport, and returns those at this end, each
// of which must leave. At every end, owners lists the transport's rank of each member; each end needs at least one.
// Members at one end exchange their messages in memory.
func ConnectGroup(t Transport, owners []int, options ...Option) (*Group, error) {
	comms, err := connect(t, func(int) []int { return slices.Clone(owners) }, options)
	if err != nil {
		return nil, err
	}
	return internals{}.GroupOf(comms...), nil
}

func checkOwners(owners []int, ends int) error {
	if len(owners) > maxGroupSize || !slices.Equal(slices.Compact(slices.Sorted(slices.Values(owners))), allRanks(ends)) {
		return invalid.Argument("the owners of the %d members must be the transport's ranks from 0 to %d, each at least once, for at most %d members", len(owners), ends-1, maxGroupSize)
	}
	return nil
}

// connect returns the members at this end of the transport.
func connect(t Transport, ownersFor func(ends int) []int, options []Option) (comms []*Comm, err error) {
	defer guard.Recover(&err)
	if t == nil {
		return nil, invalid.Argument("the transport is nil")
	}
	rank, size := t.Rank(), t.Size()
	settings, err := newConfig(size, options)
	if err == nil && (rank < 0 || rank >= size) {
		err = invalid.Argument("the transport's rank is %d; it must be from 0 to %d", rank, size-1)
	}
	var owners []int
	if err == nil {
		owners = ownersFor(size)
		err = checkOwners(owners, size)
	}
	if err != nil {
		return nil, errors.Join(err, t.Close())
	}
	ctx, stop := context.WithCancel(context.Background())
	n := &node{config: settings, transport: t, rank: rank, stop: stop}
	comms = n.populate(processPlane, owners)
	n.listening.Go(func() {
		err := n.listen(ctx)
		for p := range n.populated {
			for _, e := range p.endpoints {
				e.fail(tensor.Errorf(tensor.Unavailable, "member %d lost its transport: %w", e.member.rank, err))
			}
		}
	})
	return comms, nil
}

func (n *node) populate(index int, owners []int) (comms []*Comm) {
	p := &plane{newRoster(owners, n.transport.Size()), allRanks(len(owners)), map[int]*endpoint{}}
	for rank, owner := range owners {
		if owner == n.rank {
			e := newEndpoint(n, index, p, rank)
			p.endpoints[rank], comms = e, append(comms, &Comm{place: e.member.join(rootGroup, p.ranks, rank, nil)})
		}
	}
	n.members.Add(int32(len(comms)))
	n.planes[index].Store(p)
	return comms
}

// populated yields the planes that have members.
func (n *node) populated(yield func(*plane) bool) {
	for i := range n.planes {
		if p := n.planes[i].Load(); p != nil && !yield(p) {
			return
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
	for p := range n.populated {
		for rank, owner := range p.owners {
			if owner != process {
				continue
			}
			if _, gone := p.whyGone(rank); !gone {
				p.markGone(rank, absence{err: tensor.Errorf(code, "member %d is lost: %w", rank, cause), status: "is lost"})
			}
		}
	}
}

func (n *node) send(ctx context.Context, h header, payload []byte) (err error) {
	defer guard.Recover(&err)
	p := n.planes[h.plane].Load()
	to := p.endpoints[h.to]
	if to == nil {
		return n.transport.Send(ctx, p.owners[h.to], h.encode(), payload)
	}
	m := newMessage(len(payload))
	m.header = h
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
