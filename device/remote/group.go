package remote

import (
	"context"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/internal/bridge"
	"github.com/lockstep/lockstep/internal/invalid"
)

var groups = bridge.Collective.(interface {
	GroupOf(...*collective.Comm) *collective.Group
	TimeoutOf(...collective.Option) time.Duration
})

// NewGroup implements [facts.MeetingPlace]. The leaves that are not on workers meet the others from this process.
func (d *device) NewGroup(ctx context.Context, leaves []customdevice.Device, options ...collective.Option) (*collective.Group, error) {
	c := d.home.Load().cluster
	description, tasks := &protocol.Group{TimeoutNanos: int64(groups.TimeoutOf(options...))}, make([]*connection, len(leaves))
	places, identities := map[*connection]uint32{}, make([]string, len(leaves))
	for rank, leaf := range leaves {
		place := &protocol.Place{Identity: []byte(c.identity)}
		if other, ok := customdevice.Find[*device](leaf); ok {
			if tasks[rank] = other.home.Load().connection; tasks[rank].cluster != c {
				return nil, invalid.Argument("the components are of two clusters, which cannot meet; list all their tasks in one")
			}
			place = &protocol.Place{Address: tasks[rank].address, Identity: tasks[rank].hello.Identity}
		}
		if _, listed := places[tasks[rank]]; !listed {
			places[tasks[rank]], description.Places = uint32(len(places)), append(description.Places, place)
		}
		description.Members, identities[rank] = append(description.Members, places[tasks[rank]]), string(place.Identity)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastGroup++
	description.Id, description.Oldest = c.lastGroup, c.lastGroup
	for _, running := range c.groups {
		description.Oldest = min(description.Oldest, running.Id)
	}
	c.office.expire(description.Oldest)
	members, err := c.localMembers(description.Id, tasks, identities, options)
	group := groups.GroupOf(members...)
	c.groups[group] = description
	context.AfterFunc(ctx, func() {
		for _, member := range members {
			member.Leave(context.Cause(ctx))
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.groups, group)
	})
	return group, err
}

func (c *Cluster) localMembers(group uint64, tasks []*connection, identities []string, options []collective.Option) (members []*collective.Comm, _ error) {
	send := func(ctx context.Context, l *protocol.Letter) error {
		if task := tasks[l.To]; task != nil {
			return task.send(ctx, &protocol.Request{Kind: &protocol.Request_Letter{Letter: l}})
		}
		return c.office.deliver(l)
	}
	for rank, task := range tasks {
		if task != nil {
			continue
		}
		box, err := c.office.open(group, rank, identities, send)
		if err != nil {
			return members, err
		}
		member, err := collective.Connect(box, options...)
		if err != nil {
			return members, err
		}
		members = append(members, member)
	}
	return members, nil
}

func (c *Cluster) describe(group *collective.Group) *protocol.Group {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.groups[group]
}
