package plugin

import (
	"context"
	"sync"
	"unsafe"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/tensor"
)

// A queue is one of the plug-in's, while it serves a lane. Only that lane's calls use it, or else Close.
type queue struct {
	object  uintptr
	site    customdevice.Site // of the lane's first call
	pending []origin          // by id: the calls since the last wait
	err     error             // the lane's first failure
}

// An origin says where a call came from, for when its work fails.
type origin struct {
	op, line string
	program  *program            // nil unless the call runs one
	graph    *customdevice.Graph // which keeps the program until the wait
}

// queues are those of one device.
type queues struct {
	mu     sync.Mutex // guards the rest
	byLane map[uint64]*queue
	idle   []uintptr
}

// find returns nil if the lane has no queue.
func (qs *queues) find(lane uint64) *queue {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	return qs.byLane[lane]
}

// takeIdle returns 0 if there is none.
func (qs *queues) takeIdle() uintptr {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if len(qs.idle) == 0 {
		return 0
	}
	object := qs.idle[len(qs.idle)-1]
	qs.idle = qs.idle[:len(qs.idle)-1]
	return object
}

func (qs *queues) add(q *queue) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if qs.byLane == nil {
		qs.byLane = map[uint64]*queue{}
	}
	qs.byLane[q.site.Lane] = q
}

// retire takes an empty queue from its lane.
func (qs *queues) retire(q *queue) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	delete(qs.byLane, q.site.Lane)
	qs.idle = append(qs.idle, q.object)
}

// Queues implements [customdevice.Queueing].
func (d *device) Queues() bool { return d.functions.openQueue != 0 }

func (d *device) queueOf(site *customdevice.Site) (*queue, error) {
	if q := d.queues.find(site.Lane); q != nil {
		return q, q.err
	}
	q := &queue{object: d.queues.takeIdle(), site: *site}
	if q.object == 0 {
		s := &status{}
		q.object = dynlib.Call(d.functions.openQueue, d.object, uintptr(unsafe.Pointer(s)))
		if err := s.err(); err != nil {
			return nil, err
		}
	}
	if q.object == 0 {
		return nil, tensor.Errorf(tensor.Internal, "the plug-in reported no failure, but open_queue returned NULL")
	}
	d.queues.add(q)
	return q, nil
}

// enqueue gives a call its replica and, if the plug-in has queues, its place in the lane's.
func (d *device) enqueue(call *op, site *customdevice.Site, from origin) error {
	call.replica, call.replicas = int32(site.Replica), int32(site.Replicas)
	if !d.Queues() {
		return nil
	}
	q, err := d.queueOf(site)
	if err != nil {
		return err
	}
	call.queue, call.id = q.object, int64(len(q.pending))
	q.pending = append(q.pending, from)
	return nil
}

// drain waits for a queue, which may be nil, and returns its lane's first failure.
func (d *device) drain(q *queue) error {
	if q == nil {
		return nil
	}
	if len(q.pending) == 0 {
		return q.err
	}
	f := newFailure()
	dynlib.Call(d.functions.wait, d.object, q.object, uintptr(unsafe.Pointer(f)))
	if f.code != 0 {
		from := origin{op: customdevice.MethodWait.String()}
		if f.id >= 0 && f.id < int64(len(q.pending)) {
			from = q.pending[f.id]
		}
		q.err = d.blame(&q.site, from, f)
	}
	clear(q.pending)
	q.pending = q.pending[:0]
	return q.err
}

// blame names the op that a failure came from. It is then too late to decline that.
func (d *device) blame(site *customdevice.Site, from origin, f *failure) error {
	err := f.err()
	if f.code == declined {
		err = tensor.Errorf(tensor.Internal, "the plug-in declined work that it had queued; decline in execute, or fail with another code")
	}
	if from.program != nil && f.node >= 0 && f.node < int64(len(from.program.nodes)) {
		n := from.graph.Nodes()[from.program.nodes[f.node]]
		from.op, from.line = n.Op.Name, n.Line
	}
	return &customdevice.CallError{Call: from.op, Device: d.name, Replica: site.Replica, Replicas: site.Replicas, Line: from.line, Err: err}
}

// Wait implements [customdevice.Device].
func (d *device) Wait(ctx context.Context, site customdevice.Site) error {
	q := d.queues.find(site.Lane)
	err := d.table.Use(context.WithoutCancel(ctx), nil, func([]uintptr) error {
		defer d.programs.Sweep()
		if q != nil {
			defer d.queues.retire(q)
		}
		return d.drain(q)
	})
	if q == nil { // the device may be closed, but the lane has lost no work to that
		return nil
	}
	if site.Step != nil {
		site.Step.Fail(err)
	}
	return err
}

// closeQueues leaves each lane its entry, by which its Wait learns that the device has closed.
func (d *device) closeQueues() {
	d.queues.mu.Lock()
	defer d.queues.mu.Unlock()
	for _, q := range d.queues.byLane {
		_ = d.drain(q) // the lane's Wait fails in any case
		d.queues.idle = append(d.queues.idle, q.object)
	}
	for _, object := range d.queues.idle {
		dynlib.Call(d.functions.closeQueue, d.object, object)
	}
}
