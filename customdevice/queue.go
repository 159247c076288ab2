package customdevice

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ring"
	"github.com/lockstep/lockstep/internal/slab"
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
		f.buffer = nil // its neighbours in the slab may live long
	}
}

// bind makes the futures a's, and returns them as buffers.
func (a *Async) bind(futures []future, types []Type, references int32) (results []Buffer) {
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
	return results
}

// checkOwn also reports whether any operand is Foreign.
func (a *Async) checkOwn(operands []Buffer) (foreign bool, err error) {
	for _, b := range operands {
		if f, ok := b.(*future); ok && f.owner == a {
			if f.freed.Load() {
				return false, tensor.Errorf(tensor.FailedPrecondition, "the buffer has been freed")
			}
		} else if _, ok := b.(Foreign); ok {
			foreign = true
		} else if _, ok := b.(Host); !ok {
			return false, invalid.Argument("the buffer belongs to another device; transfer it first")
		}
	}
	return foreign, nil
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

// A task is a queued upload, op or wait.
type task struct {
	ctx     context.Context
	site    Site
	op      Op
	upload  *tensor.Tensor
	done    func(error) bool // if it is a wait
	results []future
	count   int
	few     [3]Buffer
	many    []Buffer
}

func (t *task) hold(operands []Buffer) {
	if t.count = len(operands); t.count > len(t.few) {
		t.many = make([]Buffer, t.count)
	}
	held := t.operands()
	for i, b := range operands {
		held[i] = b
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
	owner  *Async
	lane   atomic.Uint64 // 0 while idle
	step   *Step
	tasks  *ring.Ring[task]
	slots  *[]task // the ring's
	err    error   // the goroutine's while there are tasks
	waited bool    // likewise: the last task was a wait

	_       [64]byte   // keeps what the feeder writes out of the goroutine's cache line
	mu      sync.Mutex // held by whoever feeds or stops the queue
	stopped bool
	futures slab.Slab[future]
}

func (a *Async) startQueue() *queue {
	_, frugal := Find[spin.IsFrugal](a)
	slots, reused := a.spareSlots.Get().(*[]task)
	if !reused {
		slots = new(make([]task, a.inFlight))
	}
	q := &queue{owner: a, slots: slots, tasks: ring.Over(*slots, !frugal)}
	a.workers.Go(q.serve)
	return q
}

func (q *queue) stop() {
	q.stopped = true
	q.tasks.Close()
}

// flush waits until every task has run or been dropped, and returns the first failure.
func (q *queue) flush(ctx context.Context) error {
	if !q.tasks.Empty() {
		step := q.step
		defer context.AfterFunc(ctx, func() { step.Fail(contextError(ctx)) })()
		q.tasks.Drain()
	}
	if q.stopped {
		return q.owner.closedError()
	}
	return q.err
}

func (q *queue) serve() {
	var t *task
	scratch := make([]Buffer, 8)
	defer func() {
		if t != nil { // a device ended this goroutine
			q.fail(t, &CallError{Call: cmp.Or(t.op.Name, "Upload"), Device: q.owner.Name(), Line: t.site.Line, Err: guard.ErrGoexit})
			q.finish(t)
			q.owner.workers.Go(q.serve)
		}
	}()
	for t = q.tasks.Peek(); t != nil; t = q.tasks.Peek() {
		if q.waited = t.done != nil; q.waited {
			q.err = q.owner.waitBeneath(t.ctx, t.site, q.err)
		} else if q.err == nil {
			if err := q.run(t, scratch); err != nil {
				q.fail(t, err)
			}
		}
		q.finish(t)
	}
	q.owner.spareSlots.Put(q.slots)
}

func (q *queue) finish(t *task) {
	done, err := t.done, q.err
	t.release()
	if q.tasks.Pop(); done != nil && done(err) {
		// Parking hands this core to the caller, who hands it back with the next step. Yielding would let the replicas
		// swap cores, and lose their caches.
		q.tasks.Park()
	}
}

func (q *queue) run(t *task, scratch []Buffer) error {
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
	inner, err := resolve(scratch[:0], t.operands())
	if err != nil {
		return err
	}
	buffers, err := q.owner.device.execute(t.ctx, &t.site, &t.op, inner, 0)
	clear(inner)
	for i, b := range buffers {
		t.results[i].buffer = b
	}
	return err
}

func (q *queue) fail(t *task, err error) {
	if ctx := t.ctx; isEcho(ctx, err) {
		q.err = ctx.Err()
		t.site.Step.Fail(contextError(ctx)) // the call's context may have ended before the step's
		return
	}
	q.err = err
	t.site.Step.Fail(err)
}

// isEcho reports whether err only repeats that ctx has ended. An echo from another process has only its code to show it.
func isEcho(ctx context.Context, err error) bool {
	if ctx.Err() == nil {
		return false
	}
	return errors.Is(err, ctx.Err()) || errors.Is(err, context.Cause(ctx)) || tensor.CodeOf(err) == tensor.Canceled
}

func contextError(ctx context.Context) error {
	return tensor.Errorf(tensor.CodeOf(ctx.Err()), "%w", context.Cause(ctx))
}
