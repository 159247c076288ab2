package worker

import (
	"container/list"
	"crypto/sha256"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/tensor"
)

// minSharedBytes is the least size of a constant that is worth hashing.
const minSharedBytes = 4 << 10

// A graphCache holds the graphs of all a worker's clients. When memory runs short it drops those that no lane is using,
// least recently used first, if their clients can send them again.
type graphCache struct {
	memory *memoryQuota

	// mu guards the fields below, and those of each entry and constant. It is never held while reserving memory, which
	// may call reclaim.
	mu        sync.Mutex
	idle      list.List // of the entries that can be dropped, oldest first
	constants map[constantKey]*constant
}

// A graphEntry is a client's graph.
type graphEntry struct {
	owner *session
	err   error // why it was refused for good; only the owner's goroutine uses it

	// The cache's mutex guards these.
	graph     *loadedGraph // nil if it was dropped or refused
	cost      int          // charged to the quota, apart from the shared constants
	constants []*constant
	users     int // lanes that have pinned it, and a load that has yet to release it
	forgotten bool
	idle      *list.Element // in the cache's list; nil while it has users
}

// A loadedGraph gives replicas of the same shapes the same part, which a device then compiles once. It does not change.
type loadedGraph struct {
	*customdevice.Graph
	sameAs []int // by replica: the first that has its shapes
}

func newLoadedGraph(g *customdevice.Graph) *loadedGraph {
	types := slices.Clone(g.Inputs())
	for _, n := range g.Nodes() {
		types = append(types, n.Op.Results...)
	}
	ragged := slices.DeleteFunc(types, func(t customdevice.Type) bool { return !t.Ragged() })
	loaded, firsts := &loadedGraph{g, make([]int, g.Replicas())}, map[string]int{}
	for replica := range loaded.sameAs {
		var shapes []byte
		for _, t := range ragged {
			shapes = append(shapes, t.ShapeOn(replica).String()...)
		}
		if _, seen := firsts[string(shapes)]; !seen {
			firsts[string(shapes)] = replica
		}
		loaded.sameAs[replica] = firsts[string(shapes)]
	}
	return loaded
}

// callOn returns the op that runs a replica's part.
func (g *loadedGraph) callOn(replica int) customdevice.Op {
	first := g.sameAs[replica]
	return customdevice.Op{Name: customdevice.OpCall, Attrs: customdevice.Attrs{"graph": g.Graph}}.Part(first, first+1)
}

// A constant is a large tensor that one client's graphs share, as the traces of one function for many shapes do.
type constant struct {
	key    constantKey
	tensor *tensor.Tensor
	users  int
}

type constantKey struct {
	owner *session
	typ   string
	sum   [sha256.Size]byte
}

// load makes the entry's graph, which then has one user.
func (c *graphCache) load(d *graphEntry, encoded *protocol.Graph) error {
	if err := wire.CheckGraphSize(encoded); err != nil {
		return err
	}
	loaded := graphEntry{cost: proto.Size(encoded) + wire.GraphSize(encoded)*valueOverhead}
	for _, n := range encoded.Nodes {
		for _, a := range n.GetAttrs() {
			if size := len(a.GetTensor().GetData()); size >= minSharedBytes {
				loaded.cost -= size
			}
		}
	}
	if err := c.memory.Reserve(loaded.cost); err != nil {
		return err
	}
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if loaded.graph == nil {
			c.dropLocked(&loaded)
			return
		}
		d.graph, d.cost, d.constants = loaded.graph, loaded.cost, loaded.constants
		d.users++
	}()
	g, err := wire.DecodeGraph(encoded, func(t *protocol.Tensor) (*tensor.Tensor, error) {
		if len(t.GetData()) < minSharedBytes {
			return wire.DecodeTensor(t)
		}
		shared, err := c.share(d.owner, t)
		if err != nil {
			return nil, err
		}
		loaded.constants = append(loaded.constants, shared)
		return shared.tensor, nil
	})
	if err == nil {
		loaded.graph = newLoadedGraph(g)
	}
	return err
}

// share returns the client's copy of a constant, with one more user. Only the session's goroutine makes its constants.
func (c *graphCache) share(owner *session, encoded *protocol.Tensor) (*constant, error) {
	typ, err := wire.DecodeType(encoded.Type, 1)
	if err != nil {
		return nil, err
	}
	key := constantKey{owner, typ.String(), sha256.Sum256(encoded.Data)}
	c.mu.Lock()
	shared := c.constants[key]
	if shared != nil {
		shared.users++
	}
	c.mu.Unlock()
	if shared != nil {
		return shared, nil
	}
	if err := c.memory.Reserve(len(encoded.Data)); err != nil {
		return nil, err
	}
	t, err := wire.DecodeTensor(encoded)
	if err != nil {
		c.memory.Release(len(encoded.Data))
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.constants[key] = &constant{key: key, tensor: t, users: 1}
	return c.constants[key], nil
}

// use returns the graph, which stays until release is called, or nil if it is not here.
func (c *graphCache) use(d *graphEntry) *loadedGraph {
	c.mu.Lock()
	defer c.mu.Unlock()
	if d.graph != nil {
		c.unlistLocked(d)
		d.users++
	}
	return d.graph
}

func (c *graphCache) release(d *graphEntry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	d.users--
	switch {
	case d.users > 0:
	case d.forgotten:
		c.dropLocked(d)
	case d.owner.redefines:
		d.idle = c.idle.PushBack(d)
	}
}

// forget drops the graph as soon as it has no user.
func (c *graphCache) forget(d *graphEntry) {
	c.mu.Lock()
	defer c.mu.Unlock()
	d.forgotten = true
	if d.users == 0 {
		c.dropLocked(d)
	}
}

// reclaim drops one graph, and reports whether there was any that it could.
func (c *graphCache) reclaim() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	oldest := c.idle.Front()
	if oldest != nil {
		c.dropLocked(oldest.Value.(*graphEntry))
	}
	return oldest != nil
}

func (c *graphCache) dropLocked(d *graphEntry) {
	c.unlistLocked(d)
	for _, shared := range d.constants {
		shared.users--
		if shared.users == 0 {
			delete(c.constants, shared.key)
			c.memory.Release(len(shared.tensor.Bytes()))
		}
	}
	c.memory.Release(d.cost)
	d.graph, d.cost, d.constants = nil, 0, nil
}

func (c *graphCache) unlistLocked(d *graphEntry) {
	if d.idle != nil {
		c.idle.Remove(d.idle)
		d.idle = nil
	}
}
