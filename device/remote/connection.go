package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/tensor"
)

// A connection is a client's session with one run of one worker. Once it has ended, it stays so.
type connection struct {
	cluster *Cluster
	job     string
	task    int
	address string
	hello   *protocol.Hello // the worker's

	ctx     context.Context // its cause is why the connection has ended
	end     context.CancelCauseFunc
	running sync.WaitGroup
	outbox  *outbox[*protocol.Request]
	lastID  atomic.Uint64
	fate    atomic.Pointer[string] // what became of the task afterwards

	mu      sync.Mutex
	tickets map[uint64]*ticket
	lanes   map[uint64]*lane
	devices []*device

	defining sync.Mutex // held from looking a graph up until its call is queued
	graphs   *simplelru.LRU[*customdevice.Graph, uint64]
}

// A ticket awaits a reply.
type ticket struct {
	into  []byte // for the chunks of a download; guarded by the connection's mutex
	reply chan *protocol.Reply
}

func (c *connection) String() string {
	return fmt.Sprintf("task %d of job %q, at %s,", c.task, c.job, c.address)
}

func (cl *Cluster) connect(ctx context.Context, job string, task int, address string) (*connection, error) {
	c := &connection{cluster: cl, job: job, task: task, address: address, outbox: newOutbox[*protocol.Request](), tickets: map[uint64]*ticket{}, lanes: map[uint64]*lane{}}
	c.graphs, _ = simplelru.NewLRU(keptGraphs, func(_ *customdevice.Graph, id uint64) { // the size is positive
		c.outbox.put(&protocol.Request{Kind: &protocol.Request_Forget{Forget: id}})
	})
	c.ctx, c.end = context.WithCancelCause(context.Background())
	callCtx, link, err := cl.dial(c.ctx, address)
	if err != nil {
		c.end(err)
		return nil, err
	}
	heard := watch(c.ctx, cl.timeout, &c.running, c.lose)
	c.running.Go(func() {
		defer link.Close() //nolint:errcheck // the connection is over
		c.lose(c.serve(callCtx, protocol.NewWorkerClient(link), heard))
	})
	hello := &protocol.Hello{Version: protocolVersion, Identity: []byte(cl.identity), Ops: opHashes(), TimeoutNanos: int64(cl.timeout)}
	reply, err := c.ask(ctx, &protocol.Request{Kind: &protocol.Request_Hello{Hello: hello}}, nil)
	if err == nil {
		err = checkHello(reply.Hello)
	}
	if err != nil {
		c.lose(err)
		c.running.Wait()
		return nil, context.Cause(c.ctx)
	}
	c.hello, c.devices = reply.Hello, make([]*device, len(reply.Hello.Devices))
	cl.office.lose(string(c.hello.Identity), nil)
	c.running.Go(func() {
		<-c.ctx.Done()
		cl.office.lose(string(c.hello.Identity), context.Cause(c.ctx))
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, l := range c.lanes {
			l.site.Step.Fail(c.err())
		}
	})
	return c, nil
}

func (c *connection) serve(ctx context.Context, client protocol.WorkerClient, heard func()) error {
	stream, err := client.Session(ctx)
	if err != nil {
		return fromStatus(err)
	}
	c.running.Go(func() { // if it fails, receiving says why
		_ = c.outbox.pump(ctx, c.cluster.timeout, func(batch []*protocol.Request) error { return stream.Send(&protocol.Requests{All: batch}) })
	})
	for {
		replies, err := stream.Recv()
		if err != nil {
			return fromStatus(err)
		}
		heard()
		for _, reply := range replies.All {
			if err := c.dispatch(reply); err != nil {
				return err
			}
		}
	}
}

func (c *connection) lose(cause error) { c.end(outOfReach(c.String(), cause)) }

// outOfReach keeps the code of a refusal, and makes anything else Unavailable.
func outOfReach(who string, cause error) error {
	code, verb := tensor.CodeOf(cause), "refuses"
	if !slices.Contains([]tensor.Code{tensor.Unauthenticated, tensor.FailedPrecondition, tensor.ResourceExhausted, tensor.InvalidArgument, tensor.Unimplemented}, code) {
		code, verb = tensor.Unavailable, "cannot be reached"
	}
	return tensor.Errorf(code, "%s %s: %s", who, verb, cause.Error())
}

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
		return c.cluster.office.deliver(reply.Letter)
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
		t.reply <- reply
	}
	return nil
}

// ask sends a request and waits for its reply.
func (c *connection) ask(ctx context.Context, request *protocol.Request, into []byte) (*protocol.Reply, error) {
	t := &ticket{into, make(chan *protocol.Reply, 1)}
	request.Ticket = c.lastID.Add(1)
	c.mu.Lock()
	c.tickets[request.Ticket] = t
	c.mu.Unlock()
	c.outbox.put(request)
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
	if !c.outbox.room(ctx.Done(), c.ctx.Done()) {
		return cmp.Or(c.err(), ctx.Err())
	}
	if c.outbox.putLater(request); request.GetLetter() != nil {
		signal(c.outbox.filled)
	}
	return c.err()
}

// ping returns nil if the worker answers.
func (c *connection) ping(ctx context.Context) error {
	_, err := c.ask(ctx, &protocol.Request{Kind: &protocol.Request_Ping{Ping: &protocol.Empty{}}}, nil)
	return err
}

func (c *connection) close(fate string) {
	c.fate.CompareAndSwap(nil, &fate)
	c.end(tensor.Errorf(tensor.Unavailable, "%v %s", c, fate))
	c.running.Wait()
}

// define sends a graph unless the worker has it. It returns 0 if the graph has to run op by op. It needs c.defining.
func (c *connection) define(g *customdevice.Graph) uint64 {
	id, known := c.graphs.Get(g)
	if known {
		return id
	}
	if !slices.ContainsFunc(g.Nodes(), func(n customdevice.Node) bool { return !c.knows(n.Op.Name) }) {
		if encoded := encodeGraph(g, c.lastID.Add(1)); encoded != nil {
			id = encoded.Id
			defer c.outbox.put(&protocol.Request{Kind: &protocol.Request_Define{Define: encoded}}) // after any that makes way for it
		}
	}
	c.graphs.Add(g, id)
	return id
}

func (c *connection) knows(op string) bool {
	_, known := c.hello.Ops[op]
	return known
}
