package testutil

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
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

// Simulate runs a program for each rank of a cluster, on the fake clock of testing/synctest, and returns when all have.
// Only messages, [Rank.Compute], the ops of a [Rank.Device] and sleeping take simulated time.
//
// The first rank to fail or panic ends the others' contexts, and gives the error. The record of such a run is returned
// too, for its timeline. Each rank must make its own devices and close them, and none may call synctest.Wait.
func Simulate(t *testing.T, cluster Cluster, program func(context.Context, *Rank) error) (s *Simulation, err error) {
	if t == nil || program == nil {
		return nil, invalid.Argument("Simulate needs a test and a program that are not nil")
	}
	if err := cluster.check(); err != nil {
		return nil, err
	}
	defer func() {
		if value := recover(); value != nil && err == nil { // from synctest
			err = tensor.Errorf(tensor.FailedPrecondition, "%v; have each rank close its devices and end its goroutines, and call Simulate outside any bubble", value)
		}
	}()
	synctest.Test(t, func(t *testing.T) {
		s = newSimulation(&cluster)
		err = s.run(t.Context(), program)
	})
	return s, err
}

func newSimulation(c *Cluster) *Simulation {
	s := &Simulation{network: newNetwork(c), ends: make([]mark, c.Ranks)}
	for _, transport := range s.network.transports {
		s.ranks = append(s.ranks, &Rank{transport: transport})
	}
	return s
}

// An exit is how a rank's program ended.
type exit struct {
	rank int
	err  error
}

func (s *Simulation) run(ctx context.Context, program func(context.Context, *Rank) error) error {
	networkCtx, stopNetwork := context.WithCancel(ctx)
	var carrying sync.WaitGroup
	carrying.Go(func() { s.network.run(networkCtx) })
	defer carrying.Wait()
	defer stopNetwork()

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	exits := make(chan exit, len(s.ranks))
	running := map[int]bool{}
	for _, r := range s.ranks {
		running[r.Index()] = true
		go runRank(ctx, r, program, exits)
	}

	// Ranks that are stuck at the first tick are cancelled. Those that ignore that are abandoned at the next.
	stuck := time.NewTicker(horizon)
	defer stuck.Stop()
	for len(running) > 0 {
		select {
		case e := <-exits:
			delete(running, e.rank)
			s.ends[e.rank] = s.ranks[e.rank].here("")
			if e.err != nil { // the first is the cause, since news of it takes time to reach the others
				fail(fmt.Errorf("rank %d: %w", e.rank, e.err))
			}
		case <-stuck.C:
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			fail(errDeadlock(running))
		}
	}
	return context.Cause(ctx)
}

func runRank(ctx context.Context, r *Rank, program func(context.Context, *Rank) error, exits chan<- exit) {
	err := guard.ErrGoexit
	defer func() {
		_ = r.transport.Close() // it cannot fail
		exits <- exit{r.Index(), err}
	}()
	defer guard.Recover(&err)
	err = program(ctx, r)
}

func errDeadlock(running map[int]bool) error {
	const shown = 8
	ranks := slices.Sorted(maps.Keys(running))
	list := fmt.Sprint(ranks[:min(len(ranks), shown)])
	if len(ranks) > shown {
		list += fmt.Sprintf(" and %d more", len(ranks)-shown)
	}
	return tensor.Errorf(tensor.DeadlineExceeded, "ranks %s had not returned after %v of simulated time; look for a wait that nothing ends", list, horizon)
}
