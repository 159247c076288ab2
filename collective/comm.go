package collective

import (
	"context"

	"github.com/lockstep/lockstep/internal/ccl"
)

// A Comm is one member's place in a group. A member makes one call at a time, over all its groups; to overlap
// calls, use [Start]. Errors and reports name members by their rank in the outermost group.
type Comm ccl.Comm

func (c *Comm) engine() *ccl.Comm { return (*ccl.Comm)(c) }

// Rank returns the member's index in this group.
func (c *Comm) Rank() int { return c.engine().Rank() }

// Size returns the number of members in this group.
func (c *Comm) Size() int { return c.engine().Size() }

// Leave says that the member will make no more calls in this group, and why if cause is not nil. Calls that would
// wait for it fail with Aborted. Leaving the outermost group leaves all, and closes the transport if there is one.
// Calls that were started are first waited for, or with a cause are failed. Leaving again does nothing.
func (c *Comm) Leave(cause error) { c.engine().Leave(cause) }

// Split makes a subgroup of the members that pass the same colour, ranked by key and then by their rank here.
// It is a collective. A member that passes a negative colour joins none, and gets nil. A subgroup holds a little
// memory until its members leave it.
func Split(ctx context.Context, c *Comm, colour, key int, options ...CallOption) (*Comm, error) {
	sub, err := c.engine().Split(ctx, colour, key, merge(options))
	return (*Comm)(sub), err
}

// A Pending is a call that has been started.
type Pending ccl.Pending

// Start runs call in the background, and returns once it has taken its place in the order of the member's calls.
// The function must make one call, on the Comm that it is given, which may meet a plain call on other members.
// Later calls in the same group run after it; those in other groups, and sends and receives, need not.
// Its buffers are in use until [Pending.Wait] returns. If the function fails before it makes its call, the member
// leaves its groups with that error.
//
//	pending := collective.Start(c, func(c *collective.Comm) error {
//		return collective.AllReduce(ctx, c, gradients, gradients, collective.Sum)
//	})
func Start(c *Comm, call func(*Comm) error) *Pending {
	var task ccl.Task
	if call != nil {
		task = taskFunc(call)
	}
	return (*Pending)(c.engine().Start(task))
}

type taskFunc func(*Comm) error

func (f taskFunc) Run(c *ccl.Comm) error { return f((*Comm)(c)) }

// Wait returns the call's error once it is over. It counts as a call of the member's.
func (p *Pending) Wait() error { return (*ccl.Pending)(p).Wait() }
