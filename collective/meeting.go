package collective

import (
	"context"
	"time"

	"github.com/lockstep/lockstep/internal/spin"
	"github.com/lockstep/lockstep/tensor"
)

// Each member's nth call belongs to round n. The last member to arrive checks the requests, and then either does
// the work alone or opens it to the others. Until then a member may give up, which fails the round for everyone,
// latecomers included, so the members stay in step.

// working is the group's phase once the round's work is open to all, and finished once its members may return.
func working(round uint64) uint64  { return 2*round + 1 }
func finished(round uint64) uint64 { return 2*round + 2 }

type failure struct {
	err    error
	absent int
}

func (c *Comm) meet(ctx context.Context) error {
	g, round := c.group, c.calls
	c.calls++
	c.outcome = nil
	g.mu.Lock()
	if round < g.round || g.departed != nil {
		defer g.mu.Unlock()
		return g.failureOf(round)
	}
	g.arrived++
	c.waiting = true
	switch {
	case ctx.Err() != nil:
		g.abandon(c.gaveUp(ctx))
		g.mu.Unlock()
	case g.arrived == len(g.members):
		g.round++
		g.arrived = 0
		for _, m := range g.members {
			m.waiting = false
		}
		g.mu.Unlock()
		g.lead(round)
	default:
		g.mu.Unlock()
		c.await(ctx, round)
	}
	if g.phase.Load() < finished(round) {
		c.help(round)
	}
	return c.outcome
}

func (g *Group) failureOf(round uint64) error {
	f := g.failures[round]
	if f == nil {
		return g.departed
	}
	if f.absent--; f.absent == 0 {
		delete(g.failures, round)
	}
	return f.err
}

// abandon fails the round that members are gathering for. The caller holds the mutex.
func (g *Group) abandon(err error) {
	for _, m := range g.members {
		if m.waiting {
			m.waiting, m.outcome = false, err
		}
	}
	if absent := len(g.members) - g.arrived; absent > 0 {
		if g.failures == nil {
			g.failures = map[uint64]*failure{}
		}
		g.failures[g.round] = &failure{err, absent}
	}
	g.advance(finished(g.round))
	g.round++
	g.arrived = 0
}

func (c *Comm) gaveUp(ctx context.Context) error {
	return tensor.Errorf(tensor.CodeOf(ctx.Err()), "member %d gave up on %v%s: %w", c.rank, &c.request, c.group.absentees(), context.Cause(ctx))
}

func (g *Group) absentees() string {
	var ranks []int
	for rank, m := range g.members {
		if !m.waiting {
			ranks = append(ranks, rank)
		}
	}
	if ranks == nil {
		return ""
	}
	return ", still without " + members(ranks)
}

func (g *Group) advance(phase uint64) {
	g.phase.Store(phase)
	if g.sleepers.Load() == 0 {
		return
	}
	for _, m := range g.members {
		if m.asleep.Load() {
			select {
			case m.wake <- struct{}{}:
			default:
			}
		}
	}
}

// await returns when the round has been checked, or has failed.
func (c *Comm) await(ctx context.Context, round uint64) {
	g := c.group
	if spin.Until(func() bool { return g.phase.Load() >= working(round) }) {
		return
	}
	if c.timer == nil {
		c.timer = time.NewTimer(g.timeout)
	}
	c.timer.Reset(g.timeout)
	defer c.timer.Stop()
	if c.sleep(working(round), ctx.Done(), c.timer.C) {
		return
	}
	g.mu.Lock()
	switch {
	case g.round != round: // too late to withdraw: the work may have begun
	case ctx.Err() != nil:
		g.abandon(c.gaveUp(ctx))
	default:
		g.abandon(tensor.Errorf(tensor.DeadlineExceeded, "member %d waited %v in %v%s; see what they are doing, or raise the group's timeout",
			c.rank, g.timeout, &c.request, g.absentees()))
	}
	g.mu.Unlock()
	c.sleep(working(round), nil, nil)
}

// sleep reports whether the group reached the phase before either channel fired.
func (c *Comm) sleep(phase uint64, cancelled <-chan struct{}, expired <-chan time.Time) bool {
	g := c.group
	c.asleep.Store(true)
	g.sleepers.Add(1)
	defer g.sleepers.Add(-1)
	defer c.asleep.Store(false)
	for g.phase.Load() < phase {
		select {
		case <-c.wake:
		case <-cancelled:
			return false
		case <-expired:
			return false
		}
	}
	return true
}
