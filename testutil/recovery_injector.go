package testutil

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/lockstep/lockstep/customdevice"
)

// An injector strikes one attempt with its faults. The scheduler's mutex guards it. A nil one does nothing.
type injector struct {
	// These are set before the ranks start.
	attempt int
	faults  []fault // of all attempts
	network *network
	ranks   []*Rank
	store   *store
	delays  *rand.Rand // of the store's calls; nil for none

	counts        map[counter]int
	calmFrom      time.Duration // when the faults that have struck are over
	eventsLeft    int           // from then on, until the attempt counts as hung
	busy          chan struct{} // closed when there are none; nil for no limit
	nextOp        opFailure     // of the op that is being counted
	struck        []strike
	failedLocally bool // an op has failed outside any parallel device, where the other ranks need not learn of it
}

// A strike is a fault that has happened.
type strike struct {
	fault
	text string
}

// count needs the scheduler's mutex.
func (in *injector) count(c counter) {
	if in == nil {
		return
	}
	at := in.counts[c]
	in.counts[c]++
	if c.trigger == atEvent && in.busy != nil && in.network.now() > in.calmFrom {
		in.eventsLeft--
		if in.eventsLeft == 0 {
			close(in.busy)
		}
	}
	for _, f := range in.faults {
		if f.attempt != in.attempt || f.counter != c || f.at != at {
			continue
		}
		when := fmt.Sprintf("in attempt %d, at %v %d", in.attempt+1, c.trigger, at+1)
		if step := in.ranks[c.rank].lastStep(); step >= 0 {
			when += fmt.Sprint(", after step ", step)
		}
		in.calmFrom = max(in.calmFrom, in.network.now()+f.duration+silenceTimeout)
		in.struck = append(in.struck, strike{f, when + ": " + f.strike(in, f)})
	}
}

// storeDelay needs the scheduler's mutex. It is about as long as a small step, so that saves in the background span some.
func (in *injector) storeDelay() time.Duration {
	if in == nil || in.delays == nil {
		return leastDelay
	}
	return leastDelay + time.Duration(in.delays.Int64N(int64(2*time.Millisecond)))
}

// troubleStore notes for how long a fault lasts, which may be into later attempts, and returns its end.
func (in *injector) troubleStore(duration time.Duration) (until time.Duration) {
	until = in.network.now() + duration
	in.store.troubleUntil = max(in.store.troubleUntil, until)
	return until
}

// terminate signals the ranks one by one, as launchers do.
func (in *injector) terminate(first int, grace time.Duration) {
	const between = 200 * time.Microsecond
	n := in.network
	for turn := range in.ranks {
		r, at := in.ranks[(first+turn)%len(in.ranks)], n.now()+time.Duration(turn)*between
		n.at(at, func() { r.interrupt(nil) })
		n.at(at+grace, r.kill)
	}
}

type opFailure int

const (
	succeeds opFailure = iota
	failsBefore
	failsAfter
)

var errDeviceFailed = fmt.Errorf("the device has failed: %w", ErrInjected)

// around counts an op, and returns what is to run it.
func (in *injector) around(d *simulatedDevice, call customdevice.Call, next customdevice.Next) customdevice.Next {
	in.network.mu.Lock()
	defer in.network.mu.Unlock()
	in.nextOp = succeeds
	in.count(counter{atOp, d.rank.Index(), d.number})
	failure := in.nextOp
	if failure == succeeds {
		return next
	}
	in.failedLocally = in.failedLocally || call.Site.Group == nil
	return func(ctx context.Context, call customdevice.Call) ([]customdevice.Buffer, error) {
		if failure == failsBefore {
			return nil, errDeviceFailed
		}
		return inspectResults(ctx, call, next, func([]customdevice.Buffer) error { return errDeviceFailed })
	}
}
