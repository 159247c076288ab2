package stream

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/internal/ring"
)

// A Runner makes a lane's calls on the devices. Its methods are called on all of their goroutines at once, and must not
// change the call.
type Runner[Call, Buffer any] interface {
	// Run makes a device's part of a call. It must not keep the operands slice.
	Run(ctx context.Context, device int, call *Call, operands []Buffer) ([]Buffer, error)
	// Wait waits for the lane's calls on a device.
	Wait(ctx context.Context, device int, call *Call) error
	// Blame says that an error came from a device's part of a call.
	Blame(device int, call *Call, err error) error
}

// A Stream and its goroutines serve one lane at a time. Its methods are for that lane's caller, whose calls never
// overlap. When a task fails on a device, the step fails, and the remaining tasks are dropped.
type Stream[Call, Buffer any] struct {
	Runner Runner[Call, Buffer]

	set  *Set[Call, Buffer]
	lane atomic.Uint64 // 0 while idle
	step Step          // changed only under the set's mutex
	errs []error       // each device's first; its goroutine's while there are tasks, and otherwise the caller's

	_     [64]byte       // keeps what the caller writes out of the goroutines' cache line
	spare []part[Buffer] // the caller's

	mu      sync.Mutex // guards the rest against Close, and is held while the caller waits for the goroutines
	stopped bool
	tasks   *ring.Ring[task[Call, Buffer]] // nil until the first, so that a lane which only reads starts no goroutine
	slots   *[]task[Call, Buffer]          // the ring's
}

// A task is a queued call. Its futures have counted it among their uses.
type task[Call, Buffer any] struct {
	ctx      context.Context
	call     Call
	isWait   bool
	operands int32
	values   []parts[Buffer] // the operands, and then the results
	few      [4]parts[Buffer]
}

// Push queues a call for all devices, and blocks while the queue is full. Ending the step empties it. The futures are
// the call's operands, and then its results.
func (q *Stream[Call, Buffer]) Push(ctx context.Context, call *Call, operands int, futures []*Future[Buffer]) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.stopped {
		return q.set.errClosed()
	}
	t := q.reserve(ctx, call)
	t.operands = int32(operands)
	for _, f := range futures {
		f.uses.Add(1)
		t.values = append(t.values, f.parts)
	}
	q.tasks.Push()
	return nil
}

func (q *Stream[Call, Buffer]) reserve(ctx context.Context, call *Call) *task[Call, Buffer] {
	if q.tasks == nil {
		q.start()
	}
	t := q.tasks.Reserve()
	t.ctx, t.call, t.values = ctx, *call, t.few[:0]
	return t
}

func (q *Stream[Call, Buffer]) start() {
	slots, reused := q.set.spareSlots.Get().(*[]task[Call, Buffer])
	if !reused {
		slots = new(make([]task[Call, Buffer], q.set.inFlight))
	}
	spins := make([]bool, len(q.errs))
	for i, d := range q.set.devices {
		spins[i] = d.Spins
	}
	q.slots, q.tasks = slots, ring.New(*slots, spins)
	for device := range spins {
		w := &worker[Call, Buffer]{stream: q, device: device, tasks: q.tasks.Reader(device)}
		q.set.workers.Go(w.serve)
	}
}

func (q *Stream[Call, Buffer]) stop() {
	q.stopped = true
	if q.tasks != nil {
		q.tasks.Close()
	}
}

// Flush waits until every task has run or been dropped, and returns the lane's failure so far. The caller may then call
// the devices itself.
func (q *Stream[Call, Buffer]) Flush(ctx context.Context) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.drain(ctx)
	return q.failure(ctx)
}

// Wait is Flush, and then the runner's Wait for each of the given devices. If those are several it waits for all at
// once, each on its own goroutine, since one may be unable to finish until another has.
func (q *Stream[Call, Buffer]) Wait(ctx context.Context, call *Call, devices []bool) error {
	count := 0
	for _, waits := range devices {
		if waits {
			count++
		}
	}
	q.mu.Lock()
	together := count > 1 && !q.stopped
	if together {
		q.reserve(ctx, call).isWait = true
		q.tasks.Push()
	}
	q.drain(ctx)
	q.mu.Unlock() // so that Close can reach a device while the caller waits for it
	for device, waits := range devices {
		if waits && !together {
			q.waitFor(ctx, device, call)
		}
	}
	return q.Flush(ctx)
}

func (q *Stream[Call, Buffer]) drain(ctx context.Context) {
	if q.tasks == nil {
		return
	}
	if !q.tasks.Empty() {
		step := q.step
		defer context.AfterFunc(ctx, func() { step.Fail(cancellation.Error(ctx)) })()
	}
	q.tasks.Drain()
}

func (q *Stream[Call, Buffer]) waitFor(ctx context.Context, device int, call *Call) {
	err := q.Runner.Wait(ctx, device, call)
	if err != nil && !q.failedItself(ctx, q.errs[device]) {
		q.errs[device] = err
	}
}

// failure returns that of the lowest device that failed by itself. If tasks were only dropped, it is the context's error.
func (q *Stream[Call, Buffer]) failure(ctx context.Context) (echo error) {
	if q.stopped {
		return q.set.errClosed()
	}
	for _, err := range q.errs {
		if q.failedItself(ctx, err) {
			return err
		}
		echo = cmp.Or(echo, err)
	}
	return echo
}

// failedItself also holds for the error that failed the step, and so became the cause of the cancellation.
func (q *Stream[Call, Buffer]) failedItself(ctx context.Context, err error) bool {
	return err != nil && (!cancellation.Only(ctx, err) || errors.Is(err, q.step.Err()))
}
