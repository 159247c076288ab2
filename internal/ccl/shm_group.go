package ccl

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/internal/spin"
)

type cacheLine [64]byte

// A shmGroup is one group in shared memory. The last member to arrive for a round checks the requests, and then
// either does the work alone or opens it to the others. Until then a member may give up, which fails the round for
// everyone, latecomers included, so the members stay in step.
//
// Once all have arrived, nobody returns before the phase is finished. That is what lets members use each other's
// requests and buffers without the mutex.
type shmGroup struct {
	// These never change.
	backend *shmBackend
	id      groupID
	ranks   []int
	links   []shmLink

	// The backend's mutex guards these.
	*arrivals
	failures map[uint64]*failure // rounds that ended before everyone came
	broken   error               // why no round can be completed any more
	left     map[int]error       // by rank in the outermost group
	leavers  int                 // the group is forgotten when all its members have left
	pairs    []*shmGroup         // for sends within this group

	_        cacheLine
	phase    atomic.Uint64 // only grows, and publishes outcomes and outputs; see working and finished
	sleepers atomic.Int32  // raised before a sleeper reads phase and read after it is stored, so no wake-up is lost
	pending  atomic.Int32  // shares of the round's work that are not done
	_        cacheLine
}

// arrivals is what changes with each arrival.
type arrivals struct {
	round   uint64 // the one that members are now arriving for
	arrived int
	first   offer // of the member that is waiting
	warned  bool  // of a stall in this round
}

// working is the phase once the round's work is open to all, and finished once its members may return.
func working(round uint64) uint64  { return 2*round + 1 }
func finished(round uint64) uint64 { return 2*round + 2 }

// A failure is kept until the members that were absent from its round have learnt of it.
type failure struct {
	err    error
	absent int
}

// A shmLink is the link of one member of a shmGroup.
type shmLink struct {
	// These are set before the member's first call.
	group      *shmGroup
	index      int
	membership *membership
	request    *request
	wake       chan struct{} // holds at most one signal, which may be stale

	timer *time.Timer // belongs to the call that is running

	_         cacheLine
	outcome   error           // set by whoever fails the round, and read once the phase is finished
	ctx       context.Context // of the call that is waiting; under the backend's mutex
	entered   uint64          // one more than the last round that the member came to; under the backend's mutex
	unclaimed atomic.Bool     // the member's share of the round's work, which whoever clears this must do
	asleep    atomic.Bool
	_         cacheLine
}

func newShmGroup(b *shmBackend, id groupID, ranks []int) *shmGroup {
	g := &shmGroup{backend: b, id: id, ranks: ranks, links: make([]shmLink, len(ranks)), arrivals: &b.outermost}
	if id != rootGroup {
		g.arrivals = &arrivals{}
	}
	for i := range g.links {
		g.links[i].group, g.links[i].index, g.links[i].wake = g, i, make(chan struct{}, 1)
	}
	return g
}

func (l *shmLink) exchange(ctx context.Context, round uint64) error {
	g, b, cancelled := l.group, l.group.backend, ctx.Err() != nil
	own := l.offer()
	b.mu.Lock()
	if round < g.round || g.broken != nil {
		defer b.mu.Unlock()
		return g.failureOf(round)
	}
	g.arrived++
	l.entered, l.ctx, l.outcome = round+1, ctx, nil
	switch {
	case cancelled:
		b.running--
		g.failRound(l.membership.gaveUp(ctx, g.missing()))
		b.mu.Unlock()
	case g.arrived == len(g.links):
		other := g.first
		b.running--
		g.nextRound()
		b.mu.Unlock()
		if own.matches(other) {
			l.accept(other, round)
		} else {
			l.lead(round)
		}
	default:
		g.first = own
		b.block()
		b.mu.Unlock()
		l.await(ctx, round)
	}
	if g.phase.Load() < finished(round) {
		l.help(round)
	}
	return l.outcome
}

func (l *shmLink) interrupt(cause error) {
	g := l.group
	g.backend.mu.Lock()
	defer g.backend.mu.Unlock()
	rank := g.ranks[l.index]
	if g.left == nil {
		g.left = map[int]error{}
	}
	g.left[rank] = errDeparted(rank, cause)
	g.fail(g.left[rank])
	for _, pair := range g.pairs {
		pair.failIfGone(g.left)
	}
}

func (l *shmLink) leave(cause error) {
	l.interrupt(cause)
	g := l.group
	g.backend.mu.Lock()
	defer g.backend.mu.Unlock()
	g.leavers++
	if g.leavers == len(g.links) {
		for _, over := range append(g.pairs, g) {
			delete(g.backend.groups, over.id)
		}
	}
}

