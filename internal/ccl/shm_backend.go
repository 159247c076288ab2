package ccl

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/tensor"
)

// A hub is the fabric of members in one process. The schedule's mutex guards it and its meetings, so it can see
// a deadlock that spans groups.
type hub struct {
	Config
	_ cacheLine
	schedule
	outermost gathering // beside the mutex, which saves each arrival a cache miss
	_         cacheLine
	members   []*member
	meetings  map[groupID]*meeting
	departed  map[int]error // by rank
}

func newHub(config Config, size int) *hub {
	h := &hub{Config: config, members: make([]*member, size), meetings: map[groupID]*meeting{}}
	h.running, h.stuck = size, h.breakDeadlock
	for rank := range size {
		h.members[rank] = &member{Config: &h.Config, fabric: h, schedule: &h.schedule, rank: rank}
	}
	return h
}

func (h *hub) link(p *place) link {
	h.mu.Lock()
	defer h.mu.Unlock()
	m := h.meetings[p.id]
	if m == nil {
		m = newMeeting(h, p.id, p.ranks)
		m.departAny(h.departed)
		if p.parent != nil {
			p.parent.link.(*seat).meeting.adopt(m)
		}
		h.meetings[p.id] = m
	}
	s := &m.seats[p.rank]
	s.place, s.request = p, &p.request
	return s
}

func (h *hub) interrupt(m *member, cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.departed == nil {
		h.departed = map[int]error{}
	}
	h.departed[m.rank] = departure(m.rank, cause)
	for _, meeting := range h.meetings {
		if meeting.departed == nil && slices.Contains(meeting.ranks, m.rank) {
			meeting.depart(h.departed[m.rank])
		}
	}
}

func (h *hub) leave(*member, []*place, error) { h.done() }

func (h *hub) report(context.Context) Report {
	report := make(Report, len(h.members))
	for rank, m := range h.members {
		report[rank] = m.status()
	}
	return report
}

// breakDeadlock fails every call that is waiting, when nobody is left who could end the wait.
func (h *hub) breakDeadlock() {
	// One whose context has ended is about to wake, and still counts as blocked.
	for ctx := range h.waits {
		if (*ctx).Err() != nil {
			return
		}
	}
	waiting := map[int]*seat{}
	for _, m := range h.meetings {
		for i := range m.seats {
			if s := &m.seats[i]; s.waiting() {
				if s.ctx.Err() != nil {
					return
				}
				waiting[m.ranks[i]] = s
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
		path, rank = append(path, rank), waiting[rank].meeting.missing()[0]
	}
	var steps []string
	for _, rank := range path[max(slices.Index(path, rank), 0):] {
		s := waiting[rank]
		steps = append(steps, fmt.Sprintf("member %d waits for member %d in %v", rank, s.meeting.missing()[0], s.request))
	}
	err := tensor.Errorf(tensor.FailedPrecondition, "deadlock: %s; reorder the calls, or overlap them with collective.Start", strings.Join(steps, ", and "))
	for _, m := range h.meetings {
		if m.arrived > 0 {
			m.abandon(err)
		}
	}
}
