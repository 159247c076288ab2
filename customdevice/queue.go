package customdevice

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/spin"
	"github.com/lockstep/lockstep/tensor"
)

// A future is an Async's buffer. Its holder and each queued task that names it have one reference each.
type future struct {
	owner      *Async
	typ        Type
	buffer     Buffer // nil until the task has run, and for good if it failed
	references atomic.Int32
	freed      atomic.Bool
	self       [1]Buffer // saves allocating the slice for a single result
}

func (f *future) Type() Type { return f.typ }

func (f *future) release() {
	if f.references.Add(-1) == 0 && f.buffer != nil {
		f.owner.device.Free(f.buffer)
	}
}

func (a *Async) newFutures(types []Type, references int32) (futures []future, results []Buffer) {
	futures = make([]future, len(types))
	if len(types) == 1 {
		results = futures[0].self[:]
	} else {
		results = make([]Buffer, len(types))
	}
	for i := range futures {
		futures[i].owner, futures[i].typ = a, types[i]
		futures[i].references.Store(references)
		results[i] = &futures[i]
	}
	return futures, results
}

func (a *Async) checkOwn(operands []Buffer) error {
	for _, b := range operands {
		switch b := b.(type) {
		case Host, Foreign:
			continue
		case *future:
			if b.freed.Load() {
				return tensor.Errorf(tensor.FailedPrecondition, "the buffer has been freed")
			}
			if b.owner == a {
				continue
			}
		}
		return invalid("the buffer belongs to another device; transfer it first")
	}
	return nil
}

// resolve appends the operands to inner, with each future replaced by its value.
func resolve(inner, operands []Buffer) ([]Buffer, error) {
	for _, b := range operands {
		if f, ok := b.(*future); ok {
			if b = f.buffer; b == nil {
				return inner, tensor.Errorf(tensor.FailedPrecondition, "the buffer has no value, since the call that made it failed")
			}
		}
		inner = append(inner, b)
	}
	return inner, nil
}

// A task is a queued upload or op or, if it has no context, a request to report that the queue is empty.
type task struct {
	ctx     context.Context
	site    Site
	op      Op
	upload  *tensor.Tensor
	results []future
	count   int
	few     [3]Buffer
	many    []Buffer
}

func (t *task) hold(operands []Buffer) {
	if t.count = len(operands); t.count > len(t.few) {
		t.many = make([]Buffer, t.count)
	}
	copy(t.operands(), operands)
	for _, b := range operands {
		if f, ok := b.(*future); ok {
			f.references.Add(1)
		}
	}
}

func (t *task) operands() []Buffer {
	if t.many != nil {
		return t.many
	}
	return t.few[:t.count]
}

func (t *task) release() {
	for _, b := range t.operands() {
		if f, ok := b.(*future); ok {
			f.release()
		}
	}
	for i := range t.results {
		t.results[i].release()
	}
}

// A queue and its goroutine serve one lane at a time.
type queue struct {
	owner   *Async
	lane    atomic.Uint64 // 0 while idle
	step    *Step
	tasks   chan task
	flushed chan struct{}

	mu      sync.Mutex // held by whoever feeds or stops the queue
	stopped bool
	pending bool

	// The goroutine owns the rest while tasks are pending.
	current task
	inner   []Buffer
	err     error
}

func (a *Async) startQueue() *queue {
	q := &queue{owner: a, tasks: make(chan task, a.inFlight), flushed: make(chan struct{}, 1)}
	a.workers.Go(q.serve)
	return q
}

func (q *queue) stop() {
	if !q.stopped {
		q.stopped = true
		close(q.tasks)
	}
}

// push blocks while the queue is full. Cancelling the step empties it.
func (q *queue) push(t *task) {
	q.pending = true
	q.tasks <- *t
}

// flush waits until every task has run or been dropped, and returns the first failure.
func (q *queue) flush(ctx context.Context) error {
	if q.stopped {
		q.owner.workers.Wait()
		return q.owner.closedError()
	}
	if q.pending {
		step := q.step
		defer context.AfterFunc(ctx, func() { step.Fail(contextError(ctx)) })()
		q.tasks <- task{}
		<-q.flushed
		q.pending = false
	}
	return q.err
}

func (q *queue) serve() {
	returned := false
	defer func() {
		if !returned { // a device ended this goroutine
			q.fail(&CallError{Call: q.current.op.Name, Device: q.owner.Name(), Line: q.current.site.Line, Err: guard.ErrGoexit})
			q.current.release()
			q.owner.workers.Go(q.serve)
		}
	}()
	for q.receive() {
		if q.current.ctx == nil {
			q.flushed <- struct{}{}
			continue
		}
		if q.err == nil {
			if err := q.run(&q.current); err != nil {
				q.fail(err)
			}
		}
		q.current.release()
	}
	returned = true
}

func (q *queue) receive() (open bool) {
	if len(q.tasks) == 0 {
		q.current = task{}
		spin.Until(func() bool { return len(q.tasks) > 0 })
	}
	q.current, open = <-q.tasks
	return open
}

func (q *queue) run(t *task) (err error) {
	if err := t.ctx.Err(); err != nil {
		return err
	}
	if t.upload != nil {
		b, err := q.owner.device.Upload(t.ctx, t.site, t.upload)
		if err == nil {
			t.results[0].buffer = b
		}
		return err
	}
	if q.inner, err = resolve(q.inner[:0], t.operands()); err != nil {
		return err
	}
	buffers, err := q.owner.device.execute(t.ctx, &t.site, &t.op, q.inner, 0)
	clear(q.inner)
	for i, b := range buffers {
		t.results[i].buffer = b
	}
	return err
}

func (q *queue) fail(err error) {
	if ctx := q.current.ctx; isEcho(ctx, err) {
		q.err = ctx.Err()
		q.current.site.Step.Fail(contextError(ctx)) // the call's context may have ended before the step's
		return
	}
	q.err = err
	q.current.site.Step.Fail(err)
}

// isEcho reports whether err only repeats that ctx has ended.
func isEcho(ctx context.Context, err error) bool {
	return ctx.Err() != nil && (errors.Is(err, ctx.Err()) || errors.Is(err, context.Cause(ctx)))
}

func contextError(ctx context.Context) error {
	return tensor.Errorf(tensor.CodeOf(ctx.Err()), "%w", context.Cause(ctx))
}
