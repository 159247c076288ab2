package ccl

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/tensor"
)

// A shmBackend connects members in one process. It has no goroutine: the members do all the work. The detector's mutex
// guards it and all its groups, so it can see a deadlock that spans groups.
type shmBackend struct {
	Config
	_ cacheLine
	deadlockDetector
	outermost arrivals // in the mutex's cache line, which saves each arrival a miss
	_         cacheLine
	members   []*member // never changes, so it is read without the mutex
	groups    map[groupID]*shmGroup
	departed  map[int]error // by rank
}

func newShmBackend(config Config, size int) *shmBackend {
	b := &shmBackend{Config: config, members: make([]*member, size), groups: map[groupID]*shmGroup{}}
	b.running, b.onDeadlock = size, b.breakDeadlock
	for rank := range size {
		b.members[rank] = &member{Config: &b.Config, backend: b, detector: &b.deadlockDetector, rank: rank}
	}
	return b
}

func (b *shmBackend) link(ms *membership) link {
	b.mu.Lock()
	defer b.mu.Unlock()
	g := b.groups[ms.id]
	if g == nil {
		g = newShmGroup(b, ms.id, ms.ranks)
		g.failIfGone(b.departed)
		if ms.parent != nil {
			ms.parent.link.(*shmLink).group.addPair(g)
		}
		b.groups[ms.id] = g
	}
	l := &g.links[ms.rank]
	l.membership, l.request = ms, &ms.request
	return l
}

func (b *shmBackend) interrupt(m *member, cause error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.departed == nil {
		b.departed = map[int]error{}
	}
	b.departed[m.rank] = errDeparted(m.rank, cause)
	for _, g := range b.groups {
		if g.broken == nil && slices.Contains(g.ranks, m.rank) {
			g.fail(b.departed[m.rank])
		}
	}
}

func (b *shmBackend) leave(*member, []*membership, error) { b.done() }

func (b *shmBackend) report(context.Context) Report {
	report := make(Report, len(b.members))
	for rank, m := range b.members {
		report[rank] = m.status()
	}
	return report
}

// breakDeadlock fails every call that is waiting, when nobody is left who could end the wait. It needs the mutex.
func (b *shmBackend) breakDeadlock() {
	// One whose context has ended is about to wake, and still counts as blocked.
	for ctx := range b.waits {
		if (*ctx).Err() != nil {
			return
		}
	}
	waiting := map[int]*shmLink{}
	for _, g := range b.groups {
		for i := range g.links {
			if l := &g.links[i]; l.waiting() {
				if l.ctx.Err() != nil {
					return
				}
				waiting[g.ranks[i]] = l
			}
		}
	}
	if len(waiting) == 0 {
		return
	}
	// Follow who waits for whom until that leads in a circle.
	var path []int
	rank := slices.Min(slices.Collect(maps.Keys(waiting)))
	for waiting[rank] != nil && !slices.Contains(path, rank) {
		path, rank = append(path, rank), waiting[rank].group.missing()[0]
	}
	var steps []string
	for _, rank := range path[max(slices.Index(path, rank), 0):] {
		l := waiting[rank]
		steps = append(steps, fmt.Sprintf("member %d waits for member %d in %v", rank, l.group.missing()[0], l.request))
	}
	err := tensor.Errorf(tensor.FailedPrecondition, "deadlock: %s; reorder the calls, or overlap them with collective.Start", strings.Join(steps, ", and "))
	for _, g := range b.groups {
		if g.arrived > 0 {
			g.failRound(err)
		}
	}
}
