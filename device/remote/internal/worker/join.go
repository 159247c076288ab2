package worker

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/remote/internal/mailbox"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// memberOverhead is charged for each member of a group that a worker has an endpoint of.
const memberOverhead = 2 << 10

// A pendingGroup is one endpoint of a group on a worker, until a lane has joined for each of its members.
type pendingGroup struct {
	members  *collective.Group
	size     int
	unjoined map[int]bool // by rank
	err      error        // why it could not be made
}

// join gives the lane its member of a group, which it leaves when it finishes.
func (l *lane) join(description *protocol.Group) error {
	s, id, rank := l.session, description.GetId(), l.site.Replica
	pending := s.pendingGroups[id]
	if pending == nil && description.GetByPlace() && len(description.Members) == 0 {
		l.refuse("Execute", &l.site, tensor.Errorf(tensor.Canceled, "the group's step is over"))
		return nil
	}
	if pending == nil {
		if len(description.GetMembers()) != l.site.Replicas || int(slices.Max(description.Members)) >= len(description.Places) {
			return invalid.Argument("a group needs a member for each of its %d replicas, each at one of its places", l.site.Replicas)
		}
		if description.CollectiveVersion > s.collectiveVersion {
			return invalid.Argument("a group wants version %d of the collectives' messages, which this worker has not offered", description.CollectiveVersion)
		}
		s.router.Expire(description)
		maps.DeleteFunc(s.pendingGroups, func(id uint64, _ *pendingGroup) bool { return s.router.IsOver(id) })
		pending = s.connectGroup(description, rank)
		s.pendingGroups[id] = pending
	}
	if l.member != nil || pending.size != l.site.Replicas || !pending.unjoined[rank] {
		return invalid.Argument("a lane joins one group, as a member that is at this worker and has no other lane")
	}
	delete(pending.unjoined, rank)
	if len(pending.unjoined) == 0 {
		delete(s.pendingGroups, id)
	}
	if pending.err != nil {
		l.refuse("Execute", &l.site, pending.err)
		return nil
	}
	l.member, l.site.Group = pending.members.Member(rank), pending.members
	return nil
}

// connectGroup makes the endpoint of a group that has the given member.
func (s *session) connectGroup(description *protocol.Group, member int) *pendingGroup {
	owners, _ := mailbox.Endpoints(description)
	pending := &pendingGroup{size: len(owners), unjoined: map[int]bool{}}
	for rank, owner := range owners {
		if owner == owners[member] {
			pending.unjoined[rank] = true
		}
	}
	cost := 0 // a lane's own charge covers an endpoint that lasts no longer than it
	if len(pending.unjoined) > 1 {
		cost = collective.MaxMessage + len(owners)*memberOverhead
	}
	var box *mailbox.Mailbox
	box, pending.err = s.openMailbox(description, owners[member], cost)
	if pending.err == nil {
		timeout := collective.WithTimeout(time.Duration(description.TimeoutNanos))
		pending.members, pending.err = box.Connect(description, owners, timeout, collective.WithStallWarning(30*time.Second, s.worker.config.Logger))
	}
	return pending
}

// openMailbox opens one endpoint of a group's transport.
func (s *session) openMailbox(description *protocol.Group, endpoint, cost int) (*mailbox.Mailbox, error) {
	if len(description.Places) > maxLinks {
		return nil, tensor.Errorf(tensor.ResourceExhausted, "the replicas of a step may be on %d workers", maxLinks)
	}
	routes := make([]mailbox.Sender, len(description.Places))
	for i, place := range description.Places {
		routes[i] = s.routeTo(place)
	}
	_, places := mailbox.Endpoints(description)
	return s.router.Open(description.Id, endpoint, mailbox.Identities(description, places), cost, func(ctx context.Context, letter *protocol.Letter) error {
		return routes[places[letter.To]](ctx, letter)
	})
}
