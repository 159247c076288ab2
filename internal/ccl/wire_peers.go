package ccl

import (
	"math"
	"slices"
	"sync"
)

// A departure is why a member will make no more calls.
type departure struct {
	err    error // for the calls that would wait for it
	status string
	from   uint64 // the first round that it misses
}

// A peerTable records which members of a world have departed. Those in one process share it, so that a departure costs one
// message for each process, and wakes only the calls that it may fail.
type peerTable struct {
	// These never change.
	owners []int // the process of each member
	firsts []int // the first member of each process

	mu      sync.Mutex // guards the fields below and every peerGroup; it is taken after an endpoint's
	gone    map[int]departure
	present []int // by process: how many of its members are not gone
	groups  map[groupID]*peerGroup

	// The latest groups that were forgotten before all had said that they left, so that late news does not bring them back.
	forgotten [64]groupID
	forgets   int
}

// A peerGroup records who has left one group. The table's mutex guards it.
type peerGroup struct {
	left     map[int]departure
	earliest uint64 // the first round that one of those misses
	alsoGone int    // how many of those are also gone
	onLeave  func() // or nil

	ranks []int            // nil until a member in this process has joined
	links []*wireLink      // of the members that have
	pairs map[int][]*inbox // of their sends and receives, by the rank of the other end
}

func newPeerTable(owners []int, processes int) *peerTable {
	t := &peerTable{owners: owners, gone: map[int]departure{}, present: make([]int, processes), groups: map[groupID]*peerGroup{}}
	for rank, owner := range owners {
		if t.present[owner] == 0 {
			t.firsts = append(t.firsts, rank)
		}
		t.present[owner]++
	}
	return t
}

// group needs the mutex.
func (t *peerTable) group(id groupID) *peerGroup {
	if t.groups[id] == nil {
		t.groups[id] = &peerGroup{left: map[int]departure{}, earliest: math.MaxUint64}
	}
	return t.groups[id]
}

// register has a new link woken by the departures that concern it, and returns the record of its group.
func (t *peerTable) register(w *wireLink) *peerGroup {
	t.mu.Lock()
	defer t.mu.Unlock()
	g := t.group(w.membership.id)
	g.ranks, g.links = w.membership.ranks, append(g.links, w)
	if w.parent != nil {
		if w.parent.pairs == nil {
			w.parent.pairs = map[int][]*inbox{}
		}
		other := w.membership.ranks[1-w.membership.rank]
		w.parent.pairs[other] = append(w.parent.pairs[other], w.inbox)
	}
	return g
}

func (t *peerTable) watch(g *peerGroup, onLeave func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	g.onLeave = onLeave
}

func (g *peerGroup) wake() {
	for _, w := range g.links {
		w.inbox.signal()
	}
}

// markLeft records that a member has left a group. If no other is left in it, it forgets the group, and returns its links.
func (t *peerTable) markLeft(id groupID, rank int, why departure) (over []*wireLink) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.isForgottenLocked(id) {
		return nil
	}
	g := t.group(id)
	if _, known := g.left[rank]; known {
		return nil
	}
	g.left[rank] = why
	if g.onLeave != nil {
		g.onLeave()
	}
	if _, gone := t.gone[rank]; gone {
		g.alsoGone++
	}
	if why.from < g.earliest {
		g.earliest = why.from
		g.wake()
	}
	for _, in := range g.pairs[rank] {
		in.signal()
	}
	stays := func(rank int) bool { return g.left[rank].err == nil && t.gone[rank].err == nil }
	if g.ranks == nil || len(g.left)+len(t.gone)-g.alsoGone < len(g.ranks) || slices.ContainsFunc(g.ranks, stays) {
		return nil
	}
	delete(t.groups, id)
	return g.links
}

func (t *peerTable) forget(id groupID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.groups, id)
	if !t.isForgottenLocked(id) {
		t.forgotten[t.forgets%len(t.forgotten)] = id
		t.forgets++
	}
}

func (t *peerTable) isForgotten(id groupID) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.isForgottenLocked(id)
}

func (t *peerTable) isForgottenLocked(id groupID) bool {
	return t.groups[id] == nil && slices.Contains(t.forgotten[:], id)
}

// markGone records that a member will make no call in any group that it has not spoken of.
func (t *peerTable) markGone(rank int, why departure) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, known := t.gone[rank]; known {
		return
	}
	t.gone[rank] = why
	t.present[t.owners[rank]]--
	for _, g := range t.groups {
		if _, left := g.left[rank]; left {
			g.alsoGone++
		} else {
			g.wake()
		}
	}
}

func (t *peerTable) whyGone(rank int) (why departure, gone bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	why, gone = t.gone[rank]
	return why, gone
}

// checkPresent returns why some member of the link's group will not take part in its round, or nil.
func (t *peerTable) checkPresent(w *wireLink) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	g := w.peers
	if g.earliest > w.round && len(t.gone) == g.alsoGone && w.parent == nil {
		return nil
	}
	for _, rank := range w.membership.ranks {
		why, absent := g.left[rank]
		if !absent && w.parent != nil {
			why, absent = w.parent.left[rank]
			why.from = 0 // it never used this pair
		}
		if !absent {
			why, absent = t.gone[rank]
		}
		if absent && why.from <= w.round {
			return why.err
		}
	}
	return nil
}

// onePerProcess returns one member for each process that has one of the given ranks and is still listening.
func (t *peerTable) onePerProcess(ranks []int) (chosen []int) {
	if len(ranks) == len(t.owners) {
		ranks = t.firsts
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	seen := map[int]bool{}
	for _, rank := range ranks {
		if owner := t.owners[rank]; !seen[owner] && t.present[owner] > 0 {
			seen[owner] = true
			chosen = append(chosen, rank)
		}
	}
	return chosen
}
