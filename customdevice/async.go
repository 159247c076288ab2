package customdevice

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/owned"
	"github.com/lockstep/lockstep/internal/spin"
	"github.com/lockstep/lockstep/internal/stream"
	"github.com/lockstep/lockstep/tensor"
)

// An Async queues uploads and ops for a goroutine of its own, one for each lane in use, and returns their buffers
// at once. When a queued call fails, the step fails and its remaining calls are dropped. Ops that the wrapped
// device declines fall back beneath the queue.
type Async struct {
	_       [0]func() // not comparable, so that it can gain any field
	device  *Fallback
	streams *stream.Set[queuedCall, Buffer]
}

// An AsyncOption configures an Async.
type AsyncOption func(*asyncSettings)

type asyncSettings = stream.Settings

// WithInFlightLimit sets how many calls may wait in a lane's queue before the caller blocks: from 1 to 65,536.
// The default is 256.
func WithInFlightLimit(calls int) AsyncOption { return func(a *asyncSettings) { a.InFlight = calls } }

// NewAsync wraps d. Close the result to end its goroutines.
func NewAsync(d Device, options ...AsyncOption) (*Async, error) {
	whole, err := NewFallback(d)
	if err != nil {
		return nil, err
	}
	ir.AllowSharing(whole)
	a := &Async{device: whole}
	_, optsOut := Find[spin.OptsOut](d)
	a.streams, err = stream.NewSet[queuedCall]([]stream.Device[Buffer]{{Free: whole.Free, Spins: !optsOut}}, a.closedError, options)
	if err != nil {
		return nil, err
	}
	return a, nil
}

// Name returns the wrapped device's name.
func (a *Async) Name() Name { return a.device.Name() }

// Unwrap returns the wrapped device.
func (a *Async) Unwrap() Device { return a.device.device }

// Queues implements [Queueing].
func (*Async) Queues() bool { return true }

func (a *Async) laneOf(site *Site) (*asyncLane, error) {
	if site.Step == nil || site.Lane == 0 {
		return nil, errNoStep
	}
	q, err := a.streams.Open(site.Lane, site.Step)
	if err != nil {
		return nil, err
	}
	if q.Runner == nil {
		q.Runner = &asyncLane{device: a.device, stream: q}
	}
	return q.Runner.(*asyncLane), nil
}

// Upload implements [Device].
func (a *Async) Upload(ctx context.Context, site Site, t *tensor.Tensor) (Buffer, error) {
	results, err := a.submit(ctx, &queuedCall{site, Op{Results: []Type{TypeOf(t)}}}, []Buffer{Host{t}})
	if err != nil {
		return nil, err
	}
	return results[0], nil
}

// Execute implements [Device].
func (a *Async) Execute(ctx context.Context, site Site, op Op, operands []Buffer) ([]Buffer, error) {
	if op.hasForeignResults() || slices.ContainsFunc(operands, isForeign) {
		return a.executeNow(ctx, site, op, operands)
	}
	if op.Name == "" {
		return nil, invalid.Argument("the op has no name")
	}
	return a.submit(ctx, &queuedCall{site, op}, operands)
}

func isForeign(b Buffer) bool {
	_, foreign := b.(Foreign)
	return foreign
}

// submit blocks while the queue is full.
func (a *Async) submit(ctx context.Context, c *queuedCall, operands []Buffer) ([]Buffer, error) {
	l, err := a.laneOf(&c.site)
	if err != nil {
		return nil, err
	}
	l.scratch = l.scratch[:0]
	for _, b := range operands {
		if _, onHost := b.(Host); onHost {
			l.scratch = append(l.scratch, l.stream.Literal(func(int) Buffer { return b }))
			continue
		}
		f, err := owned.By[*future](&a.streams.Store, b)
		if err != nil {
			return nil, err
		}
		l.scratch = append(l.scratch, &f.Future)
	}
	results := l.newFutures(c.op.Results)
	if err := l.stream.Push(ctx, c, len(operands), l.scratch); err != nil {
		return nil, err
	}
	return results, nil
}

// executeNow runs an op that involves another device's buffers, which a queue cannot keep alive.
func (a *Async) executeNow(ctx context.Context, site Site, op Op, operands []Buffer) ([]Buffer, error) {
	l, inner, err := a.settled(ctx, site, operands...)
	if err != nil {
		return nil, err
	}
	buffers, err := a.device.Execute(ctx, site, op, inner)
	if err != nil || op.hasForeignResults() {
		return buffers, err
	}
	l.scratch = l.scratch[:0]
	results := l.newFutures(op.Results)
	for i, b := range buffers {
		a.streams.Fill(l.scratch[i], 0, b)
	}
	return results, nil
}

// Download implements [Device].
func (a *Async) Download(ctx context.Context, site Site, b Buffer) (*tensor.Tensor, error) {
	_, inner, err := a.settled(ctx, site, b)
	if err != nil {
		return nil, err
	}
	return a.device.Download(ctx, site, inner[0])
}

// settled empties the lane's queue, and returns the wrapped device's buffers for the operands.
func (a *Async) settled(ctx context.Context, site Site, operands ...Buffer) (*asyncLane, []Buffer, error) {
	l, err := a.laneOf(&site)
	if err == nil {
		err = l.stream.Flush(ctx)
	}
	inner := slices.Clone(operands)
	for i := 0; err == nil && i < len(inner); i++ {
		inner[i], err = a.beneath(inner[i])
	}
	return l, inner, err
}

func (a *Async) beneath(b Buffer) (Buffer, error) {
	switch b.(type) {
	case Host, Foreign:
		return b, nil
	}
	f, err := owned.By[*future](&a.streams.Store, b)
	if err != nil {
		return nil, err
	}
	return a.streams.Part(&f.Future, 0)
}

// Wait implements [Device]. If calls were dropped because something else ended the step, it returns the context's
// error.
func (a *Async) Wait(ctx context.Context, site Site) (err error) {
	q := a.streams.Find(site.Lane)
	if q == nil {
		return a.device.Wait(ctx, site)
	}
	defer a.streams.Retire(q)
	return q.Wait(ctx, &queuedCall{site: site}, []bool{true})
}

// Free implements [Device].
func (a *Async) Free(b Buffer) {
	if f, ok := b.(*future); ok {
		stream.Free(&f.Future)
	}
}

// Close fails the steps that are using the device, ends its goroutines, and closes the wrapped device.
func (a *Async) Close() error {
	if !a.streams.Close() {
		return nil
	}
	return a.device.Close()
}

func (a *Async) closedError() error {
	return tensor.Errorf(tensor.FailedPrecondition, "device %s is closed; make a new one", a.Name().brief())
}
