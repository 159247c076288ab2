package testutil

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// horizon is the longest that a simulation lasts. When all its goroutines are blocked, the clock jumps there.
const horizon = 30 * 24 * time.Hour

// A Simulation is the record of a program that [Simulate] has run.
type Simulation struct {
	network *network
	ranks   []*Rank
	ends    []mark // by rank
}

// Simulate calls program for each rank of a cluster, on the fake clock of testing/synctest, and returns when all the
// calls have returned. Only messages, [Rank.Compute], the ops of a [Rank.Device] and sleeping take simulated time.
//
// If a rank fails or panics, the other ranks' contexts are cancelled and Simulate returns that first error. It returns
// the Simulation too, so that you can look at its timeline. Each rank must create and close its own devices, and must
// not call synctest.Wait.
func Simulate(t *testing.T, cluster Cluster, program func(context.Context, *Rank) error) (s *Simulation, err error) {
	if t == nil || program == nil {
		return nil, invalid.Argument("Simulate needs a test and a program that are not nil")
	}
	if err := cluster.check(); err != nil {
		return nil, err
	}
	err = inBubble(t, func(ctx context.Context, scheduler *scheduler) error {
		ctx, fail := context.WithCancelCause(ctx)
		defer fail(nil)
		s = newSimulation(ctx, newNetwork(scheduler, &cluster, nil), newStore())
		// The first error is the cause, since news of it takes time to reach the others.
		stuck := s.run(program, runLimit{time: horizon}, func(rank int, err error) { fail(fmt.Errorf("rank %d: %w", rank, err)) })
		return cmp.Or(context.Cause(ctx), stuck)
	})
	return s, err
}

func newSimulation(ctx context.Context, n *network, store *store) *Simulation {
	s := &Simulation{network: n, ends: make([]mark, len(n.transports))}
	for _, transport := range n.transports {
		r := &Rank{transport: transport, store: store, faults: n.faults, killed: make(chan struct{})}
		r.ctx, r.interrupt = context.WithCancelCause(ctx)
		s.ranks = append(s.ranks, r)
	}
	return s
}

// An exit is how a rank's program ended.
type exit struct {
	rank int
	err  error
}

// A runLimit says when ranks count as stuck.
type runLimit struct {
	time time.Duration
	busy <-chan struct{} // closed once they have done far more than the program needs; or nil
}

// run tells failed of each rank that returns an error. Ranks that are stuck are killed, and give the error. Those that go on even then
// are abandoned.
func (s *Simulation) run(program func(context.Context, *Rank) error, limit runLimit, failed func(rank int, err error)) (stuck error) {
	exits := make(chan exit, len(s.ranks))
	running := map[int]bool{}
	for _, r := range s.ranks {
		running[r.Index()] = true
		go r.run(program, exits)
	}
	timer := time.NewTimer(limit.time)
	defer timer.Stop()
	giveUp := func(why string) {
		stuck = errDeadlock(running, why, s.network.whereRanksWait())
		limit.busy = nil
		timer.Reset(time.Hour)
		s.killAll(stuck)
	}
	for len(running) > 0 {
		select {
		case e := <-exits:
			delete(running, e.rank)
			s.ends[e.rank] = s.ranks[e.rank].here("")
			if e.err != nil && stuck == nil {
				failed(e.rank, e.err)
			}
		case <-limit.busy:
			time.Sleep(leastDelay) // until all are blocked
			giveUp("after far more messages and calls to the store than the undisturbed run has")
		case <-timer.C:
			if stuck != nil {
				return stuck
			}
			giveUp(fmt.Sprintf("after %v of simulated time", limit.time.Round(time.Hour)))
		}
	}
	return stuck
}

func (s *Simulation) killAll(cause error) {
	s.network.mu.Lock()
	defer s.network.mu.Unlock()
	for _, r := range s.ranks {
		r.interrupt(cause)
		r.kill()
	}
}

func (r *Rank) run(program func(context.Context, *Rank) error, exits chan<- exit) {
	err := guard.ErrGoexit
	defer func() {
		r.exit()
		exits <- exit{r.Index(), err}
	}()
	defer guard.Recover(&err)
	r.transport.network.labelRank(r.Index())
	err = program(r.ctx, r)
}

func (r *Rank) exit() {
	r.transport.network.mu.Lock()
	defer r.transport.network.mu.Unlock()
	r.exited = true
	r.transport.close(true)
	r.interrupt(nil)
}

func errDeadlock(running map[int]bool, when, places string) error {
	const shown = 8
	ranks := slices.Sorted(maps.Keys(running))
	list := fmt.Sprint(ranks[:min(len(ranks), shown)])
	if len(ranks) > shown {
		list += fmt.Sprintf(" and %d more", len(ranks)-shown)
	}
	return tensor.Errorf(tensor.DeadlineExceeded, "ranks %s had not returned %s; look for a wait that nothing ends%s", list, when, places)
}
