package ccl

import (
	"math"
	"slices"
	"sync"
)

// An absence is why a member will make no more calls.
type absence struct {
	err    error // for the calls that would wait for it
	status string
	from   uint64 // the first round that it misses
}

// A roster records which members of a plane are absent. Those in one process share it, so that a departure costs one
// message for each process, and wakes only the calls that it may fail.
type roster struct {
	owners []int // the process of each member
	firsts []int // the first member of each process

	mu      sync.Mutex // guards the fields below and every attendance; it is taken after an endpoint's
	gone    map[int]absence
	present []int // by process: how many of its members are not gone
	groups  map[groupID]*attendance
}

// An attendance records who has left one group.
type attendance struct {
	left     map[int]absence
	earliest uint64 // the first round that one of those misses
	excused  int    // how many of those are also gone

	ranks []int            // nil until a member in this process has joined
	wires []*wire          // of the members that have
	pairs map[int][]*inbox // of their sends and receives, by the rank of the other end
}

func newRoster(owners []int, processes int) *roster {
	r := &roster{owners: owners, gone: map[int]absence{}, present: make([]int, processes), groups: map[groupID]*attendance{}}
	for rank, owner := range owners {
		if r.present[owner] == 0 {
			r.firsts = append(r.firsts, rank)
		}
		r.present[owner]++
	}
	return r
}

// attendance needs the mutex.
func (r *roster) attendance(id groupID) *attendance {
	if r.groups[id] == nil {
		r.groups[id] = &attendance{left: map[int]absence{}, earliest: math.MaxUint64}
	}
	return r.groups[id]
}

// enter has a new wire woken by the absences that concern it, and returns its group's attendance.
func (r *roster) enter(w *wire) *attendance {
	r.mu.Lock()
	defer r.mu.Unlock()
	a := r.attendance(w.place.id)
	a.ranks, a.wires = w.place.ranks, append(a.wires, w)
	if w.parent != nil {
		if w.parent.pairs == nil {
			w.parent.pairs = map[int][]*inbox{}
		}
		other := w.place.ranks[1-w.place.rank]
		w.parent.pairs[other] = append(w.parent.pairs[other], w.inbox)
	}
	return a
}

func (a *attendance) wake() {
	for _, w := range a.wires {
		w.inbox.signal()
	}
}

// markLeft records that a member has left a group. If no other is left in it, it forgets the group, and returns its wires.
func (r *roster) markLeft(id groupID, rank int, why absence) (over []*wire) {
	r.mu.Lock()
	defer r.mu.Unlock()
	a := r.attendance(id)
	if _, known := a.left[rank]; known {
		return nil
	}
	a.left[rank] = why
	if _, gone := r.gone[rank]; gone {
		a.excused++
	}
	if why.from < a.earliest {
		a.earliest = why.from
		a.wake()
	}
	for _, in := range a.pairs[rank] {
		in.signal()
	}
	stays := func(rank int) bool { return a.left[rank].err == nil && r.gone[rank].err == nil }
	if a.ranks == nil || len(a.left)+len(r.gone)-a.excused < len(a.ranks) || slices.ContainsFunc(a.ranks, stays) {
		return nil
	}
	delete(r.groups, id)
	return a.wires
}

// markGone records that a member will make no call in any group that it has not spoken of.
func (r *roster) markGone(rank int, why absence) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, known := r.gone[rank]; known {
		return
	}
	r.gone[rank] = why
	r.present[r.owners[rank]]--
	for _, a := range r.groups {
		if _, left := a.left[rank]; left {
			a.excused++
		} else {
			a.wake()
		}
	}
}

func (r *roster) whyGone(rank int) (why absence, gone bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	why, gone = r.gone[rank]
	return why, gone
}

// absentee returns why some member of the wire's group will not take part in its round, or nil.
func (r *roster) absentee(w *wire) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	a := w.attendance
	if a.earliest > w.round && len(r.gone) == a.excused && w.parent == nil {
		return nil
	}
	for _, rank := range w.place.ranks {
		why, absent := a.left[rank]
		if !absent && w.parent != nil {
			why, absent = w.parent.left[rank]
			why.from = 0 // it never used this pair
		}
		if !absent {
			why, absent = r.gone[rank]
		}
		if absent && why.from <= w.round {
			return why.err
		}
	}
	return nil
}

// delegates returns one member for each process that has one of the given ranks and is still listening.
func (r *roster) delegates(ranks []int) (delegates []int) {
	if len(ranks) == len(r.owners) {
		ranks = r.firsts
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	seen := map[int]bool{}
	for _, rank := range ranks {
		if owner := r.owners[rank]; !seen[owner] && r.present[owner] > 0 {
			seen[owner] = true
			delegates = append(delegates, rank)
		}
	}
	return delegates
}
