package ccl

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A Transport has the methods and the contract of collective.Transport.
type Transport interface {
	Rank() int
	Size() int
	Send(ctx context.Context, to int, header, payload []byte) error
	Receive(ctx context.Context, buffer []byte) (from, size int, err error)
	Close() error
}

// An AllReducer is a collective.AllReducer, with this package's type for the reduction.
type AllReducer interface {
	Reduces(tensor.DType, Reduction) bool
	AllReduce(ctx context.Context, key uint64, dst, src []byte, dtype tensor.DType, reduction Reduction) error
}

// A Poller is a transport of ours that lets a waiting call fetch its own messages, which saves a switch of goroutines.
type Poller interface {
	// Poll receives, from the given rank if it must choose, until changed holds a token, which it leaves there. It gives up
	// when ctx ends or the wait grows long. Calls may overlap.
	Poll(ctx context.Context, from int, changed chan struct{})
}

// A Network is one end of a transport, with what its owner knows about it.
type Network struct {
	Transport Transport
	Native    AllReducer // the transport's own all-reduce, or nil
	Version   int        // of the protocol; 0 for the latest
}

// A FrameReceiver is a transport of ours that can hand over a message where Receive would copy it.
type FrameReceiver interface {
	ReceiveFrame(context.Context) (from int, _ Frame, _ error)
}

// These are a node's worlds, by the number that messages carry.
const (
	processWorld  = iota // the members that the transport was connected with
	expandedWorld        // several for each, from Expand
	worldCount
)

// A world is a set of members that can form groups. It does not change once the node has stored it.
type world struct {
	*peerTable
	ranks     []int
	layout    func() *layout
	endpoints map[int]*endpoint // of the members in this process
}

// A node is one end of a transport, which this process's members share. It owns the transport, and the last member to
// leave closes it. Any member's goroutine sends. The listener always receives, so a send never waits for the program at
// the other end.
type node struct {
	// These never change.
	Config
	transport Transport
	native    AllReducer
	poller    Poller // or nil
	version   byte
	rank      int // of this end

	worlds   [worldCount]atomic.Pointer[world] // each is stored once
	members  atomic.Int32                      // that have not left, in all worlds
	stop     context.CancelFunc                // ends the listener
	listener sync.WaitGroup
}

// Connect joins a group that has one member at each end of a transport, which it takes over.
func Connect(network Network, config Config) (*Comm, error) {
	comms, err := connect(network, allRanks, config)
	if err != nil {
		return nil, err
	}
	return comms[0], nil
}

// ConnectGroup is [Connect] for members that share the ends, and returns those at this end. owners lists the transport's
// rank of each member.
func ConnectGroup(network Network, owners []int, config Config) (*Group, error) {
	comms, err := connect(network, func(int) []int { return slices.Clone(owners) }, config)
	if err != nil {
		return nil, err
	}
	return GroupOf(comms...), nil
}

func checkOwners(owners []int, ends int) error {
	if len(owners) > maxGroupSize || !slices.Equal(slices.Compact(slices.Sorted(slices.Values(owners))), allRanks(ends)) {
		return invalid.Argument("the owners of the %d members must be the transport's ranks from 0 to %d, each at least once, for at most %d members", len(owners), ends-1, maxGroupSize)
	}
	return nil
}

// connect returns the members at this end of the transport.
func connect(network Network, ownersFor func(ends int) []int, config Config) (comms []*Comm, err error) {
	defer guard.Recover(&err)
	t := network.Transport
	if t == nil {
		return nil, invalid.Argument("the transport is nil")
	}
	rank, size := t.Rank(), t.Size()
	err = config.check(size)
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
	n := &node{Config: config, transport: t, native: network.Native, rank: rank, stop: stop}
	n.version = byte(cmp.Or(network.Version, LatestVersion))
	n.poller, _ = t.(Poller)
	comms = n.addWorld(processWorld, owners)
	n.listener.Go(func() {
		err := n.listen(ctx)
		for w := range n.eachWorld {
			for _, e := range w.endpoints {
				e.fail(tensor.Errorf(tensor.Unavailable, "member %d lost its transport: %w", e.member.rank, err))
			}
		}
	})
	return comms, nil
}

// expandLabel has processes disagree at once if their steps could only wait for each other. Raise its number whenever the
// calls that the processes of a job make together change, or their algorithms.
const expandLabel = "joining by protocol 7; if another process does not, run one release of lockstep in all"

