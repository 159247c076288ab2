package collective

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/tensor"
)

const (
	defaultTimeout = 10 * time.Minute
	maxGroupSize   = 1 << 16
)

// A Group is a set of members in this process, which meet in shared memory.
type Group struct {
	members  []*Comm
	requests []*request // each member's current one
	timeout  time.Duration

	mu       sync.Mutex
	round    uint64 // the call that members are now gathering for
	arrived  int
	failures map[uint64]*failure // rounds that ended before everyone came
	departed error               // why no round can be completed any more

	phase    atomic.Uint64 // see working and finished
	sleepers atomic.Int32
	pending  atomic.Int32 // shares of the round's work that are not done
}

// A Comm is one member's place in a group. Its calls must not overlap.
type Comm struct {
	group   *Group
	rank    int
	calls   uint64
	busy    atomic.Bool
	request request
	result  []byte
	outcome error // set by whoever ends the round
	waiting bool  // guarded by the group's mutex

	unclaimed atomic.Bool // the member's share of the round's work
	asleep    atomic.Bool
	wake      chan struct{}
	timer     *time.Timer
}

// An Option configures a group.
type Option func(*Group)

// WithTimeout sets how long a call waits for the other members before it fails with DeadlineExceeded.
// The default is 10 minutes.
func WithTimeout(timeout time.Duration) Option { return func(g *Group) { g.timeout = timeout } }

// NewGroup returns a group of up to 65,536 members, for callers that start the goroutines themselves.
// Each member must call [Comm.Leave] when it is done. [Run] does all that.
func NewGroup(size int, options ...Option) (*Group, error) {
	if size < 1 || size > maxGroupSize {
		return nil, invalid("a group cannot have %d members; choose from 1 to %d", size, maxGroupSize)
	}
	g := &Group{members: make([]*Comm, size), requests: make([]*request, size), timeout: defaultTimeout}
	for _, option := range options {
		if option != nil {
			option(g)
		}
	}
	if g.timeout <= 0 {
		return nil, invalid("the timeout is %v; it must be positive", g.timeout)
	}
	for rank := range size {
		g.members[rank] = &Comm{group: g, rank: rank, wake: make(chan struct{}, 1)}
		g.requests[rank] = &g.members[rank].request
	}
	return g, nil
}

// Member returns the member of the given rank, or nil if there is none.
func (g *Group) Member(rank int) *Comm {
	if g == nil || rank < 0 || rank >= len(g.members) {
		return nil
	}
	return g.members[rank]
}

// Run calls member on size goroutines, as one group, and waits for them all. It returns the error of the first
// that fails, with its rank. A panic counts as a failure.
func Run(ctx context.Context, size int, member func(context.Context, *Comm) error, options ...Option) error {
	g, err := NewGroup(size, options...)
	if err != nil {
		return err
	}
	var (
		running sync.WaitGroup
		once    sync.Once
		first   error
	)
	for _, c := range g.members {
		running.Go(func() {
			err := guard.ErrGoexit
			defer func() {
				if err != nil {
					once.Do(func() { first = fmt.Errorf("member %d: %w", c.rank, err) })
				}
				c.Leave(err)
			}()
			defer guard.Recover(&err)
			err = member(ctx, c)
		})
	}
	running.Wait()
	return first
}

// Rank returns the member's index in its group.
func (c *Comm) Rank() int { return c.rank }

// Size returns the number of members in the group.
func (c *Comm) Size() int { return len(c.group.members) }

// Leave says that the member will make no more calls, and why if cause is not nil. Calls that would wait for it
// fail with Aborted.
func (c *Comm) Leave(cause error) {
	g := c.group
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.departed != nil {
		return
	}
	g.departed = &departure{c.rank, cause}
	if g.arrived > 0 {
		g.abandon(g.departed)
	}
}

type departure struct {
	rank  int
	cause error
}

func (d *departure) Error() string {
	if d.cause == nil {
		return fmt.Sprintf("member %d finished without making this call; all members must make the same calls", d.rank)
	}
	return fmt.Sprintf("member %d failed: %v", d.rank, d.cause)
}

func (d *departure) Unwrap() []error {
	if d.cause == nil {
		return []error{tensor.Aborted}
	}
	return []error{tensor.Aborted, d.cause}
}

// do makes one collective call. A member whose arguments are wrong still comes to the meeting, so that the
// others learn of it.
func (c *Comm) do(ctx context.Context, r request, options []CallOption, buffers ...buffer) error {
	if c == nil || c.group == nil || ctx == nil {
		return invalid("a collective needs a context and a member; get members from collective.Run or Group.Member")
	}
	if c.busy.Swap(true) {
		return tensor.Errorf(tensor.FailedPrecondition, "member %d is already in a call; use each member from one goroutine at a time", c.rank)
	}
	defer c.busy.Store(false)
	r.line, r.buffers = callsite.User(), c.request.buffers[:0]
	r.buffers = append(r.buffers, buffers...)
	for _, option := range options {
		r.label = option.label
	}
	if r.refusal == nil {
		r.refusal = r.check(c.Size())
	}
	c.request = r
	defer clear(r.buffers)
	return c.meet(ctx)
}

func (c *Comm) takeResult() []byte {
	result := c.result
	c.result = nil
	return result
}
