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
	*place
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

// A place numbers a member's calls in one group. Each member's nth call belongs to round n.
type place struct {
	member *member
	id     groupID
	ranks  []int // of the group's members, in the outermost group
	rank   int
	link   link
	pairs  map[[2]int]*place // for sends and receives, by sender and receiver
	parent *place            // of a pair
	left   bool              // written under the member's mutex
	turn   *gate             // opens when the latest call is over, if that is in the background

	rounds    uint64
	request   request
	summaries [2]summary
	underWay  *summary // written under the member's mutex
}

// A link carries out a place's calls: in shared memory, or over a transport.
type link interface {
	// exchange runs the place's request as the given round. It sizes dst where the call returns it.
	exchange(ctx context.Context, round uint64) error
	// interrupt fails the call that is under way, and later ones.
	interrupt(cause error)
	// leave tells the group that the place will make no more calls.
	leave(cause error)
}

var errNoComm = invalid.Argument("a collective needs a context and a member; get members from collective.Run")

func (c *Comm) valid() bool { return c != nil && c.place != nil }

// Rank returns the member's index in this group.
func (c *Comm) Rank() int { return c.rank }

// Size returns the number of members in this group.
func (c *Comm) Size() int { return len(c.ranks) }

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

func (p *place) leave(cause error) {
	if p.left {
		return
	}
	if cause != nil {
		p.link.interrupt(cause)
	}
	for _, pair := range p.pairs {
		pair.leave(cause)
	}
	if p.turn != nil {
		p.member.schedule.wait(context.Background(), p.turn)
	}
	if p.member.forget(p) {
		p.link.leave(cause)
	}
}

// Duplicate returns the member's handle on a new group of the same members, whose calls never meet this one's. It waits
// for nobody: duplicates of one number are in one group. It holds a little memory until its members leave it.
func (c *Comm) Duplicate(number uint64) *Comm {
	if !c.valid() {
		return nil
	}
	return &Comm{place: c.member.join(c.id.derive(Barrier, number, 0), c.ranks, c.rank, nil)}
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
	return &Comm{place: c.member.join(c.id.derive(Split, c.rounds, uint64(colour)), chosen, own, nil)}, nil
}

// placeFor returns where a call is made. Sends from one member to another have a group of their own.
func (p *place) placeFor(asked *Call) (*place, error) {
	if asked.Kind != Send && asked.Kind != Receive {
		return p, nil
	}
	if asked.Peer < 0 || asked.Peer >= len(p.ranks) || asked.Peer == p.rank {
		return nil, invalid.Argument("rank %d cannot %s: name another of the ranks from 0 to %d", p.rank, asked.describe(""), len(p.ranks)-1)
	}
	if p.left {
		return nil, p.member.errLeft()
	}
	ends, own := [2]int{p.rank, asked.Peer}, 0
	if asked.Kind == Receive {
		ends, own = [2]int{asked.Peer, p.rank}, 1
	}
	if p.pairs[ends] == nil {
		if p.pairs == nil {
			p.pairs = map[[2]int]*place{}
		}
		p.pairs[ends] = p.member.join(p.id.derive(Send, uint64(ends[0]), uint64(ends[1])), []int{p.ranks[ends[0]], p.ranks[ends[1]]}, own, p)
	}
	return p.pairs[ends], nil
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
			asked.refusal = invalid.Argument("output %d is %v%v, but its input is %v; they must be alike", i, dst[i].DType(), dst[i].Shape(), buffers[i])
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
	asked.line = callsite.User()
	asked.label = options.Label
	if options.Counts != nil && !kinds[asked.Kind].counted {
		asked.refusal = invalid.Argument("WithCounts does not apply")
	} else if options.Counts != nil {
		asked.Table = options.Counts
	}
	asked.matchLine = c.member.sameLine && asked.label == "" && asked.Kind != Send && asked.Kind != Receive
	if c.member.hook != nil {
		return c.hooked(ctx, *asked, append([]Buffer(nil), buffers...))
	}
	return c.inTurn(ctx, asked, buffers)
}

func (c *Comm) hooked(ctx context.Context, asked Call, buffers []Buffer) (result []byte, err error) {
	proceeded := false
	err = c.member.hook(c.member.rank, (&request{Call: asked, buffers: buffers}).String(), func() (err error) {
		if proceeded {
			return invalid.Argument("the hook proceeded twice")
		}
		proceeded = true
		result, err = c.inTurn(ctx, &asked, buffers)
		return err
	})
	if !proceeded {
		err = cmp.Or(err, invalid.Argument("the hook neither proceeded nor failed"))
		c.member.leave(err, false)
	}
	return result, err
}

// perform runs a call whose turn has come.
func (p *place) perform(ctx context.Context, asked *Call, buffers []Buffer) (result []byte, err error) {
	r := &p.request
	r.Call = *asked
	if len(buffers) == 1 {
		r.oneBuffer[0], r.buffers = buffers[0], r.oneBuffer[:]
	} else {
		r.buffers = append(r.buffers[:0], buffers...)
	}
	r.prepare(p.rank, len(p.ranks))
	if err = p.member.begin(p); err == nil {
		p.rounds++
		err = p.link.exchange(ctx, p.rounds-1)
		p.member.end(p, err)
	}
	if err == nil && len(r.buffers) > 0 {
		result = r.buffers[0].dst
	}
	for i := range r.buffers {
		r.buffers[i].dst, r.buffers[i].src = nil, nil
	}
	return result, err
}

func (p *place) gaveUp(ctx context.Context, missing []int) error {
	return tensor.Errorf(tensor.CodeOf(ctx.Err()), "member %d gave up on %v%s: %w", p.member.rank, &p.request, without(missing), context.Cause(ctx))
}

func (p *place) timedOut(waited time.Duration, missing []int) error {
	return tensor.Errorf(tensor.DeadlineExceeded, "member %d waited %v in %v%s; see Comm.Report for what they are doing, or raise the group's timeout",
		p.member.rank, waited, &p.request, without(missing))
}
