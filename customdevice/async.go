package customdevice

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/tensor"
)

const (
	defaultInFlight = 256
	maxInFlight     = 1 << 16
	maxIdleQueues   = 8
)

// An Async queues uploads and ops for a goroutine of its own, one for each lane in use, and returns their buffers
// at once. When a queued call fails, the step fails and its remaining calls are dropped. Ops that the wrapped
// device declines fall back beneath the queue.
type Async struct {
	device     *Fallback
	inFlight   int
	latest     atomic.Pointer[queue] // spares most calls the lookup
	spareSlots sync.Pool             // of stopped queues, since a step may have many more lanes than stay idle

	mu      sync.Mutex
	active  map[uint64]*queue // by lane
	idle    []*queue
	closed  bool
	workers sync.WaitGroup
}

// An AsyncOption configures an Async.
type AsyncOption func(*asyncSettings)

type asyncSettings Async // so that no option can be applied to one that is in use

// WithInFlightLimit sets how many calls may wait in a lane's queue before the caller blocks: from 1 to 65,536.
// The default is 256.
func WithInFlightLimit(calls int) AsyncOption { return func(a *asyncSettings) { a.inFlight = calls } }

// NewAsync wraps d. Close the result to end its goroutines.
func NewAsync(d Device, options ...AsyncOption) (*Async, error) {
	whole, err := NewFallback(d)
	if err != nil {
		return nil, err
	}
	a := &Async{device: whole, inFlight: defaultInFlight, active: map[uint64]*queue{}}
	option.Apply((*asyncSettings)(a), options)
	if a.inFlight < 1 || a.inFlight > maxInFlight {
		return nil, invalid.Argument("the in-flight limit is %d; choose from 1 to %d", a.inFlight, maxInFlight)
	}
	return a, nil
}

// Name returns the wrapped device's name.
func (a *Async) Name() Name { return a.device.Name() }

// Unwrap returns the wrapped device.
func (a *Async) Unwrap() Device { return a.device.device }

// Queues implements [Queueing].
func (*Async) Queues() bool { return true }

// Upload implements [Device].
func (a *Async) Upload(ctx context.Context, site Site, t *tensor.Tensor) (Buffer, error) {
	results, err := a.submit(ctx, &site, &Op{Results: []Type{TypeOf(t)}}, nil, t)
	if err != nil {
		return nil, err
	}
	return results[0], nil
}

// Execute implements [Device].
func (a *Async) Execute(ctx context.Context, site Site, op Op, operands []Buffer) ([]Buffer, error) {
	foreign, err := a.checkOwn(operands)
	if err != nil {
		return nil, err
	}
	if foreign || op.hasForeignResults() {
		return a.executeNow(ctx, site, op, operands)
	}
	return a.submit(ctx, &site, &op, operands, nil)
}

// submit blocks while the queue is full. Cancelling the step empties it.
func (a *Async) submit(ctx context.Context, site *Site, op *Op, operands []Buffer, upload *tensor.Tensor) ([]Buffer, error) {
	q, err := a.lock(site)
	if err != nil {
		return nil, err
	}
	defer q.mu.Unlock()
	t := q.tasks.Reserve()
	t.site = *site
	t.op = *op
	t.ctx, t.upload, t.results = ctx, upload, q.futures.Take(len(op.Results))
	t.hold(operands)
	results := a.bind(t.results, op.Results, 2) // one reference is the task's
	q.tasks.Push()
	return results, nil
}

// executeNow runs an op that involves another device's buffers, which a queue cannot keep alive.
func (a *Async) executeNow(ctx context.Context, site Site, op Op, operands []Buffer) ([]Buffer, error) {
	inner, err := a.settled(ctx, site, operands...)
	if err != nil {
		return nil, err
	}
	buffers, err := a.device.Execute(ctx, site, op, inner)
	if err != nil || op.hasForeignResults() {
		return buffers, err
	}
	futures := make([]future, len(buffers))
	for i, b := range buffers {
		futures[i].buffer = b
	}
	return a.bind(futures, op.Results, 1), nil
}

