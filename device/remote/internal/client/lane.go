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
	*home
	id         uint64
	site       customdevice.Site
	group      *collective.Group              // that the worker has been told of
	ops, bytes int                            // since the worker last answered
	working    bool                           // it has had more than downloads
	called     map[uint64]*customdevice.Graph // since the worker last answered; guarded by the connection's mutex
	forget     func() bool
	failure    error // the one with which it failed the step; guarded by the connection's mutex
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
	return l, cmp.Or(err, l.err(), ctx.Err())
}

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
		l = &lane{home: d.home.Load(), site: *site}
		l.id = l.lastID.Add(1)
		if err := l.admit(l); err != nil {
			return nil, err
		}
		d.lanes[site.Lane] = l
		l.forgetIfExhausted()
		open := &protocol.Open{Device: uint32(l.index), Replica: uint32(site.Replica), Replicas: uint32(max(site.Replicas, 1))}
		l.outbox.PutLater(&protocol.Request{Lane: l.id, Kind: &protocol.Request_Open{Open: open}})
		l.forget = context.AfterFunc(site.Step.Context(), l.cancel)
	}
	if site.Group != l.group && site.Group != nil && site.Replicas > 1 {
		g := l.cluster.groupOf(site.Group)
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
	if l.ctx.Err() == nil {
		l.outbox.Put(&protocol.Request{Lane: l.id, Kind: &protocol.Request_Cancel{Cancel: &protocol.Empty{}}})
	}
}

// fail hands a failure on the worker to the step, at once. It needs the connection's mutex.
func (l *lane) fail(f *protocol.Failure) {
	if l.site.Step.Context().Err() == nil {
		l.failure = wire.DecodeFailure(f, l.name(), &l.site)
		l.site.Step.Fail(l.failure)
	}
}

// await makes a call that the worker answers when the lane's earlier ones are done. If ctx ends, it fails the step.
func (l *lane) await(ctx context.Context, request *protocol.Request, into []byte) error {
	step := l.site.Step
	defer context.AfterFunc(ctx, func() { step.Fail(tensor.Errorf(tensor.CodeOf(ctx.Err()), "%w", context.Cause(ctx))) })()
	l.ops, l.bytes = 0, 0
	reply, err := l.ask(context.WithoutCancel(ctx), request, into)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.called = nil
	if err != nil || reply.Failure == nil {
		return err
	}
	// Once the step has ended, the worker's failure is an echo of this lane's cancellation, or of another replica's.
	if ended := step.Context().Err(); ended != nil {
		return cmp.Or(l.failure, ctx.Err(), ended)
	}
	return wire.DecodeFailure(reply.Failure, l.name(), &l.site)
}

func (l *lane) finish(ctx context.Context, site *customdevice.Site) error {
	wait := l.request(site)
	wait.Kind = &protocol.Request_Wait{Wait: &protocol.Empty{}}
	var err error
	if l.working || l.group != nil {
		err = l.await(ctx, wait, nil)
	} else { // each download has had its answer
		l.expect(wait, nil)
		l.outbox.PutLater(wait)
	}
	l.forget()
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.lanes, l.id)
	return err
}
