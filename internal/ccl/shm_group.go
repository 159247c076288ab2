package ccl

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/internal/spin"
)

type cacheLine [64]byte

// A meeting is one group in shared memory. The last member to arrive for a round checks the requests, and then
// either does the work alone or opens it to the others. Until then a member may give up, which fails the round for
// everyone, latecomers included, so the members stay in step.
type meeting struct {
	hub   *hub
	id    groupID
	ranks []int
	seats []seat

	*gathering
	failures map[uint64]*failure // rounds that ended before everyone came
	departed error               // why no round can be completed any more
	left     map[int]error       // by rank in the outermost group
	vacated  int
	pairs    []*meeting // for sends within this group

	_        cacheLine
	phase    atomic.Uint64 // see working and finished
	sleepers atomic.Int32
	pending  atomic.Int32 // shares of the round's work that are not done
	_        cacheLine
}

// A gathering is what changes with each arrival.
type gathering struct {
	round   uint64 // the one that members are now gathering for
	arrived int
	warned  bool // of a stall in this round
}

// working is the phase once the round's work is open to all, and finished once its members may return.
func working(round uint64) uint64  { return 2*round + 1 }
func finished(round uint64) uint64 { return 2*round + 2 }

type failure struct {
	err    error
	absent int
}

// A seat is the link of one member of a meeting.
type seat struct {
	meeting *meeting
	index   int
	place   *place
	request *request
	wake    chan struct{}
	timer   *time.Timer

	_         cacheLine
	outcome   error           // set by whoever fails the round
	ctx       context.Context // of the call that is waiting
	arrivals  uint64          // one more than the last round that the member came to
	unclaimed atomic.Bool     // the member's share of the round's work
	asleep    atomic.Bool
	_         cacheLine
}

func newMeeting(h *hub, id groupID, ranks []int) *meeting {
	m := &meeting{hub: h, id: id, ranks: ranks, seats: make([]seat, len(ranks)), gathering: &h.outermost}
	if id != rootGroup {
		m.gathering = &gathering{}
	}
	for i := range m.seats {
		m.seats[i].meeting, m.seats[i].index, m.seats[i].wake = m, i, make(chan struct{}, 1)
	}
	return m
}

func (s *seat) exchange(ctx context.Context, round uint64) error {
	m, h, cancelled := s.meeting, s.meeting.hub, ctx.Err() != nil
	h.mu.Lock()
	if round < m.round || m.departed != nil {
		defer h.mu.Unlock()
		return m.failureOf(round)
	}
	m.arrived++
	s.arrivals, s.ctx, s.outcome = round+1, ctx, nil
	switch {
	case cancelled:
		h.running--
		m.abandon(s.place.gaveUp(ctx, m.missing()))
		h.mu.Unlock()
	case m.arrived == len(m.seats):
		h.running--
		m.close()
		h.mu.Unlock()
		s.lead(round)
	default:
		h.block()
		h.mu.Unlock()
		s.await(ctx, round)
	}
	if m.phase.Load() < finished(round) {
		s.help(round)
	}
	return s.outcome
}

func (s *seat) interrupt(cause error) {
	m := s.meeting
	m.hub.mu.Lock()
	defer m.hub.mu.Unlock()
	rank := m.ranks[s.index]
	if m.left == nil {
		m.left = map[int]error{}
	}
	m.left[rank] = departure(rank, cause)
	m.depart(m.left[rank])
	for _, pair := range m.pairs {
		pair.departAny(m.left)
	}
}

func (s *seat) leave(cause error) {
	s.interrupt(cause)
	m := s.meeting
	m.hub.mu.Lock()
	defer m.hub.mu.Unlock()
	if m.vacated++; m.vacated == len(m.seats) {
		for _, over := range append(m.pairs, m) {
			delete(m.hub.meetings, over.id)
		}
	}
}

// The methods down to advance need the hub's mutex.

func (s *seat) waiting() bool { return s.arrivals > s.meeting.round }

