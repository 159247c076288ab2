package client

import (
	"cmp"
	"context"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// windowBytes is the size of the uploads after which a lane waits for the worker.
const windowBytes = 64 << 20

// A lane is one of a step's, as the client sees it.
type lane struct {
	// open sets these, and they do not change.
	placement  *placement  // the device's when the lane was opened
	conn       *connection // the placement's
	id         uint64
	site       customdevice.Site
	stopCancel func() bool // keeps the end of the step from calling cancel

	// Only the calls on the lane use these, and they do not overlap.
	group      *collective.Group // that the worker has been told of
	ops, bytes int               // since the worker last answered
	working    bool              // it has had more than downloads

	// The connection's mutex guards these.
	called  map[uint64]*customdevice.Graph // since the worker last answered, by id
	failure error                          // the one with which it failed the step
}

// laneFor returns the site's lane, ready for one more call.
func (d *device) laneFor(ctx context.Context, site *customdevice.Site, bytes int) (*lane, error) {
	l, err := d.open(site)
	if err != nil {
		return nil, err
	}
	if l.ops >= wire.WindowOps || l.bytes >= windowBytes {
		err = l.await(ctx, &protocol.Request{Lane: l.id, Kind: &protocol.Request_Flush{Flush: &protocol.Empty{}}}, nil)
	}
	l.ops, l.bytes = l.ops+1, l.bytes+bytes
	return l, cmp.Or(err, l.conn.err(), ctx.Err())
}

// open returns the site's lane, which it opens and puts in its group if need be. A lane that cannot join stays open
// until Wait.
func (d *device) open(site *customdevice.Site) (*lane, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	l := d.lanes[site.Lane]
	switch {
	case d.closed.Load():
		return nil, errDeviceClosed
	case site.Step == nil:
		return nil, invalid.Argument("the site has no step; get sites from customdevice.NewStep and Step.NewLane")
	case l == nil:
		at := d.placement.Load()
		l = &lane{placement: at, conn: at.conn, id: at.conn.lastID.Add(1), site: *site}
		if err := l.conn.admit(l); err != nil {
			return nil, err
		}
		d.lanes[site.Lane] = l
		l.conn.forgetIfExhausted()
		open := &protocol.Open{Device: uint32(at.index), Replica: uint32(site.Replica), Replicas: uint32(max(site.Replicas, 1))}
		open.Sharers = l.conn.sharers(site)
		l.conn.outbox.PutLater(&protocol.Request{Lane: l.id, Kind: &protocol.Request_Open{Open: open}})
		l.stopCancel = context.AfterFunc(site.Step.Context(), l.cancel)
	}
	if site.Group != l.group && site.Group != nil && site.Replicas > 1 {
		g := l.conn.cluster.groupOf(site.Group)
		if g == nil {
			return nil, cmp.Or(site.Step.Err(), invalid.Argument("a wrapper hides that the device is remote, so its collectives cannot meet; give the wrapper an Unwrap method"))
		}
		if !g.expects(l, site.Replica) {
			return nil, tensor.Errorf(tensor.Unavailable, "the replica has moved from a lost worker since the step began; run the step again")
		}
		l.group = site.Group
		g.add(l)
	}
	return l, nil
}

func (l *lane) request(site *customdevice.Site) *protocol.Request {
	return &protocol.Request{Lane: l.id, Index: int64(site.Index), Line: wire.Text(site.Line), Inferred: site.Inferred}
}

// cancel stops the lane's work on the worker. Only the end of the step calls it: the lane's peers fail when it stops,
// and the step must have its true cause by then.
func (l *lane) cancel() {
	if l.conn.ctx.Err() == nil {
		l.conn.outbox.Put(&protocol.Request{Lane: l.id, Kind: &protocol.Request_Cancel{Cancel: &protocol.Empty{}}})
	}
}

// failLocked hands a failure on the worker to the step, at once. It needs the connection's mutex.
func (l *lane) failLocked(f *protocol.Failure) {
	if l.site.Step.Context().Err() == nil {
		l.failure = wire.DecodeFailure(f, l.placement.name(), &l.site)
		l.site.Step.Fail(l.failure)
	}
}

// await makes a call that the worker answers when the lane's earlier ones are done. If ctx ends, it fails the step.
func (l *lane) await(ctx context.Context, request *protocol.Request, into []byte) error {
	step := l.site.Step
	stop := context.AfterFunc(ctx, func() { step.Fail(tensor.Errorf(tensor.CodeOf(ctx.Err()), "%w", context.Cause(ctx))) })
	defer stop()
	l.ops, l.bytes = 0, 0
	reply, err := l.conn.ask(context.WithoutCancel(ctx), request, into)
	l.conn.mu.Lock()
	defer l.conn.mu.Unlock()
	l.called = nil
	if err != nil || reply.Failure == nil {
		return err
	}
	// Once the step has ended, the worker's failure is an echo of this lane's cancellation, or of another replica's.
	if ended := step.Context().Err(); ended != nil {
		return cmp.Or(l.failure, ctx.Err(), ended)
	}
	return wire.DecodeFailure(reply.Failure, l.placement.name(), &l.site)
}

// finish ends the lane. It waits for the worker only if that may have a failure to report.
func (l *lane) finish(ctx context.Context, site *customdevice.Site) error {
	wait := l.request(site)
	wait.Kind = &protocol.Request_Wait{Wait: &protocol.Empty{}}
	var err error
	if l.working || l.group != nil {
		err = l.await(ctx, wait, nil)
	} else { // each download has had its answer
		l.conn.expect(wait, nil)
		l.conn.outbox.PutLater(wait)
	}
	l.stopCancel()
	l.conn.mu.Lock()
	defer l.conn.mu.Unlock()
	delete(l.conn.lanes, l.id)
	return err
}

// admit enters a new lane, unless the worker would refuse it. It waits only for lanes that have ended already: open ones
// may be waiting for this one.
func (c *connection) admit(l *lane) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.workerLanes >= wire.MaxLanes {
		if len(c.lanes) >= wire.MaxLanes || c.err() != nil {
			return cmp.Or(c.err(), wire.ErrTooManyLanes)
		}
		c.outbox.Flush()
		c.laneEnded.Wait()
	}
	c.workerLanes++
	c.lanes[l.id] = l
	return nil
}
