package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/bridge"
	"github.com/lockstep/lockstep/internal/foreign"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/spin"
	"github.com/lockstep/lockstep/tensor"
)

var graphs = bridge.Devices.(interface {
	WholeGraph(*customdevice.Graph) (whole *customdevice.Graph, first int)
})

// A device is a worker's device, as a client uses it. Calls return before the worker has run them. Closing it leaves
// the cluster connected.
type device struct {
	spin.Frugal
	home   atomic.Pointer[home] // changed under the mutex
	origin *taskName            // nil unless it can move
	closed atomic.Bool

	mu            sync.Mutex        // guards the fields below
	lanes         map[uint64]*lane  // by the caller's number
	buffers       map[*buffer]bool  // that are alive, if it can move
	steps         []context.Context // whose groups count on its home
	failedReturns int
}

type taskName struct {
	job  string
	task int
}

// A home is one of a task's devices.
type home struct {
	*connection
	index int
}

func newDevice(at *home) *device {
	d := &device{lanes: map[uint64]*lane{}}
	d.home.Store(at)
	return d
}

// stay returns the device's home, from which it will not move by choice until ctx ends.
func (d *device) stay(ctx context.Context) *home {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.steps = slices.DeleteFunc(d.steps, func(step context.Context) bool { return step == ctx || step.Err() != nil })
	d.steps = append(d.steps, ctx)
	return d.home.Load()
}

// inUse needs the mutex.
func (d *device) inUse() bool {
	return len(d.lanes) > 0 || slices.ContainsFunc(d.steps, func(step context.Context) bool { return step.Err() == nil })
}

// A buffer is an id on a worker. Its home and id change only under its owner's mutex, and while that has no lane open.
type buffer struct {
	owner *device
	home  *home
	id    uint64
	typ   customdevice.Type
	freed atomic.Bool
}

// track has the buffers move with the device.
func (d *device) track(buffers ...customdevice.Buffer) {
	if d.origin == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, b := range buffers {
		d.buffers[b.(*buffer)] = true
	}
}

// release has the worker free the value.
func (b *buffer) release() {
	if b.home.ctx.Err() != nil {
		return
	}
	b.home.outbox.PutLater(&protocol.Request{Kind: &protocol.Request_Free{Free: b.id}})
	if wire.SizeOf(b.typ) >= wire.ChunkBytes {
		b.home.outbox.Flush()
	}
}

func (b *buffer) Type() customdevice.Type { return b.typ }

func (d *device) Name() customdevice.Name { return d.home.Load().name() }

func (h *home) name() customdevice.Name {
	name, _ := customdevice.ParseName(h.hello.Devices[h.index]) // the worker has checked it
	name.Job, name.Replica, name.Task = h.job, 0, h.task
	return name
}

func (*device) Queues() bool { return true }

func (d *device) Upload(ctx context.Context, site customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	l, err := d.laneFor(ctx, &site, len(t.Bytes()))
	if err != nil {
		return nil, err
	}
	b := &buffer{owner: d, home: l.home, id: l.lastID.Add(1), typ: customdevice.TypeOf(t)}
	upload := l.request(&site)
	l.working = true
	upload.Kind = &protocol.Request_Upload{Upload: &protocol.Value{Id: b.id, Type: wire.EncodeType(b.typ, 1)}}
	err = l.send(ctx, upload)
	for rest := t.Bytes(); err == nil && len(rest) > 0; rest = rest[min(len(rest), wire.ChunkBytes):] {
		// A copy, since a lost connection ends the wait before the outbox is done.
		chunk := &protocol.Chunk{Id: b.id, Data: bytes.Clone(rest[:min(len(rest), wire.ChunkBytes)])}
		err = l.send(ctx, &protocol.Request{Lane: l.id, Kind: &protocol.Request_Chunk{Chunk: chunk}})
	}
	if err != nil {
		site.Step.Fail(err) // the worker may have a part of the upload
		d.Free(b)
		return nil, err
	}
	d.track(b)
	return b, nil
}

var errLost = tensor.Errorf(tensor.DataLoss, "the value was on a worker that has been lost; keep such values in variables, and list those in the job")

