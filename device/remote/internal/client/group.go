package client

import (
	"context"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/mailbox"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
)

// A group is where the replicas of one step meet, as the client sees it.
type group struct {
	// These do not change once the group is in the cluster's table.
	description *protocol.Group
	tasks       []*connection       // by place; nil for the client
	replicas    map[*connection]int // how many each task has

	mu   sync.Mutex           // guards told; held until a join is queued, so that the one with the description goes first
	told map[*connection]bool // who has the description
}

// NewGroup implements [driver.Rendezvous]. The leaves that are not on workers meet the others from this process.
func (d *device) NewGroup(ctx context.Context, leaves []customdevice.Device, options ...collective.Option) (*collective.Group, error) {
	c := d.placement.Load().conn.cluster
	g, err := c.locate(ctx, leaves)
	if err != nil {
		return nil, err
	}
	g.description.TimeoutNanos = int64(ccl.Configure(options).Timeout())

	c.mu.Lock()
	defer c.mu.Unlock()
	c.numberLocked(g.description)
	c.router.Expire(g.description)
	members, err := c.localMembers(g, options)
	local := driver.GroupOf(members)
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

// locate finds out where each leaf is, and has it stay there until ctx ends, unless its worker is lost.
func (c *Cluster) locate(ctx context.Context, leaves []customdevice.Device) (*group, error) {
	g := &group{description: &protocol.Group{ByPlace: true, CollectiveVersion: ccl.LatestVersion}, replicas: map[*connection]int{}, told: map[*connection]bool{}}
	places := map[*connection]uint32{}
	for _, leaf := range leaves {
		var task *connection
		if d, ok := customdevice.Find[*device](leaf); ok {
			task = d.pin(ctx).conn
		}
		if _, listed := places[task]; !listed {
			place := &protocol.Place{Identity: []byte(c.identity)}
			if task != nil {
				if task.cluster != c {
					return nil, invalid.Argument("the components are of two clusters, which cannot meet; list all their tasks in one")
				}
				place = &protocol.Place{Address: task.address, Identity: task.hello.Identity}
				g.description.ByPlace = g.description.ByPlace && task.hello.GroupsByPlace
				g.description.CollectiveVersion = min(g.description.CollectiveVersion, task.hello.CollectiveVersion)
			}
			places[task] = uint32(len(g.tasks))
			g.tasks = append(g.tasks, task)
			g.description.Places = append(g.description.Places, place)
		}
		g.description.Members = append(g.description.Members, places[task])
		g.replicas[task]++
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

// numberLocked gives a new group its id, and has it say which others are over.
func (c *Cluster) numberLocked(description *protocol.Group) {
	const mostListed = 256
	c.lastGroup++
	c.runningGroups = append(c.runningGroups, c.lastGroup)
	listed := min(len(c.runningGroups)-1, mostListed)
	description.Id, description.Oldest = c.lastGroup, c.runningGroups[0]
	description.Horizon, description.Running = c.runningGroups[listed], slices.Clone(c.runningGroups[:listed])
}

// localMembers connects the members that are in this process. After an error, it returns those that it has connected.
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
		return c.router.Deliver(l)
	}
	for endpoint, place := range places {
		if g.tasks[place] != nil {
			continue
		}
		box, err := c.router.Open(g.description.Id, endpoint, identities, 0, send)
		if err != nil {
			return members, err
		}
		joined, err := box.Connect(g.description, owners, options...)
		if err != nil {
			return members, err
		}
		for rank, owner := range owners {
			if owner == endpoint {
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
	return replica < len(members) && g.tasks[members[replica]] == l.conn
}

// add has the lane's worker put it in the group.
func (g *group) add(l *lane) {
	g.mu.Lock()
	defer g.mu.Unlock()
	description := g.description
	if description.ByPlace && g.told[l.conn] {
		description = &protocol.Group{Id: description.Id, ByPlace: true}
	}
	g.told[l.conn] = true
	l.conn.outbox.Put(&protocol.Request{Lane: l.id, Kind: &protocol.Request_Join{Join: description}})
}
