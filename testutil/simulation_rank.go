package testutil

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/collective"
)

// A Rank is one process of a simulated cluster. Its methods may be called concurrently, but not after its program has
// returned.
type Rank struct {
	// These never change.
	transport *simulatedTransport
	store     *store
	faults    *injector               // or nil
	ctx       context.Context         // of its program
	interrupt context.CancelCauseFunc // ends that
	killed    chan struct{}           // closed, under the scheduler's mutex, once nothing that it does has any effect

	exited    bool         // its program has returned; under the scheduler's mutex
	devices   atomic.Int32 // wrapped so far
	recording atomic.Bool  // its ops are those of Record

	mu      sync.Mutex // guards the fields below; it is taken after the scheduler's
	records []stepRecord
	marks   []mark
	work    []work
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

// Transport returns the rank's end of the network, for [collective.RunOver] or parallel.Join. Its Send takes no time.
// It is closed when the program returns, if not before.
func (r *Rank) Transport() collective.Transport { return r.transport }

// Mark names the point that the rank has reached, for [Simulation.Between] and the timeline. It takes no time.
func (r *Rank) Mark(name string) {
	here := r.here(name)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.marks = append(r.marks, here)
}

func (r *Rank) here(name string) mark {
	return mark{name: name, at: r.transport.network.now(), sent: r.transport.sentSoFar()}
}

// Compute stands in for work that takes the given simulated time, multiplied by the machine's slowdown. It fails if ctx
// ends first. The timeline shows the work under the given name.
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

func (r *Rank) isKilled() bool {
	select {
	case <-r.killed:
		return true
	default:
		return false
	}
}

// kill needs the scheduler's mutex. Go cannot end a goroutine, so the program is cut off from everything and left to unwind.
func (r *Rank) kill() {
	if r.isKilled() || r.exited {
		return
	}
	close(r.killed)
	r.transport.close(true)
	r.interrupt(errKilled)
}
