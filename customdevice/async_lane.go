package customdevice

import (
	"cmp"
	"context"

	"github.com/lockstep/lockstep/internal/slab"
	"github.com/lockstep/lockstep/internal/stream"
	"github.com/lockstep/lockstep/tensor"
)

// A future is an Async's buffer.
type future struct {
	stream.Future[Buffer]
	typ  Type
	self [1]Buffer // saves allocating the slice for a single result
}

func (f *future) Type() Type { return f.typ }

// A queuedCall is an op or, if that has no name, the upload of its operand.
type queuedCall struct {
	site Site
	op   Op
}

// An asyncLane runs the calls of one lane beneath the queue.
type asyncLane struct {
	device *Fallback
	stream *stream.Stream[queuedCall, Buffer]

	// These are the caller's.
	futures slab.Slab[future]
	scratch []*stream.Future[Buffer]
}

func (l *asyncLane) Run(ctx context.Context, _ int, c *queuedCall, operands []Buffer) ([]Buffer, error) {
	if c.op.Name == "" {
		return l.device.uploadAll(ctx, c.site, []*tensor.Tensor{operands[0].(Host).Tensor})
	}
	return l.device.execute(ctx, &c.site, &c.op, operands, 0)
}

func (l *asyncLane) Wait(ctx context.Context, _ int, c *queuedCall) error {
	return l.device.Wait(ctx, c.site)
}

func (l *asyncLane) Blame(_ int, c *queuedCall, err error) error {
	return &CallError{Call: cmp.Or(c.op.Name, MethodUpload.String()), Device: l.device.Name(), Line: c.site.Line, Err: err}
}

// newFutures returns them as buffers, and appends them to the scratch.
func (l *asyncLane) newFutures(types []Type) (results []Buffer) {
	for i, t := range types {
		f := &l.futures.Take(1)[0]
		l.stream.Init(&f.Future)
		f.typ = t
		if i == 0 {
			results = f.self[:0]
		}
		results, l.scratch = append(results, f), append(l.scratch, &f.Future)
	}
	return results
}