// Download implements [Device].
func (a *Async) Download(ctx context.Context, site Site, b Buffer) (*tensor.Tensor, error) {
	if _, err := a.checkOwn([]Buffer{b}); err != nil {
		return nil, err
	}
	inner, err := a.settled(ctx, site, b)
	if err != nil {
		return nil, err
	}
	return a.device.Download(ctx, site, inner[0])
}

// settled empties the lane's queue, and returns the wrapped device's buffers for the operands.
func (a *Async) settled(ctx context.Context, site Site, operands ...Buffer) ([]Buffer, error) {
	q, err := a.lock(&site)
	if err != nil {
		return nil, err
	}
	defer q.mu.Unlock()
	if err := q.flush(ctx); err != nil {
		return nil, err
	}
	return resolve(nil, operands)
}

// Wait implements [Device]. If calls were dropped because something else ended the step, it returns the context's
// error.
func (a *Async) Wait(ctx context.Context, site Site) (err error) {
	a.mu.Lock()
	q := a.active[site.Lane]
	a.mu.Unlock()
	if q != nil {
		q.mu.Lock()
		err = q.flush(ctx)
		waited := q.waited
		a.retire(q)
		q.mu.Unlock()
		if waited {
			return err
		}
	}
	return a.waitBeneath(ctx, site, err)
}

func (a *Async) waitBeneath(ctx context.Context, site Site, queueErr error) error {
	if err := a.device.Wait(ctx, site); queueErr == nil || err != nil && isEcho(ctx, queueErr) {
		return err
	}
	return queueErr
}

// Free implements [Device].
func (a *Async) Free(b Buffer) {
	if f, ok := b.(*future); ok && !f.freed.Swap(true) {
		f.release()
	}
}

// Close fails the steps that are using the device, ends its goroutines, and closes the wrapped device.
func (a *Async) Close() error {
	a.mu.Lock()
	wasClosed, queues := a.closed, a.idle
	for _, q := range a.active {
		q.step.Fail(a.closedError())
		queues = append(queues, q)
	}
	a.closed, a.idle = true, nil
	a.mu.Unlock()
	for _, q := range queues {
		q.mu.Lock()
		q.stop()
		q.mu.Unlock()
	}
	a.workers.Wait()
	if wasClosed {
		return nil
	}
	return a.device.Close()
}

func (a *Async) closedError() error {
	return tensor.Errorf(tensor.FailedPrecondition, "device %s is closed; make a new one", a.Name().brief())
}

// lock returns the lane's queue, locked.
func (a *Async) lock(site *Site) (*queue, error) {
	if site.Step == nil || site.Lane == 0 {
		return nil, errNoStep
	}
	// Only a lane's own caller assigns a queue to it or takes it away.
	q := a.latest.Load()
	if q == nil || q.lane.Load() != site.Lane {
		if q = a.assign(site); q == nil {
			return nil, a.closedError()
		}
		a.latest.Store(q)
	}
	q.mu.Lock()
	if q.stopped {
		q.mu.Unlock()
		return nil, a.closedError()
	}
	return q, nil
}

func (a *Async) assign(site *Site) *queue {
	a.mu.Lock()
	defer a.mu.Unlock()
	q := a.active[site.Lane]
	if q != nil || a.closed {
		return q
	}
	if last := len(a.idle) - 1; last >= 0 {
		q, a.idle = a.idle[last], a.idle[:last]
	} else {
		q = a.startQueue()
	}
	q.step = site.Step
	q.lane.Store(site.Lane)
	a.active[site.Lane] = q
	return q
}

// retire frees an empty, locked queue for another lane.
func (a *Async) retire(q *queue) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.active, q.lane.Swap(0))
	if a.closed || len(a.idle) >= maxIdleQueues {
		q.stop()
		return
	}
	q.step, q.err, q.waited = nil, nil, false
	a.idle = append(a.idle, q)
}
