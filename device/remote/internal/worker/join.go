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

// memberOverhead is charged for each member of a group that a worker has an end of.
const memberOverhead = 2 << 10

// An assembly is one end of a group on a worker, until a lane has joined for each of its members.
type assembly struct {
	members  *collective.Group
	size     int
	unjoined map[int]bool // by rank
	err      error        // why it could not be made
}

func (l *workLane) join(description *protocol.Group) error {
	s, id, rank := l.session, description.GetId(), l.site.Replica
	a := s.assemblies[id]
	if a == nil && description.GetByPlace() && len(description.Members) == 0 {
		l.refuse("Execute", &l.site, tensor.Errorf(tensor.Canceled, "the group's step is over"))
		return nil
	}
	if a == nil {
		if len(description.GetMembers()) != l.site.Replicas || int(slices.Max(description.Members)) >= len(description.Places) {
			return invalid.Argument("a group needs a member for each of its %d replicas, each at one of its places", l.site.Replicas)
		}
		s.office.Expire(description)
		maps.DeleteFunc(s.assemblies, func(id uint64, _ *assembly) bool { return s.office.IsOver(id) })
		a = s.assemble(description, rank)
		s.assemblies[id] = a
	}
	if l.member != nil || a.size != l.site.Replicas || !a.unjoined[rank] {
		return invalid.Argument("a lane joins one group, as a member that is at this worker and has no other lane")
	}
	delete(a.unjoined, rank)
	if len(a.unjoined) == 0 {
		delete(s.assemblies, id)
	}
	if a.err != nil {
		l.refuse("Execute", &l.site, a.err)
		return nil
	}
	l.member, l.site.Group = a.members.Member(rank), a.members
	return nil
}

// assemble makes the end of a group that has the given member.
func (s *session) assemble(description *protocol.Group, member int) *assembly {
	owners, _ := mailbox.Endpoints(description)
	a := &assembly{size: len(owners), unjoined: map[int]bool{}}
	for rank, owner := range owners {
		if owner == owners[member] {
			a.unjoined[rank] = true
		}
	}
	cost := 0 // a lane's own charge covers an end that lasts no longer than it
	if len(a.unjoined) > 1 {
		cost = collective.MaxMessage + len(owners)*memberOverhead
	}
	var box *mailbox.Mailbox
	box, a.err = s.mailboxIn(description, owners[member], cost)
	if a.err == nil {
		timeout := collective.WithTimeout(time.Duration(description.TimeoutNanos))
		a.members, a.err = collective.ConnectGroup(box, owners, timeout, collective.WithStallWarning(30*time.Second, s.config.Logger))
	}
	return a
}

// mailboxIn opens one end of a group's transport.
func (s *session) mailboxIn(description *protocol.Group, end, cost int) (*mailbox.Mailbox, error) {
	if len(description.Places) > maxLinks {
		return nil, tensor.Errorf(tensor.ResourceExhausted, "the replicas of a step may be on %d workers", maxLinks)
	}
	routes := make([]func(context.Context, *protocol.Letter) error, len(description.Places))
	for i, place := range description.Places {
		routes[i] = s.routeTo(place)
	}
	_, places := mailbox.Endpoints(description)
	return s.office.Open(description.Id, end, mailbox.Identities(description, places), cost, func(ctx context.Context, letter *protocol.Letter) error {
		return routes[places[letter.To]](ctx, letter)
	})
}
