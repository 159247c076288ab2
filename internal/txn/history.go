package txn

import (
	"slices"
	"sync"

	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/tensor"
)

// A version is a variable's value from some commit on. A zero value marks its destruction.
type version struct {
	since  uint64
	ticket uint64 // of the transaction that made it
	value  step.Handle
}

// A timeline orders commits, and keeps each old version for just as long as an open snapshot can see it.
// Its mutex is never held during a call to a device.
//
// A transaction takes its place in the order when it is prepared, and cannot be refused from then on. Its vote may be
// long, and nobody waits for that: a later transaction that has read what it assigns is refused, and one that only
// overwrites it wins, whichever of the two is decided first.
type timeline struct {
	mu        sync.Mutex
	now       uint64
	tickets   uint64         // how many transactions have been prepared
	snapshots map[uint64]int // how many are open, by time
	withPast  map[*Cell]bool // those that have more than one version
}

// history spans the process, since one step may use variables of any devices.
var history = timeline{snapshots: map[uint64]int{}, withPast: map[*Cell]bool{}}

func (h *timeline) open() uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.snapshots[h.now]++
	return h.now
}

func (h *timeline) close(time uint64) {
	h.mu.Lock()
	if h.snapshots[time]--; h.snapshots[time] == 0 {
		delete(h.snapshots, time)
	}
	h.pruneAndUnlock()
}

func (h *timeline) valueAt(c *Cell, time uint64) step.Handle {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, candidate := range slices.Backward(c.versions) {
		if candidate.since <= time {
			return candidate.value
		}
	}
	return step.Handle{}
}

// prepare checks a transaction whose snapshot was taken at the given time. If it returns a ticket, decide must follow.
func (h *timeline) prepare(time uint64, uses []*Use) (ticket uint64, _ error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, u := range uses {
		switch latest := u.cell.latest(); {
		case latest.value.IsZero():
			return 0, u.cell.errDestroyed()
		case u.depends && (latest.since > time || u.cell.undecided > 0):
			return 0, tensor.Errorf(tensor.Aborted, "variable %q was changed by another step after this one read it; run the step again", u.cell.Name)
		}
	}
	for _, u := range uses {
		if u.assigns() {
			u.cell.undecided++
		}
	}
	h.tickets++
	return h.tickets, nil
}

// decide publishes the assignments of a prepared transaction, or gives them up.
func (h *timeline) decide(ticket uint64, uses []*Use, commit bool) {
	var overtaken []step.Handle
	h.mu.Lock()
	h.now++
	for _, u := range uses {
		if !u.assigns() {
			continue
		}
		u.cell.undecided--
		switch latest := u.cell.latest(); {
		case !commit: // the step releases what it has kept
		case latest.value.IsZero() || latest.ticket > ticket:
			overtaken = append(overtaken, u.assigned)
		default:
			h.publish(u.cell, version{h.now, ticket, u.assigned})
		}
	}
	h.mu.Unlock()
	for _, value := range overtaken {
		value.Release()
	}
}

func (h *timeline) destroy(c *Cell) {
	h.mu.Lock()
	if !c.latest().value.IsZero() {
		h.now++
		h.publish(c, version{since: h.now})
	}
	h.pruneAndUnlock()
}

func (h *timeline) publish(c *Cell, next version) {
	c.versions = append(c.versions, next)
	h.withPast[c] = true
}

func (h *timeline) pruneAndUnlock() {
	var unseen []step.Handle
	for c := range h.withPast {
		kept := c.versions[:0]
		for i, old := range c.versions {
			if i == len(c.versions)-1 || h.isOpenBetween(old.since, c.versions[i+1].since) {
				kept = append(kept, old)
			} else {
				unseen = append(unseen, old.value)
			}
		}
		clear(c.versions[len(kept):])
		c.versions = kept
		if len(kept) == 1 {
			delete(h.withPast, c)
		}
	}
	h.mu.Unlock()
	for _, value := range unseen {
		value.Release()
	}
}

func (h *timeline) isOpenBetween(start, stop uint64) bool {
	for time := range h.snapshots {
		if start <= time && time < stop {
			return true
		}
	}
	return false
}
