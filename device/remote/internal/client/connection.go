package client

import (
	"bytes"
	"context"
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
	"github.com/lockstep/lockstep/internal/liveness"
	"github.com/lockstep/lockstep/tensor"
)

// A connection is a client's session with one run of one worker. Once it has ended, it stays so. It is safe for
// concurrent use. Its goroutines send, receive, watch for silence, and fail its lanes when it ends.
type connection struct {
	// connect sets these, and they do not change once it has returned.
	cluster *Cluster
	job     string
	task    int
	address string
	hello   *protocol.Hello // the worker's
	ctx     context.Context // its cause is why the connection has ended
	end     context.CancelCauseFunc
	outbox  *transport.Outbox[*protocol.Request]

	running        sync.WaitGroup         // its goroutines, which close waits for
	lastID         atomic.Uint64          // lanes, values, graphs and tickets share one series, in which 0 is none
	closeReason    atomic.Pointer[string] // what became of the task; set once, and then reported in place of the cause
	timedOut       atomic.Bool            // it ended because the worker was silent
	restartAwaited atomic.Bool            // a replica has waited for its worker to come back, so no other need
	clientComputes atomic.Bool            // so kinds has the client's
	exhausted      atomic.Bool            // the worker has refused a lane memory

	// The cluster's mutex guards these.
	kinds      []arithmetic.Kind // of all that have computed for the task
	redialling chan struct{}     // nil unless its address is being called again
	redialled  time.Time

	mu          sync.Mutex         // guards the fields down to laneEnded, and some of each ticket's and lane's
	tickets     map[uint64]*ticket // that await their replies
	lanes       map[uint64]*lane   // that are open, by id
	workerLanes int                // how many the worker may have open: each counts until its wait is answered
	devices     []*device          // what Cluster.Devices last returned, by the worker's index
	laneEnded   sync.Cond          // is signalled when workerLanes falls, or the connection ends

	// graphsMu guards graphs. It is held from looking a graph up until its call is queued, so that the request to forget
	// the graph cannot go before that call.
	graphsMu sync.Mutex
	graphs   *simplelru.LRU[*customdevice.Graph, sentGraph]
}

func (c *connection) String() string {
	return fmt.Sprintf("task %d of job %q, at %s,", c.task, c.job, c.address)
}

// connect opens a session. The context bounds only the handshake.
func (cl *Cluster) connect(ctx context.Context, job string, task int, address string) (*connection, error) {
	c := &connection{cluster: cl, job: job, task: task, address: address, outbox: transport.NewOutbox[*protocol.Request](), tickets: map[uint64]*ticket{}, lanes: map[uint64]*lane{}}
	c.graphs, _ = simplelru.NewLRU(wire.MaxGraphs, func(_ *customdevice.Graph, sent sentGraph) { // the size is positive
		c.outbox.Put(&protocol.Request{Kind: &protocol.Request_Forget{Forget: sent.id}})
	})
	c.laneEnded.L = &c.mu
	c.ctx, c.end = context.WithCancelCause(context.Background())
	callCtx, channel, err := cl.config.Transport.Dial(c.ctx, address)
	if err != nil {
		c.end(err)
		return nil, err
	}
	heard := liveness.Watch(c.ctx, cl.config.Transport.Timeout, &c.running, func(err error) {
		c.timedOut.Store(true)
		c.lose(err)
	})
	c.running.Go(func() {
		defer channel.Close() //nolint:errcheck // the connection is over
		err := c.serve(callCtx, protocol.NewWorkerClient(channel), heard)
		c.lose(err)
	})
	if err := c.handshake(ctx); err != nil {
		c.lose(err)
		c.running.Wait()
		return nil, context.Cause(c.ctx)
	}
	cl.router.MarkLost(string(c.hello.Identity), nil)
	c.running.Go(c.failLanesAtEnd)
	return c, nil
}

// handshake exchanges hellos, and keeps the worker's.
func (c *connection) handshake(ctx context.Context) error {
	config := &c.cluster.config
	hello := &protocol.Hello{Version: wire.Version, Identity: []byte(c.cluster.identity), Ops: wire.OpHashes(), TimeoutNanos: int64(config.Transport.Timeout), Redefines: true}
	if config.EditHello != nil {
		config.EditHello(hello)
	}
	reply, err := c.ask(ctx, &protocol.Request{Kind: &protocol.Request_Hello{Hello: hello}}, nil)
	if err != nil {
		return err
	}
	if err := wire.CheckHello(reply.Hello); err != nil {
		return err
	}
	c.hello, c.devices = reply.Hello, make([]*device, len(reply.Hello.Devices))
	c.kinds = []arithmetic.Kind{arithmetic.Of(c.hello.Kernels, int(c.hello.Arithmetic))}
	return nil
}

// failLanesAtEnd waits for the connection to end, and then tells all that depend on its worker.
func (c *connection) failLanesAtEnd() {
	<-c.ctx.Done()
	c.cluster.router.MarkLost(string(c.hello.Identity), context.Cause(c.ctx))
	c.mu.Lock()
	defer c.mu.Unlock()
	c.laneEnded.Broadcast()
	for _, l := range c.lanes {
		l.site.Step.Fail(c.err())
	}
}

// serve runs the stream, and returns why it has ended.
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
	if reason := c.closeReason.Load(); reason != nil {
		return tensor.Errorf(tensor.Unavailable, "%v %s, and what it held is gone; get its devices from the cluster again", c, *reason)
	}
	return context.Cause(c.ctx)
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

func (c *connection) close(reason string) {
	c.closeReason.CompareAndSwap(nil, &reason)
	c.end(tensor.Errorf(tensor.Unavailable, "%v %s", c, reason))
	c.running.Wait()
}

func (c *connection) knows(op string) bool { return wire.Knows(c.hello, op) }
