package ccl

import (
	"context"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A Pending is a call that has been started.
type Pending struct {
	member *member       // nil if Start refused the call
	queued chan struct{} // closed once the call has its position in the order
	done   *latch

	// These belong to the call's goroutine until done opens.
	called bool
	err    error
}

// A Task makes one call on the Comm that it is given. It is an interface so that package collective can pass a function
// of its own Comm without allocating a closure.
type Task interface{ Run(*Comm) error }

// Start runs task in the background, and returns once its call has its position in the order of the member's calls.
func (c *Comm) Start(task Task) *Pending {
	if !c.valid() || task == nil || c.started != nil {
		return &Pending{err: invalid.Argument("Start needs a member and a function, and cannot be nested")}
	}
	if err := c.member.claim(); err != nil {
		return &Pending{err: err}
	}
	defer c.member.busy.Store(false)
	p := &Pending{queued: make(chan struct{})}
	c.member.spawn(p, func() (err error) {
		err = guard.ErrGoexit
		defer func() {
			if err != nil && !p.called { // the member's next call would be taken for this one
				c.member.leave(err, false)
			}
		}()
		defer guard.Recover(&err)
		return task.Run(&Comm{c.membership, p})
	})
	select {
	case <-p.queued:
	case <-p.done.opened:
	}
	return p
}

// Wait returns the call's error once it is over. It counts as a call of the member's.
func (p *Pending) Wait() error {
	if p == nil {
		return invalid.Argument("there is nothing to wait for; use collective.Start")
	}
	if m := p.member; m != nil {
		if err := m.claim(); err != nil {
			return err
		}
		defer m.busy.Store(false)
		m.await(p)
	}
	return p.err
}

// WaitAll waits for the member's started calls that nobody has waited for, and returns the first error.
func (c *Comm) WaitAll() error { return c.member.waitAll() }

func (m *member) claim() error {
	if m.busy.Swap(true) {
		return tensor.Errorf(tensor.FailedPrecondition, "member %d is already in a call; to overlap calls, use collective.Start and the Comm that it passes", m.rank)
	}
	return nil
}

func (m *member) spawn(p *Pending, work func() error) {
	p.member, p.done, p.err = m, newLatch(), guard.ErrGoexit
	m.mu.Lock()
	m.background = append(m.background, p)
	m.mu.Unlock()
	m.detector.add()
	go func() {
		defer m.detector.done()
		defer m.detector.open(p.done)
		p.err = work()
	}()
}

func (m *member) await(p *Pending) {
	if m.observer != nil {
		m.observer.Wait(m.rank, p)
	}
	m.detector.wait(context.Background(), p.done)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.background = slices.DeleteFunc(m.background, func(other *Pending) bool { return other == p })
}

// waitAll waits for the calls that nobody has waited for, and returns the first error.
func (m *member) waitAll() (err error) {
	for {
		m.mu.Lock()
		if len(m.background) == 0 {
			m.mu.Unlock()
			return err
		}
		p := m.background[0]
		m.mu.Unlock()
		m.await(p)
		if err == nil && p.err != nil {
			err = fmt.Errorf("a started call was not waited for, and failed: %w", p.err)
		}
	}
}

// inOrder makes a call after those that were started in its group.
func (c *Comm) inOrder(ctx context.Context, asked *Call, buffers []Buffer) ([]byte, error) {
	m := c.member
	switch {
	case c.aside && c.started == nil:
	case c.started == nil:
		if err := m.claim(); err != nil {
			return nil, err
		}
		defer m.busy.Store(false)
	case c.started.called:
		return nil, invalid.Argument("the function given to Start made a second call; start each one by itself")
	default:
		c.started.called = true
	}
	ms, err := c.membershipFor(asked)
	if err != nil {
		return nil, err
	}
	previous := ms.tail
	var own *latch
	if c.started != nil {
		own = newLatch()
		ms.tail = own
		close(c.started.queued)
	} else if previous != nil {
		ms.tail = nil
	}
	if previous != nil && !m.detector.wait(ctx, previous) {
		if own == nil {
			own = newLatch()
			ms.tail = own
		}
		return nil, ms.giveUpQueued(ctx, *asked, previous, own)
	}
	if own != nil {
		defer m.detector.open(own)
	}
	return ms.perform(ctx, asked, buffers)
}

// giveUpQueued fails a call that was cancelled while it was queued. Its round must still be failed for the others.
func (ms *membership) giveUpQueued(ctx context.Context, asked Call, previous, own *latch) error {
	err := tensor.Errorf(tensor.CodeOf(ctx.Err()), "member %d gave up on %s, behind a started call: %w", ms.member.rank, asked.describe(""), context.Cause(ctx))
	asked.Table, asked.refusal = nil, invalid.Argument("it was still queued")
	ms.member.spawn(&Pending{}, func() error {
		defer ms.member.detector.open(own)
		ms.member.detector.wait(context.Background(), previous)
		_, _ = ms.perform(ctx, &asked, nil) // the caller has its error already
		return nil
	})
	return err
}
