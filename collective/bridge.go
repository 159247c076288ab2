package collective

import (
	"context"
	"slices"
	"time"

	"github.com/lockstep/lockstep/internal/bridge"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

func init() { bridge.Collective = internals{} }

// internals is what devices need to put a step's members in other processes.
type internals struct{}

// CheckReduction reports why r cannot combine values of the given type, if it cannot.
func (internals) CheckReduction(r Reduction, dtype tensor.DType) error { return r.check(dtype) }

// TimeoutOf returns the timeout that a group with the given options has, for members that join it elsewhere.
func (internals) TimeoutOf(options ...Option) time.Duration {
	c, _ := newConfig(1, options) // making the group says what is wrong with them
	return c.timeout
}

// GroupOf gathers some members of one group, which may have others elsewhere.
func (internals) GroupOf(members ...*Comm) *Group {
	g := &Group{}
	for _, c := range members {
		if c.valid() {
			g.comms = append(g.comms, make([]Comm, max(c.rank+1-len(g.comms), 0))...)
			g.comms[c.rank] = *c
		}
	}
	return g
}

// Duplicate returns the member's place in a new group of the same members, whose calls never meet this one's. It waits
// for nobody: duplicates of one number are in one group. It holds a little memory until its members leave it.
func (internals) Duplicate(c *Comm, number uint64) *Comm {
	if !c.valid() {
		return nil
	}
	return &Comm{place: c.member.join(c.id.derive(barrier, number, 0), c.ranks, c.rank, nil)}
}

// expandLabel has processes disagree at once if their steps could only wait for each other. Raise its number whenever the
// calls that the processes of a job make together change, or their algorithms.
const expandLabel = "joining by protocol 2; if another process does not, run one release of lockstep in all"

// Expand makes a second group on the transport of c, which is from [Connect], with the given number of members in this
// process. It is a collective, and can be called once. Members are ranked by process, and each must leave by itself.
func (internals) Expand(ctx context.Context, c *Comm, members int) ([]*Comm, error) {
	counts, err := AllGather(ctx, c, nil, []int64{int64(members)}, WithLabel(expandLabel))
	if err != nil {
		return nil, err
	}
	e, overTransport := c.member.fabric.(*endpoint)
	if !overTransport || c.id != rootGroup || e.planes[expandedPlane].Load() != nil {
		return nil, invalid.Argument("only the member that Connect returns can be expanded, and only once")
	}
	var owners []int
	for process, count := range counts {
		if count < 1 || count > int64(maxGroupSize-len(owners)) {
			return nil, invalid.Argument("the processes have %v members; each needs at least one, and all together at most %d", counts, maxGroupSize)
		}
		owners = append(owners, slices.Repeat([]int{process}, int(count))...)
	}
	comms := e.populate(expandedPlane, owners)
	if err := Barrier(ctx, c); err != nil { // so that no message finds its member missing
		for _, member := range comms {
			member.Leave(err)
		}
		return nil, err
	}
	return comms, nil
}