// The methods down to missing need the backend's mutex.

func (l *shmLink) waiting() bool { return l.entered > l.group.round }

func (g *shmGroup) failureOf(round uint64) error {
	f := g.failures[round]
	if f == nil {
		return g.broken
	}
	f.absent--
	if f.absent == 0 {
		delete(g.failures, round)
	}
	return f.err
}

func (g *shmGroup) addPair(pair *shmGroup) {
	g.pairs = append(g.pairs, pair)
	pair.failIfGone(g.left)
}

// failIfGone fails the group if one of its members is among those gone.
func (g *shmGroup) failIfGone(gone map[int]error) {
	for _, rank := range g.ranks {
		if err := gone[rank]; err != nil {
			g.fail(err)
		}
	}
}

func (g *shmGroup) fail(err error) {
	if g.broken != nil {
		return
	}
	g.broken = err
	if g.arrived > 0 {
		g.failRound(err)
	}
}

// nextRound ends the arrivals for a round, and counts those who came as running again.
func (g *shmGroup) nextRound() {
	g.backend.running += g.arrived
	*g.arrivals = arrivals{round: g.round + 1}
}

func (g *shmGroup) failRound(err error) {
	round := g.round
	if absent := len(g.links) - g.arrived; absent > 0 {
		if g.failures == nil {
			g.failures = map[uint64]*failure{}
		}
		g.failures[round] = &failure{err, absent}
	}
	for i := range g.links {
		if l := &g.links[i]; l.waiting() {
			l.outcome = err
		}
	}
	g.nextRound()
	g.advance(finished(round))
}

func (g *shmGroup) missing() (ranks []int) {
	for i := range g.links {
		if !g.links[i].waiting() {
			ranks = append(ranks, g.ranks[i])
		}
	}
	return ranks
}

// advance is called by one goroutine at a time: that which ends the arrivals, or does the last share of the work.
func (g *shmGroup) advance(phase uint64) {
	g.phase.Store(phase)
	if g.sleepers.Load() == 0 {
		return
	}
	for i := range g.links {
		if l := &g.links[i]; l.asleep.Load() {
			select {
			case l.wake <- struct{}{}:
			default:
			}
		}
	}
}

// await returns when the round has been checked, or has failed.
func (l *shmLink) await(ctx context.Context, round uint64) {
	g, b := l.group, l.group.backend
	if l.spin(working(round)) {
		return
	}
	if l.timer == nil {
		l.timer = time.NewTimer(b.timeout)
	}
	defer l.timer.Stop()
	l.timer.Reset(min(b.stall, b.timeout))
	reached := l.sleep(working(round), ctx.Done(), l.timer.C)
	if !reached && ctx.Err() == nil && b.stall < b.timeout {
		l.timer.Reset(b.timeout - b.stall)
		l.warn(ctx, round)
		reached = l.sleep(working(round), ctx.Done(), l.timer.C)
	}
	if reached {
		return
	}
	b.mu.Lock()
	switch {
	case g.round != round: // too late to withdraw: the work may have begun
	case ctx.Err() != nil:
		g.failRound(l.membership.gaveUp(ctx, g.missing()))
	default:
		g.failRound(l.membership.timedOut(b.timeout, g.missing()))
	}
	b.mu.Unlock()
	l.sleep(working(round), nil, nil)
}

// warn logs a stall, unless another member has.
func (l *shmLink) warn(ctx context.Context, round uint64) {
	g := l.group
	g.backend.mu.Lock()
	var missing []int
	if g.round == round && !g.warned {
		g.warned, missing = true, g.missing()
	}
	g.backend.mu.Unlock()
	if missing != nil {
		l.membership.warn(ctx, missing, g.backend.report(ctx))
	}
}

func (l *shmLink) spin(phase uint64) bool {
	g := l.group
	return !g.backend.neverSpin && spin.Until(func() bool { return g.phase.Load() >= phase })
}

// sleep reports whether the group reached the phase before either channel fired.
func (l *shmLink) sleep(phase uint64, cancelled <-chan struct{}, expired <-chan time.Time) bool {
	g := l.group
	l.asleep.Store(true)
	g.sleepers.Add(1)
	defer g.sleepers.Add(-1)
	defer l.asleep.Store(false)
	for g.phase.Load() < phase {
		select {
		case <-l.wake:
		case <-cancelled:
			return false
		case <-expired:
			return false
		}
	}
	return true
}
