package client

import (
	"cmp"
	"context"
	"errors"

	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/tensor"
)

// A ticket awaits a reply. The receiving goroutine uses it only under the connection's mutex and while it is in the
// table, so a caller that has removed it has its memory back.
type ticket struct {
	into     []byte               // what a download's chunks have yet to fill
	reply    chan *protocol.Reply // has room for the one reply
	endsLane bool
}

// expect gives a request its ticket.
func (c *connection) expect(request *protocol.Request, into []byte) *ticket {
	t := &ticket{into: into, reply: make(chan *protocol.Reply, 1), endsLane: request.GetWait() != nil}
	request.Ticket = c.lastID.Add(1)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tickets[request.Ticket] = t
	return t
}

// ask sends a request and waits for its reply.
func (c *connection) ask(ctx context.Context, request *protocol.Request, into []byte) (*protocol.Reply, error) {
	t := c.expect(request, into)
	c.outbox.Put(request)
	var err error
	select {
	case reply := <-t.reply:
		return reply, nil
	case <-ctx.Done():
		err = ctx.Err()
	case <-c.ctx.Done():
		err = c.err()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.tickets, request.Ticket)
	return nil, err
}

// send queues a request once there is room. A letter goes at once.
func (c *connection) send(ctx context.Context, request *protocol.Request) error {
	if !c.outbox.WaitForRoom(ctx.Done(), c.ctx.Done()) {
		return cmp.Or(c.err(), ctx.Err())
	}
	c.outbox.PutLater(request)
	if request.GetLetter() != nil {
		c.outbox.Flush()
	}
	return c.err()
}

// ping returns nil if the worker answers.
func (c *connection) ping(ctx context.Context) error {
	_, err := c.ask(ctx, &protocol.Request{Kind: &protocol.Request_Ping{Ping: &protocol.Empty{}}}, nil)
	return err
}

// dispatch hands a reply to whoever awaits it, and never waits itself. An error ends the connection.
func (c *connection) dispatch(reply *protocol.Reply) error {
	if reply.GetLetter() != nil {
		return c.cluster.router.Deliver(reply.Letter)
	}
	if reply.GetMissing() != 0 {
		c.redefine(reply.Lane, reply.Missing)
		return nil
	}
	if tensor.Code(reply.GetFailure().GetCode()) == tensor.ResourceExhausted {
		c.exhausted.Store(true)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	t, l := c.tickets[reply.GetTicket()], c.lanes[reply.GetLane()]
	switch {
	case reply.GetTicket() == 0 && l != nil:
		l.failLocked(reply.Failure)
	case t == nil: // its caller has gone
	case len(reply.Chunk) > len(t.into):
		return errors.New("it sent more than was asked for")
	case len(reply.Chunk) > 0:
		copied := copy(t.into, reply.Chunk)
		t.into = t.into[copied:]
	case len(t.into) > 0 && reply.Failure == nil:
		return errors.New("it sent less than was asked for")
	default:
		delete(c.tickets, reply.Ticket)
		if t.endsLane {
			c.workerLanes--
			c.laneEnded.Broadcast()
		}
		t.reply <- reply
	}
	return nil
}