// Expand makes a second group on the transport of c, which is from [Connect], with the given number of members in this
// process. It is a collective, and can be called once. Members are ranked by process, and each must leave by itself.
func (c *Comm) Expand(ctx context.Context, members int) ([]*Comm, error) {
	counts, err := Typed[int64](c.Do(ctx, &Call{Kind: AllGather}, CallOptions{Label: expandLabel}, BufferOf(nil, []int64{int64(members)})))
	if err != nil {
		return nil, err
	}
	e, overTransport := c.member.backend.(*endpoint)
	if !overTransport || c.id != rootGroup || e.worlds[expandedWorld].Load() != nil {
		return nil, invalid.Argument("only the member that Connect returns can be expanded, and only once")
	}
	var owners []int
	for process, count := range counts {
		if count < 1 || count > int64(maxGroupSize-len(owners)) {
			return nil, invalid.Argument("the processes have %v members; each needs at least one, and all together at most %d", counts, maxGroupSize)
		}
		owners = append(owners, slices.Repeat([]int{process}, int(count))...)
	}
	comms := e.addWorld(expandedWorld, owners)
	if _, err := c.Do(ctx, &Call{Kind: Barrier}, CallOptions{}); err != nil { // so that no message finds its member missing
		for _, member := range comms {
			member.Leave(err)
		}
		return nil, err
	}
	return comms, nil
}

func (n *node) addWorld(index int, owners []int) (comms []*Comm) {
	w := &world{peerTable: newPeerTable(owners, n.transport.Size()), ranks: allRanks(len(owners)), endpoints: map[int]*endpoint{}}
	w.layout = sync.OnceValue(func() *layout { return newLayout(owners, n.rank) })
	for rank, owner := range owners {
		if owner == n.rank {
			e := newEndpoint(n, index, w, rank)
			w.endpoints[rank], comms = e, append(comms, &Comm{membership: e.member.join(rootGroup, w.ranks, rank, nil)})
		}
	}
	n.members.Add(int32(len(comms)))
	n.worlds[index].Store(w)
	return comms
}

// eachWorld yields the worlds that have members.
func (n *node) eachWorld(yield func(*world) bool) {
	for i := range n.worlds {
		if w := n.worlds[i].Load(); w != nil && !yield(w) {
			return
		}
	}
}

var errNoSender = errors.New("a message came from no other member")

// listen returns why nothing more can be received.
func (n *node) listen(ctx context.Context) (err error) {
	defer guard.Recover(&err)
	if t, ok := n.transport.(forwarder); ok {
		t.forwardTo(n.accept)
		return t.Serve(ctx)
	}
	receiver, ok := n.transport.(FrameReceiver)
	if !ok {
		receiver = &copier{n.transport, NewFrame(MaxMessage)}
	}
	for size := n.transport.Size(); ; {
		process, frame, err := receiver.ReceiveFrame(ctx)
		if process < 0 || process >= size || process == n.rank {
			return cmp.Or(err, errNoSender)
		}
		n.accept(arrival{process, frame, err})
	}
}

// A copier receives from any transport. It never releases its buffer, since Receive may go on using that after an error.
type copier struct {
	Transport
	buffer Frame
}

func (c *copier) ReceiveFrame(ctx context.Context) (from int, f Frame, _ error) {
	from, length, err := c.Receive(ctx, c.buffer.Bytes)
	switch {
	case err != nil:
	case length > MaxMessage/2:
		f, c.buffer = c.buffer, NewFrame(MaxMessage)
		f.Bytes = f.Bytes[:length]
	default:
		f = NewFrame(length)
		copy(f.Bytes, c.buffer.Bytes)
	}
	return from, f, err
}

// accept hands a message to its member. It never waits.
func (n *node) accept(a arrival) {
	if a.err != nil {
		n.lose(a.from, a.err)
		return
	}
	m, err := decode(a.frame, n.version)
	to := n.recipient(m.header, a.from)
	if err != nil || to == nil {
		n.lose(a.from, errUnreadable)
		return
	}
	to.dispatch(m)
}

// recipient returns nil unless the message is from a member of that process, and for one of this.
func (n *node) recipient(h header, process int) *endpoint {
	if w := n.worlds[h.world].Load(); w != nil && h.from < len(w.owners) && w.owners[h.from] == process {
		return w.endpoints[h.to]
	}
	return nil
}

func (n *node) lose(process int, cause error) {
	code := tensor.Unavailable
	if errors.Is(cause, tensor.ResourceExhausted) { // which trying again would not mend
		code = tensor.ResourceExhausted
	}
	for w := range n.eachWorld {
		for rank, owner := range w.owners {
			if owner != process {
				continue
			}
			if _, gone := w.whyGone(rank); !gone {
				w.markGone(rank, departure{err: tensor.Errorf(code, "member %d is lost: %w", rank, cause), status: "is lost"})
			}
		}
	}
}

func (n *node) send(ctx context.Context, h header, scratch, payload []byte) (err error) {
	defer guard.Recover(&err)
	w := n.worlds[h.world].Load()
	to := w.endpoints[h.to]
	if to == nil {
		return n.transport.Send(ctx, w.owners[h.to], h.encode(scratch, n.version), payload)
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
	n.listener.Wait()
	defer func() { _ = recover() }()
	_ = n.transport.Close() // everyone has been told, so nothing depends on it
}
