package client

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/spin"
	"github.com/lockstep/lockstep/tensor"
)

// A device is a worker's device, as a client uses it. Calls return before the worker has run them. Closing it leaves
// the cluster connected. It is safe for concurrent use, with one call at a time on each lane.
type device struct {
	spin.OptOut
	origin *taskName // the task that a replica goes back to; nil unless it can move

	// These are written under the mutex, and may be read without it.
	placement atomic.Pointer[placement]
	closed    atomic.Bool

	mu            sync.Mutex        // guards the fields below; held throughout a return, so that no lane opens meanwhile
	lanes         map[uint64]*lane  // that are open, by the site's number
	buffers       map[*buffer]bool  // that are alive, if it can move
	steps         []context.Context // whose groups count on its placement
	failedReturns int               // since it last lost a worker
}

type taskName struct {
	job  string
	task int
}

// A placement is one of a task's devices. It does not change, and is compared by address: a device that moves gets a
// new one, and the buffers that still have the old one are lost.
type placement struct {
	conn  *connection
	index int // among the worker's devices
}

func newDevice(at *placement) *device {
	d := &device{lanes: map[uint64]*lane{}}
	d.placement.Store(at)
	return d
}

// pin returns the device's placement, from which it will not move by choice until ctx ends.
func (d *device) pin(ctx context.Context) *placement {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.steps = slices.DeleteFunc(d.steps, func(step context.Context) bool { return step == ctx || step.Err() != nil })
	d.steps = append(d.steps, ctx)
	return d.placement.Load()
}

// inUseLocked reports whether a step has a lane on the device, or has pinned it.
func (d *device) inUseLocked() bool {
	return len(d.lanes) > 0 || slices.ContainsFunc(d.steps, func(step context.Context) bool { return step.Err() == nil })
}

func (d *device) Name() customdevice.Name { return d.placement.Load().name() }

func (p *placement) name() customdevice.Name {
	name, _ := customdevice.ParseName(p.conn.hello.Devices[p.index]) // the worker has checked it
	name.Job, name.Replica, name.Task = p.conn.job, 0, p.conn.task
	return name
}

func (*device) Queues() bool { return true }

// laneAt returns nil unless the site's lane is open.
func (d *device) laneAt(site *customdevice.Site) *lane {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.lanes[site.Lane]
}

func (d *device) Wait(ctx context.Context, site customdevice.Site) error {
	l := d.laneAt(&site)
	if l == nil && site.Group != nil && site.Replicas > 1 && d.placement.Load().conn.cluster.groupOf(site.Group) != nil {
		_, _ = d.open(&site) // so that the others see this member leave; if that fails, they see more
		l = d.laneAt(&site)  // one that could not join is open all the same, and must end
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
