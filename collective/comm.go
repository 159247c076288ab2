package collective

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

// A Comm is one member's place in a group. A member makes one call at a time, over all its groups; to overlap
// calls, use [Start]. Errors and reports name members by their rank in the outermost group.
type Comm struct {
	*place
	started *Pending // set on the Comm that Start passes
}

// A groupID is the same for a group on all its members, which work it out without talking.
type groupID uint64

const rootGroup groupID = 0

func (parent groupID) derive(k kind, a, b uint64) groupID {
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

// Leave says that the member will make no more calls in this group, and why if cause is not nil. Calls that would
// wait for it fail with Aborted. Leaving the outermost group leaves all, and closes the transport if there is one.
// Calls that were started are first waited for, or with a cause are failed. Leaving again does nothing.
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

// Split makes a subgroup of the members that pass the same colour, ranked by key and then by their rank here.
// It is a collective. A member that passes a negative colour joins none, and gets nil. A subgroup holds a little
// memory until its members leave it.
func Split(ctx context.Context, c *Comm, colour, key int, options ...CallOption) (*Comm, error) {
	if c.valid() && c.started != nil {
		return nil, invalid.Argument("a split cannot be started in the background; call it directly")
	}
	choices, err := typed[int64](c.do(ctx, &call{kind: split}, options, bufferOf(nil, []int64{int64(colour), int64(key)})))
	if err != nil || colour < 0 {
		return nil, err
	}
	chosen := slices.DeleteFunc(allRanks(c.Size()), func(rank int) bool { return choices[2*rank] != int64(colour) })
	slices.SortStableFunc(chosen, func(a, b int) int { return cmp.Compare(choices[2*a+1], choices[2*b+1]) })
	own := slices.Index(chosen, c.rank)
	for i, rank := range chosen {
		chosen[i] = c.ranks[rank]
	}
	return &Comm{place: c.member.join(c.id.derive(split, c.rounds, uint64(colour)), chosen, own, nil)}, nil
}

// placeFor returns where a call is made. Sends from one member to another have a group of their own.
func (p *place) placeFor(asked *call) (*place, error) {
	if asked.kind != send && asked.kind != receive {
		return p, nil
	}
	if asked.peer < 0 || asked.peer >= len(p.ranks) || asked.peer == p.rank {
		return nil, invalid.Argument("rank %d cannot %s: name another of the ranks from 0 to %d", p.rank, asked.describe(""), len(p.ranks)-1)
	}
	if p.left {
		return nil, p.member.errLeft()
	}
	ends, own := [2]int{p.rank, asked.peer}, 0
	if asked.kind == receive {
		ends, own = [2]int{asked.peer, p.rank}, 1
	}
	if p.pairs[ends] == nil {
		if p.pairs == nil {
			p.pairs = map[[2]int]*place{}
		}
		p.pairs[ends] = p.member.join(p.id.derive(send, uint64(ends[0]), uint64(ends[1])), []int{p.ranks[ends[0]], p.ranks[ends[1]]}, own, p)
	}
	return p.pairs[ends], nil
}

// do makes one call, and returns the first buffer's output.
func (c *Comm) do(ctx context.Context, asked *call, options []CallOption, buffers ...buffer) ([]byte, error) {
	if !c.valid() || ctx == nil {
		return nil, errNoComm
	}
	asked.line = callsite.User()
	for _, option := range options {
		asked.label = cmp.Or(option.label, asked.label)
		if option.counts != nil && !kinds[asked.kind].counted {
			asked.refusal = invalid.Argument("WithCounts does not apply")
		} else if option.counts != nil {
			asked.table = option.counts
		}
	}
	asked.matchLine = c.member.sameLine && asked.label == "" && asked.kind != send && asked.kind != receive
	if c.member.hook != nil {
		return c.hooked(ctx, *asked, append([]buffer(nil), buffers...))
	}
	return c.inTurn(ctx, asked, buffers)
}

func (c *Comm) hooked(ctx context.Context, asked call, buffers []buffer) (result []byte, err error) {
	proceeded := false
	err = c.member.hook(c.member.rank, (&request{call: asked, buffers: buffers}).String(), func() (err error) {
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
func (p *place) perform(ctx context.Context, asked *call, buffers []buffer) (result []byte, err error) {
	r := &p.request
	r.call = *asked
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
