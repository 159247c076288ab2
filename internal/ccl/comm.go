package ccl

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"time"

	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A Comm is one member's handle on a group. collective.Comm is defined over it, and would expose any exported field of
// it, and any exported method of what it embeds.
type Comm struct {
	*membership
	started *Pending // set on the Comm that Start passes
}

// A groupID is the same for a group on all its members, which work it out without talking.
type groupID uint64

const rootGroup groupID = 0

func (parent groupID) derive(k Kind, a, b uint64) groupID {
	var text []byte
	for _, word := range []uint64{uint64(parent), uint64(k), a, b} {
		text = binary.LittleEndian.AppendUint64(text, word)
	}
	sum := sha256.Sum256(text)
	return groupID(binary.LittleEndian.Uint64(sum[:]))
}

// A membership is one member's state in one group. It numbers the member's calls: the nth belongs to round n.
type membership struct {
	// These never change.
	member *member
	id     groupID
	ranks  []int // of the group's members, in the outermost group
	rank   int
	link   link
	aside  bool        // its calls may overlap those of the member's other groups
	parent *membership // of a pair: the group of two that carries the sends from one member to another

	// These belong to whoever is queuing a call or leaving, which a member does one at a time.
	pairs map[[2]int]*membership // by sender and receiver
	tail  *latch                 // opens when the latest call is over, if that is in the background
	path  Path

	// These belong to the call that is running. Each waits for the tail before it, so there is only one. In shared
	// memory, the other members use request too, from this one's arrival to the end of the round.
	rounds  uint64
	request request

	// These are written under the member's mutex, since a report reads them from any goroutine.
	left      bool
	summaries [2]summary
	current   *summary
}

// A link carries out a membership's calls: in shared memory, or over a transport. Calls of exchange never overlap, and
// interrupt may come during one.
type link interface {
	// exchange runs the membership's request as the given round. It sizes dst where the call returns it.
	exchange(ctx context.Context, round uint64) error
	// interrupt fails the call that is under way, and later ones.
	interrupt(cause error)
	// leave tells the group that the member will make no more calls.
	leave(cause error)
}

var errNoComm = invalid.Argument("a collective needs a context and a member; get members from collective.Run")

func (c *Comm) valid() bool { return c != nil && c.membership != nil }

// Rank returns the member's index in this group.
func (c *Comm) Rank() int { return c.rank }

// Size returns the number of members in this group.
func (c *Comm) Size() int { return len(c.ranks) }

// Hooked reports whether somebody is told of each of the member's calls.
func (c *Comm) Hooked() bool { return c.member.Hooked() }

// Networked reports whether the member's transport has other ends. It is false for no member.
func (c *Comm) Networked() bool {
	if !c.valid() {
		return false
	}
	e, overTransport := c.member.backend.(*endpoint)
	return overTransport && len(e.peers.firsts) > 1
}

// Leave says that the member will make no more calls in this group. In the outermost group, it leaves all.
func (c *Comm) Leave(cause error) {
	switch {
	case !c.valid():
	case c.id == rootGroup:
		c.member.leave(cause, c.started == nil)
	default:
		c.leave(cause)
	}
}

func (ms *membership) leave(cause error) {
	if ms.left {
		return
	}
	if cause != nil {
		ms.link.interrupt(cause)
	}
	ms.settle(cause)
	if ms.member.remove(ms) {
		ms.link.leave(cause)
	}
}

// settle ends the sends and receives within the group, and waits for its started calls.
func (ms *membership) settle(cause error) {
	for _, pair := range ms.pairs {
		pair.leave(cause)
	}
	if ms.tail != nil {
		ms.member.detector.wait(context.Background(), ms.tail)
	}
}

// Forget frees a duplicate over a transport, for a member that knows that all are done with it or have been told. If the
// member has not left yet, it does so without a message.
func (c *Comm) Forget() {
	c.settle(nil)
	c.member.remove(c.membership)
	if w, overTransport := c.link.(*wireLink); overTransport {
		w.forget()
	}
}

// OnLeave has f called when a member leaves a duplicate over a transport, from now on. It must not wait or make a call.
func (c *Comm) OnLeave(f func()) {
	if w, overTransport := c.link.(*wireLink); overTransport {
		w.endpoint.peers.watch(w.peers, f)
	}
}

// Duplicate returns the member's handle on a new group of the same members, whose calls never meet this one's. It waits
// for nobody: duplicates of one number are in one group. It holds a little memory until its members leave it.
func (c *Comm) Duplicate(number uint64) *Comm {
	if !c.valid() {
		return nil
	}
	return &Comm{membership: c.member.join(c.id.derive(Barrier, number, 0), c.ranks, c.rank, nil)}
}

// Aside is [Comm.Duplicate] for another goroutine, whose calls go on beside the member's others. The member must be over a transport.
func (c *Comm) Aside(number uint64) *Comm {
	other := c.Duplicate(number)
	other.aside = true
	return other
}

