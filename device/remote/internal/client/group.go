package client

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/mailbox"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/internal/bridge"
	"github.com/lockstep/lockstep/internal/invalid"
)

var groups = bridge.Collective.(interface {
	GroupOf(...*collective.Comm) *collective.Group
	TimeoutOf(...collective.Option) time.Duration
})

// A group is where the replicas of one step meet, as the client sees it.
type group struct {
	description *protocol.Group
	tasks       []*connection // by place; nil for the client

	mu   sync.Mutex           // held until a join is queued, so that the one with the description goes first
	told map[*connection]bool // who has the description
}

// NewGroup implements [facts.MeetingPlace]. The leaves that are not on workers meet the others from this process.
func (d *device) NewGroup(ctx context.Context, leaves []customdevice.Device, options ...collective.Option) (*collective.Group, error) {
	c := d.home.Load().cluster
	g, err := c.place(ctx, leaves)
	if err != nil {
		return nil, err
	}
	g.description.TimeoutNanos = int64(groups.TimeoutOf(options...))

	c.mu.Lock()
	defer c.mu.Unlock()
	c.number(g.description)
	c.office.Expire(g.description)
	members, err := c.localMembers(g, options)
	local := groups.GroupOf(members...)
	c.groups[local] = g
	context.AfterFunc(ctx, func() {
		for _, member := range members {
			member.Leave(context.Cause(ctx))
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.groups, local)
		i, _ := slices.BinarySearch(c.runningGroups, g.description.Id)
		c.runningGroups = slices.Delete(c.runningGroups, i, i+1)
	})
	return local, err
}

// place finds out where each leaf is, and has it stay there until ctx ends, unless its worker is lost.
func (c *Cluster) place(ctx context.Context, leaves []customdevice.Device) (*group, error) {
	g := &group{description: &protocol.Group{ByPlace: true}, told: map[*connection]bool{}}
	places := map[*connection]uint32{}
	for _, leaf := range leaves {
		var task *connection
		if d, ok := customdevice.Find[*device](leaf); ok {
			task = d.stay(ctx).connection
		}
		if _, listed := places[task]; !listed {
			place := &protocol.Place{Identity: []byte(c.identity)}
			if task != nil {
				if task.cluster != c {
					return nil, invalid.Argument("the components are of two clusters, which cannot meet; list all their tasks in one")
				}
				place = &protocol.Place{Address: task.address, Identity: task.hello.Identity}
				g.description.ByPlace = g.description.ByPlace && task.hello.GroupsByPlace
			}
			places[task] = uint32(len(g.tasks))
			g.tasks, g.description.Places = append(g.tasks, task), append(g.description.Places, place)
		}
		g.description.Members = append(g.description.Members, places[task])
	}
	if _, hasLocal := places[nil]; hasLocal {
		for _, task := range g.tasks {
			if task != nil {
				task.noteClientComputes()
			}
		}
	}
	return g, nil
}

// number gives a new group its id, and the news of which others are over. It needs the mutex.
func (c *Cluster) number(description *protocol.Group) {
	const mostListed = 256
	c.lastGroup++
	c.runningGroups = append(c.runningGroups, c.lastGroup)
	listed := min(len(c.runningGroups)-1, mostListed)
	description.Id, description.Oldest = c.lastGroup, c.runningGroups[0]
	description.Horizon, description.Running = c.runningGroups[listed], slices.Clone(c.runningGroups[:listed])
}

func (c *Cluster) localMembers(g *group, options []collective.Option) (members []*collective.Comm, _ error) {
	if !slices.Contains(g.tasks, nil) {
		return nil, nil
	}
	owners, places := mailbox.Endpoints(g.description)
	identities := mailbox.Identities(g.description, places)
	send := func(ctx context.Context, l *protocol.Letter) error {
		if task := g.tasks[places[l.To]]; task != nil {
			return task.send(ctx, &protocol.Request{Kind: &protocol.Request_Letter{Letter: l}})
		}
		return c.office.Deliver(l)
	}
	for end, place := range places {
		if g.tasks[place] != nil {
			continue
		}
		box, err := c.office.Open(g.description.Id, end, identities, 0, send)
		if err != nil {
			return members, err
		}
		joined, err := collective.ConnectGroup(box, owners, options...)
		if err != nil {
			return members, err
		}
		for rank, owner := range owners {
			if owner == end {
				members = append(members, joined.Member(rank))
			}
		}
	}
	return members, nil
}

// groupOf returns nil unless the group is one of a running step's.
func (c *Cluster) groupOf(local *collective.Group) *group {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.groups[local]
}

// expects reports whether the lane is where the group has the replica.
func (g *group) expects(l *lane, replica int) bool {
	members := g.description.Members
	return replica < len(members) && g.tasks[members[replica]] == l.connection
}

// add has the lane's worker put it in the group.
func (g *group) add(l *lane) {
	g.mu.Lock()
	defer g.mu.Unlock()
	description := g.description
	if description.ByPlace && g.told[l.connection] {
		description = &protocol.Group{Id: description.Id, ByPlace: true}
	}
	g.told[l.connection] = true
	l.outbox.Put(&protocol.Request{Lane: l.id, Kind: &protocol.Request_Join{Join: description}})
}
