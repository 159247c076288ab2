package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/arithmetic"
	"github.com/lockstep/lockstep/tensor"
)

// A connection is a client's session with one run of one worker. Once it has ended, it stays so.
type connection struct {
	cluster *Cluster
	job     string
	task    int
	address string
	hello   *protocol.Hello // the worker's

	ctx            context.Context // its cause is why the connection has ended
	end            context.CancelCauseFunc
	running        sync.WaitGroup
	outbox         *transport.Outbox[*protocol.Request]
	lastID         atomic.Uint64
	fate           atomic.Pointer[string] // what became of the task afterwards
	silent         atomic.Bool            // it ended at the timeout
	mourned        atomic.Bool            // a replica has waited for its worker to come back
	clientComputes atomic.Bool            // so kinds has the client's

	// The cluster's mutex guards these.
	kinds      []arithmetic.Kind // of all that have computed for the task
	redialling chan struct{}     // nil unless its address is being called again
	redialled  time.Time

	mu      sync.Mutex // guards the fields down to vacancy
	tickets map[uint64]*ticket
	lanes   map[uint64]*lane
	counted int // the lanes that the worker may have open: each until its wait is answered
	devices []*device
	vacancy sync.Cond // is signalled when counted falls, or the connection ends

	defining  sync.Mutex // held from looking a graph up until its call is queued
	graphs    *simplelru.LRU[*customdevice.Graph, sentGraph]
	exhausted atomic.Bool // the worker has refused a lane memory
}

// A ticket awaits a reply.
type ticket struct {
	into  []byte // for the chunks of a download; guarded by the connection's mutex
	reply chan *protocol.Reply
	last  bool // of its lane
}

func (c *connection) String() string {
	return fmt.Sprintf("task %d of job %q, at %s,", c.task, c.job, c.address)
}

func (cl *Cluster) connect(ctx context.Context, job string, task int, address string) (*connection, error) {
	c := &connection{cluster: cl, job: job, task: task, address: address, outbox: transport.NewOutbox[*protocol.Request](), tickets: map[uint64]*ticket{}, lanes: map[uint64]*lane{}}
	c.graphs, _ = simplelru.NewLRU(wire.MaxGraphs, func(_ *customdevice.Graph, sent sentGraph) { // the size is positive
		c.outbox.Put(&protocol.Request{Kind: &protocol.Request_Forget{Forget: sent.id}})
	})
	c.vacancy.L = &c.mu
	c.ctx, c.end = context.WithCancelCause(context.Background())
	callCtx, link, err := cl.config.Transport.Dial(c.ctx, address)
	if err != nil {
		c.end(err)
		return nil, err
	}
	heard := transport.Watch(c.ctx, cl.config.Transport.Timeout, &c.running, func(err error) {
		c.silent.Store(true)
		c.lose(err)
	})
	c.running.Go(func() {
		defer link.Close() //nolint:errcheck // the connection is over
		c.lose(c.serve(callCtx, protocol.NewWorkerClient(link), heard))
	})
	hello := &protocol.Hello{Version: wire.Version, Identity: []byte(cl.identity), Ops: wire.OpHashes(), TimeoutNanos: int64(cl.config.Transport.Timeout), Redefines: true}
	if cl.config.EditHello != nil {
		cl.config.EditHello(hello)
	}
	reply, err := c.ask(ctx, &protocol.Request{Kind: &protocol.Request_Hello{Hello: hello}}, nil)
	if err == nil {
		err = wire.CheckHello(reply.Hello)
	}
	if err != nil {
		c.lose(err)
		c.running.Wait()
		return nil, context.Cause(c.ctx)
	}
	c.hello, c.devices = reply.Hello, make([]*device, len(reply.Hello.Devices))
	c.kinds = []arithmetic.Kind{arithmetic.Of(c.hello.Kernels, int(c.hello.Arithmetic))}
	cl.office.MarkLost(string(c.hello.Identity), nil)
	c.running.Go(func() {
		<-c.ctx.Done()
		cl.office.MarkLost(string(c.hello.Identity), context.Cause(c.ctx))
		c.mu.Lock()
		defer c.mu.Unlock()
		c.vacancy.Broadcast()
		for _, l := range c.lanes {
			l.site.Step.Fail(c.err())
		}
	})
	return c, nil
}

