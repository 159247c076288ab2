package client

import (
	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/ir"
)

// A sentGraph is one that a worker knows by a number, or that has to run op by op if that is 0.
type sentGraph struct {
	id    uint64
	bytes int
}

// defineLocked sends a graph unless the worker has it. It needs graphsMu.
func (c *connection) defineLocked(g *customdevice.Graph) sentGraph {
	sent, known := c.graphs.Get(g)
	if known {
		return sent
	}
	var encoded *protocol.Graph
	if c.knowsAll(g) {
		encoded = wire.EncodeGraph(g, c.lastID.Add(1))
	}
	sent = sentGraph{encoded.GetId(), proto.Size(encoded)}
	c.graphs.Add(g, sent) // first, since another may have to make way
	if encoded != nil {
		c.outbox.Put(&protocol.Request{Kind: &protocol.Request_Define{Define: encoded}})
	}
	return sent
}

func (c *connection) knowsAll(g *customdevice.Graph) bool {
	for _, n := range g.Nodes() {
		if !c.knows(n.Op.Name) {
			return false
		}
	}
	return true
}

// forgetIfExhausted takes back all graphs from a worker that has run out of memory, and that cannot drop them itself.
func (c *connection) forgetIfExhausted() {
	exhausted := c.exhausted.Swap(false)
	if exhausted && !c.hello.Redefines {
		c.graphsMu.Lock()
		defer c.graphsMu.Unlock()
		c.graphs.Purge()
	}
}

// call sends the request to run a part of a graph, unless that has to run op by op.
func (l *lane) call(part *customdevice.Graph, request *protocol.Request) bool {
	l.conn.graphsMu.Lock()
	defer l.conn.graphsMu.Unlock()
	whole, replica := ir.WholeOf(part)
	sent := l.conn.defineLocked(whole)
	if sent.id == 0 {
		return false
	}
	l.willCall(whole, sent)
	request.GetExecute().Attrs["graph"].Kind = &protocol.Attr_Graph{Graph: &protocol.Call{Graph: sent.id, Replica: uint32(replica)}}
	l.conn.outbox.Put(request)
	return true
}

// willCall keeps a graph until the worker has taken the lane's call of it, since it may have to be sent again. The worker
// cannot drop it for as long, so it counts against the lane's window.
func (l *lane) willCall(g *customdevice.Graph, sent sentGraph) {
	l.conn.mu.Lock()
	defer l.conn.mu.Unlock()
	if l.called == nil {
		l.called = map[uint64]*customdevice.Graph{}
	}
	if l.called[sent.id] == nil {
		l.called[sent.id] = g
		l.bytes += sent.bytes
	}
}

// redefine answers a worker that misses a graph. It must, since all later requests wait there.
func (c *connection) redefine(lane, id uint64) {
	var g *customdevice.Graph
	c.mu.Lock()
	if l := c.lanes[lane]; l != nil {
		g = l.called[id]
	}
	c.mu.Unlock()
	encoded := &protocol.Graph{Id: id} // which fails the call
	if g != nil {
		encoded = wire.EncodeGraph(g, id)
	}
	c.outbox.Put(&protocol.Request{Kind: &protocol.Request_Redefine{Redefine: encoded}})
}