// own takes the open lane, which keeps the buffer from moving.
func (d *device) own(l *lane, b customdevice.Buffer) (*buffer, error) {
	own, ok := b.(*buffer)
	switch {
	case !ok || own.owner != d:
		return nil, invalid.Argument("the buffer belongs to another device; transfer it first")
	case own.freed.Load():
		return nil, tensor.Errorf(tensor.FailedPrecondition, "the buffer has been freed")
	case own.home != l.home:
		return own, errLost
	}
	return own, nil
}

func (d *device) Download(ctx context.Context, site customdevice.Site, b customdevice.Buffer) (*tensor.Tensor, error) {
	l, err := d.laneFor(ctx, &site, 0)
	if err != nil {
		return nil, err
	}
	own, err := d.own(l, b)
	if err != nil {
		return nil, err
	}
	t, err := tensor.Zeros(own.typ.DType, own.typ.Shape()...)
	if err != nil {
		return nil, err
	}
	download := l.request(&site)
	download.Kind = &protocol.Request_Download{Download: own.id}
	if err := l.await(ctx, download, t.Bytes()); err != nil {
		return nil, err
	}
	return foreign.Settle(t), nil
}

// Execute implements [customdevice.Device]. It declines the ops that the worker does not know.
func (d *device) Execute(ctx context.Context, site customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	def, err := customdevice.LookupOp(op.Name)
	if err != nil || def.Foreign || op.Name == customdevice.OpUnwrap {
		return nil, cmp.Or(err, customdevice.ErrDeclined)
	}
	l, err := d.laneFor(ctx, &site, 0)
	if err != nil {
		return nil, err
	}
	if !l.knows(op.Name) {
		return nil, l.decline(def)
	}
	execute := &protocol.Execute{Op: op.Name, Attrs: wire.EncodeAttrs(op.Attrs)}
	for i, operand := range operands {
		own, err := d.own(l, operand)
		if errors.Is(err, errLost) && def.View && i == 0 && len(op.Results) == 1 {
			return []customdevice.Buffer{&buffer{owner: d, home: own.home, typ: op.Results[0]}}, nil
		}
		if err != nil {
			return nil, err
		}
		execute.Operands = append(execute.Operands, own.id)
	}
	results := make([]customdevice.Buffer, len(op.Results))
	for i, t := range op.Results {
		b := &buffer{owner: d, home: l.home, id: l.lastID.Add(1), typ: t}
		results[i], execute.Results = b, append(execute.Results, &protocol.Value{Id: b.id, Type: wire.EncodeType(t, 1)})
	}
	if !wire.Fits(execute) {
		return nil, l.decline(def)
	}
	if !l.outbox.WaitForRoom(ctx.Done(), l.ctx.Done()) {
		return nil, cmp.Or(l.err(), ctx.Err())
	}
	request := l.request(&site)
	request.Kind = &protocol.Request_Execute{Execute: execute}
	if g := op.Graph(); g == nil {
		l.outbox.Put(request)
	} else if !l.call(g, request) {
		return nil, customdevice.ErrDeclined
	}
	l.working = true
	d.track(results...)
	return results, nil
}

func (d *device) Wait(ctx context.Context, site customdevice.Site) error {
	d.mu.Lock()
	l := d.lanes[site.Lane]
	d.mu.Unlock()
	if l == nil && site.Group != nil && site.Replicas > 1 && d.home.Load().cluster.groupOf(site.Group) != nil {
		l, _ = d.open(&site) // so that the others see this member leave; if that fails, they see more
	}
	if l == nil {
		return nil
	}
	defer func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.lanes, site.Lane)
	}()
	return l.finish(ctx, &site)
}

func (d *device) Free(b customdevice.Buffer) {
	own, ok := b.(*buffer)
	if !ok || own.freed.Swap(true) {
		return
	}
	own.owner.mu.Lock()
	defer own.owner.mu.Unlock()
	delete(own.owner.buffers, own)
	own.release()
}

var errDeviceClosed = tensor.Errorf(tensor.FailedPrecondition, "the device is closed; get it from the cluster again")

func (d *device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed.Store(true)
	for _, l := range d.lanes {
		l.site.Step.Fail(errDeviceClosed)
	}
	return nil
}