// Split is the collective that makes a subgroup of the members that pass the same colour.
func (c *Comm) Split(ctx context.Context, colour, key int, options CallOptions) (*Comm, error) {
	if c.valid() && c.started != nil {
		return nil, invalid.Argument("a split cannot be started in the background; call it directly")
	}
	choices, err := Typed[int64](c.Do(ctx, &Call{Kind: Split}, options, BufferOf(nil, []int64{int64(colour), int64(key)})))
	if err != nil || colour < 0 {
		return nil, err
	}
	chosen := slices.DeleteFunc(allRanks(c.Size()), func(rank int) bool { return choices[2*rank] != int64(colour) })
	slices.SortStableFunc(chosen, func(a, b int) int { return cmp.Compare(choices[2*a+1], choices[2*b+1]) })
	own := slices.Index(chosen, c.rank)
	for i, rank := range chosen {
		chosen[i] = c.ranks[rank]
	}
	return &Comm{membership: c.member.join(c.id.derive(Split, c.rounds, uint64(colour)), chosen, own, nil)}, nil
}

// membershipFor returns where a call is made. Sends from one member to another have a group of their own.
func (ms *membership) membershipFor(asked *Call) (*membership, error) {
	if asked.Kind != Send && asked.Kind != Receive {
		return ms, nil
	}
	if err := ms.checkPeer(asked); err != nil {
		return nil, err
	}
	if ms.left {
		return nil, ms.member.errLeft()
	}
	ends, own := [2]int{ms.rank, asked.Peer}, 0
	if asked.Kind == Receive {
		ends, own = [2]int{asked.Peer, ms.rank}, 1
	}
	if ms.pairs[ends] == nil {
		if ms.pairs == nil {
			ms.pairs = map[[2]int]*membership{}
		}
		ms.pairs[ends] = ms.member.join(ms.id.derive(Send, uint64(ends[0]), uint64(ends[1])), []int{ms.ranks[ends[0]], ms.ranks[ends[1]]}, own, ms)
	}
	return ms.pairs[ends], nil
}

func (ms *membership) checkPeer(asked *Call) error {
	if asked.Peer < 0 || asked.Peer >= len(ms.ranks) || asked.Peer == ms.rank {
		return invalid.Argument("rank %d cannot %s: name another of the ranks from 0 to %d", ms.rank, asked.describe(""), len(ms.ranks)-1)
	}
	return nil
}

// AllReduceTensors is one all-reduce with a buffer for each tensor.
func (c *Comm) AllReduceTensors(ctx context.Context, dst, src []*tensor.Tensor, reduction Reduction, options CallOptions) error {
	asked := Call{Kind: AllReduce, Reduction: reduction}
	if len(dst) != len(src) {
		asked.refusal, src = invalid.Argument("there are %d outputs for %d inputs; give one for each", len(dst), len(src)), nil
	}
	buffers := make([]Buffer, len(src))
	for i, t := range src {
		buffers[i] = Buffer{dtype: t.DType(), shape: append(tensor.Shape{}, t.Shape()...), dst: dst[i].Bytes(), src: t.Bytes()}
		if dst[i].DType() != t.DType() || !dst[i].Shape().Equal(buffers[i].shape) {
			asked.refusal = invalid.Argument("output %d is %v%v, but its input is %v; they must be alike", i, dst[i].DType(), dst[i].Shape(), &buffers[i])
		}
	}
	_, err := c.Do(ctx, &asked, options, buffers...)
	return err
}

// Do makes one call, and returns the first buffer's output.
func (c *Comm) Do(ctx context.Context, asked *Call, options CallOptions, buffers ...Buffer) ([]byte, error) {
	if !c.valid() || ctx == nil {
		return nil, errNoComm
	}
	if asked.line == "" {
		asked.line = callsite.User()
	}
	asked.label = options.Label
	if options.Counts != nil && !kinds[asked.Kind].counted {
		asked.refusal = invalid.Argument("WithCounts does not apply")
	} else if options.Counts != nil {
		asked.Table = options.Counts
	}
	asked.matchLine = c.member.sameLine && asked.label == "" && asked.Kind != Send && asked.Kind != Receive
	if c.member.observer != nil {
		return c.observed(ctx, asked, buffers)
	}
	return c.inOrder(ctx, asked, buffers)
}

// perform runs a call once those before it are over.
func (ms *membership) perform(ctx context.Context, asked *Call, buffers []Buffer) (result []byte, err error) {
	r := &ms.request
	r.Call = *asked
	if len(buffers) == 1 {
		r.oneBuffer[0], r.buffers = buffers[0], r.oneBuffer[:]
	} else {
		r.buffers = append(r.buffers[:0], buffers...)
	}
	r.prepare(ms.rank, len(ms.ranks))
	err = ms.member.begin(ms)
	if err == nil {
		ms.rounds++
		err = ms.link.exchange(ctx, ms.rounds-1)
		ms.member.end(ms, err)
	}
	if err == nil && len(r.buffers) > 0 {
		result = r.buffers[0].dst
	}
	for i := range r.buffers {
		r.buffers[i].dst, r.buffers[i].src = nil, nil
	}
	return result, err
}

func (ms *membership) gaveUp(ctx context.Context, missing []int) error {
	return tensor.Errorf(tensor.CodeOf(ctx.Err()), "member %d gave up on %v%s: %w", ms.member.rank, &ms.request, without(missing), context.Cause(ctx))
}

func (ms *membership) timedOut(waited time.Duration, missing []int) error {
	return tensor.Errorf(tensor.DeadlineExceeded, "member %d waited %v in %v%s; see Comm.Report for what they are doing, or raise the group's timeout",
		ms.member.rank, waited, &ms.request, without(missing))
}