func (m *meeting) failureOf(round uint64) error {
	f := m.failures[round]
	if f == nil {
		return m.departed
	}
	if f.absent--; f.absent == 0 {
		delete(m.failures, round)
	}
	return f.err
}

func (m *meeting) adopt(pair *meeting) {
	m.pairs = append(m.pairs, pair)
	pair.departAny(m.left)
}

// departAny ends the meeting if one of its members is among those gone.
func (m *meeting) departAny(gone map[int]error) {
	for _, rank := range m.ranks {
		if err := gone[rank]; err != nil {
			m.depart(err)
		}
	}
}

func (m *meeting) depart(err error) {
	if m.departed != nil {
		return
	}
	if m.departed = err; m.arrived > 0 {
		m.abandon(err)
	}
}

// close ends the gathering for a round.
func (m *meeting) close() {
	m.hub.running += m.arrived
	m.round, m.arrived, m.warned = m.round+1, 0, false
}

func (m *meeting) abandon(err error) {
	round := m.round
	if absent := len(m.seats) - m.arrived; absent > 0 {
		if m.failures == nil {
			m.failures = map[uint64]*failure{}
		}
		m.failures[round] = &failure{err, absent}
	}
	for i := range m.seats {
		if s := &m.seats[i]; s.waiting() {
			s.outcome = err
		}
	}
	m.close()
	m.advance(finished(round))
}

func (m *meeting) missing() (ranks []int) {
	for i := range m.seats {
		if !m.seats[i].waiting() {
			ranks = append(ranks, m.ranks[i])
		}
	}
	return ranks
}

func (m *meeting) advance(phase uint64) {
	m.phase.Store(phase)
	if m.sleepers.Load() == 0 {
		return
	}
	for i := range m.seats {
		if s := &m.seats[i]; s.asleep.Load() {
			select {
			case s.wake <- struct{}{}:
			default:
			}
		}
	}
}

// await returns when the round has been checked, or has failed.
func (s *seat) await(ctx context.Context, round uint64) {
	m, h := s.meeting, s.meeting.hub
	if s.spin(working(round)) {
		return
	}
	if s.timer == nil {
		s.timer = time.NewTimer(h.timeout)
	}
	defer s.timer.Stop()
	s.timer.Reset(min(h.stall, h.timeout))
	reached := s.sleep(working(round), ctx.Done(), s.timer.C)
	if !reached && ctx.Err() == nil && h.stall < h.timeout {
		s.timer.Reset(h.timeout - h.stall)
		s.warn(ctx, round)
		reached = s.sleep(working(round), ctx.Done(), s.timer.C)
	}
	if reached {
		return
	}
	h.mu.Lock()
	switch {
	case m.round != round: // too late to withdraw: the work may have begun
	case ctx.Err() != nil:
		m.abandon(s.place.gaveUp(ctx, m.missing()))
	default:
		m.abandon(s.place.timedOut(h.timeout, m.missing()))
	}
	h.mu.Unlock()
	s.sleep(working(round), nil, nil)
}

// warn logs a stall, unless another member has.
func (s *seat) warn(ctx context.Context, round uint64) {
	m := s.meeting
	m.hub.mu.Lock()
	var missing []int
	if m.round == round && !m.warned {
		m.warned, missing = true, m.missing()
	}
	m.hub.mu.Unlock()
	if missing != nil {
		s.place.warn(ctx, missing, m.hub.report(ctx))
	}
}

func (s *seat) spin(phase uint64) bool {
	m := s.meeting
	return spin.Until(func() bool { return m.phase.Load() >= phase })
}

// sleep reports whether the meeting reached the phase before either channel fired.
func (s *seat) sleep(phase uint64, cancelled <-chan struct{}, expired <-chan time.Time) bool {
	m := s.meeting
	s.asleep.Store(true)
	m.sleepers.Add(1)
	defer m.sleepers.Add(-1)
	defer s.asleep.Store(false)
	for m.phase.Load() < phase {
		select {
		case <-s.wake:
		case <-cancelled:
			return false
		case <-expired:
			return false
		}
	}
	return true
}
