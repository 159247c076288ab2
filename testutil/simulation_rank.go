package testutil

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/lockstep/lockstep/collective"
)

// A Rank is one process of a simulated cluster. Calls to its methods may overlap, and must end with its program.
type Rank struct {
	transport *simulatedTransport

	mu    sync.Mutex // guards the fields below
	marks []mark
	work  []work
}

// A mark is a point in a rank's program.
type mark struct {
	name string
	at   time.Duration
	sent traffic // up to here
}

// A work is a stretch of compute time.
type work struct {
	name            string
	start, duration time.Duration
}

// Index returns the rank's number, from 0.
func (r *Rank) Index() int { return r.transport.rank }

// Transport returns the rank's end of the network, for [collective.RunOver] or parallel.Join. Its Send never waits.
// It is closed when the program returns, if not before.
func (r *Rank) Transport() collective.Transport { return r.transport }

// Mark names the point that the rank has reached, for [Simulation.Between] and the timeline. It takes no time.
func (r *Rank) Mark(name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.marks = append(r.marks, r.here(name))
}

func (r *Rank) here(name string) mark {
	return mark{name: name, at: r.transport.network.now(), sent: r.transport.sentSoFar()}
}

// Compute spends the given time, multiplied by the machine's slowdown, or fails when ctx ends. The timeline shows it
// under the given name.
func (r *Rank) Compute(ctx context.Context, name string, duration time.Duration) error {
	if err := checkDuration("the compute time of "+name, duration); err != nil {
		return err
	}
	n := r.transport.network
	slowdown := n.cluster.Slowdowns[n.cluster.place(r.Index())[machineLevel]]
	duration = scaled(duration, cmp.Or(slowdown, 1))
	if duration == 0 || ctx.Err() != nil {
		return ctx.Err()
	}
	start, timer := n.now(), time.NewTimer(duration)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.work = append(r.work, work{name: name, start: start, duration: n.now() - start})
	return ctx.Err()
}
