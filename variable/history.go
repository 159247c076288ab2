package variable

import (
	"slices"
	"sync"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A version is a variable's value from some commit on. A zero value marks its destruction.
type version struct {
	since uint64
	value ops.Handle
}

// A timeline orders commits, and keeps each old version for just as long as an open snapshot can see it.
// Its mutex is never held during a call to a device.
type timeline struct {
	mu        sync.Mutex
	now       uint64
	snapshots map[uint64]int     // how many are open, by time
	withPast  map[*Variable]bool // those that have more than one version
}

// history spans the process, since one step may use variables of any devices.
var history = timeline{snapshots: map[uint64]int{}, withPast: map[*Variable]bool{}}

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

func (h *timeline) valueAt(v *Variable, time uint64) ops.Handle {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, candidate := range slices.Backward(v.versions) {
		if candidate.since <= time {
			return candidate.value
		}
	}
	return ops.Handle{}
}

func (v *Variable) latest() version { return v.versions[len(v.versions)-1] }

// commit publishes the assignments of a step whose snapshot was taken at the given time.
func (h *timeline) commit(time uint64, uses []*use) error {
	if !slices.ContainsFunc(uses, func(u *use) bool { return !u.assigned.IsZero() }) {
		return nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, u := range uses {
		switch latest := u.variable.latest(); {
		case latest.value.IsZero():
			return u.variable.errDestroyed()
		case u.depends && latest.since > time:
			return tensor.Errorf(tensor.Aborted, "variable %q was changed by another step after this one read it; run the step again", u.variable.name)
		}
	}
	h.now++
	for _, u := range uses {
		if !u.assigned.IsZero() {
			h.publish(u.variable, u.assigned)
		}
	}
	return nil
}

func (h *timeline) destroy(v *Variable) {
	h.mu.Lock()
	if !v.latest().value.IsZero() {
		h.now++
		h.publish(v, ops.Handle{})
	}
	h.pruneAndUnlock()
}

func (h *timeline) publish(v *Variable, value ops.Handle) {
	v.versions = append(v.versions, version{h.now, value})
	h.withPast[v] = true
}

func (h *timeline) pruneAndUnlock() {
	var unseen []ops.Handle
	for v := range h.withPast {
		kept := v.versions[:0]
		for i, old := range v.versions {
			if i == len(v.versions)-1 || h.isOpenBetween(old.since, v.versions[i+1].since) {
				kept = append(kept, old)
			} else {
				unseen = append(unseen, old.value)
			}
		}
		clear(v.versions[len(kept):])
		if v.versions = kept; len(kept) == 1 {
			delete(h.withPast, v)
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