func (c *connection) serve(ctx context.Context, client protocol.WorkerClient, heard func()) error {
	stream, err := client.Session(ctx)
	if err != nil {
		return transport.FromStatus(err)
	}
	c.running.Go(func() { // if it fails, receiving says why
		_ = c.outbox.Run(ctx, c.cluster.config.Transport.Timeout, func(batch []*protocol.Request) error { return stream.Send(&protocol.Requests{All: batch}) })
	})
	for {
		replies, err := stream.Recv()
		if err != nil {
			return transport.FromStatus(err)
		}
		heard()
		for _, reply := range replies.All {
			if err := c.dispatch(reply); err != nil {
				return err
			}
		}
	}
}

func (c *connection) lose(cause error) { c.end(transport.Unreachable(c.String(), cause)) }

// err returns why the connection has ended, or nil.
func (c *connection) err() error {
	if c.ctx.Err() == nil {
		return nil
	}
	if fate := c.fate.Load(); fate != nil {
		return tensor.Errorf(tensor.Unavailable, "%v %s, and what it held is gone; get its devices from the cluster again", c, *fate)
	}
	return context.Cause(c.ctx)
}

func (c *connection) dispatch(reply *protocol.Reply) error {
	if reply.GetLetter() != nil {
		return c.cluster.office.Deliver(reply.Letter)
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
	switch t, l := c.tickets[reply.GetTicket()], c.lanes[reply.GetLane()]; {
	case reply.GetTicket() == 0 && l != nil:
		l.fail(reply.Failure)
	case t == nil: // its caller has gone
	case len(reply.Chunk) > len(t.into):
		return errors.New("it sent more than was asked for")
	case len(reply.Chunk) > 0:
		t.into = t.into[copy(t.into, reply.Chunk):]
	case len(t.into) > 0 && reply.Failure == nil:
		return errors.New("it sent less than was asked for")
	default:
		delete(c.tickets, reply.Ticket)
		if t.last {
			c.counted--
			c.vacancy.Broadcast()
		}
		t.reply <- reply
	}
	return nil
}

// expect gives a request its ticket.
func (c *connection) expect(request *protocol.Request, into []byte) *ticket {
	t := &ticket{into: into, reply: make(chan *protocol.Reply, 1), last: request.GetWait() != nil}
	request.Ticket = c.lastID.Add(1)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tickets[request.Ticket] = t
	return t
}

// admit enters a new lane, unless the worker would refuse it. It waits only for lanes that have ended already: open ones
// may be waiting for this one.
func (c *connection) admit(l *lane) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.counted >= wire.MaxLanes {
		if len(c.lanes) >= wire.MaxLanes || c.err() != nil {
			return cmp.Or(c.err(), wire.ErrTooManyLanes)
		}
		c.outbox.Flush()
		c.vacancy.Wait()
	}
	c.counted++
	c.lanes[l.id] = l
	return nil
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
	if c.outbox.PutLater(request); request.GetLetter() != nil {
		c.outbox.Flush()
	}
	return c.err()
}

// ping returns nil if the worker answers.
func (c *connection) ping(ctx context.Context) error {
	_, err := c.ask(ctx, &protocol.Request{Kind: &protocol.Request_Ping{Ping: &protocol.Empty{}}}, nil)
	return err
}

// closeFor closes a connection whose task has the given one now, or none.
func (c *connection) closeFor(successor *connection) {
	switch {
	case successor == nil:
		c.close("has left the cluster")
	case bytes.Equal(successor.hello.Identity, c.hello.Identity):
		c.close("was out of reach for a time")
	default:
		c.close("was replaced: its worker restarted")
	}
}

func (c *connection) close(fate string) {
	c.fate.CompareAndSwap(nil, &fate)
	c.end(tensor.Errorf(tensor.Unavailable, "%v %s", c, fate))
	c.running.Wait()
}

func (c *connection) knows(op string) bool {
	_, known := c.hello.Ops[op]
	return known
}
