package stream

import (
	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/ring"
)

// A worker is the goroutine of one device in a stream. Between tasks it touches nothing of the stream but its ring.
type worker[Call, Buffer any] struct {
	stream   *Stream[Call, Buffer]
	device   int
	tasks    *ring.Reader[task[Call, Buffer]]
	operands [8]Buffer // scratch, and enough to keep workers out of each other's cache lines
}

func (w *worker[Call, Buffer]) serve() {
	var t *task[Call, Buffer]
	q := w.stream
	defer func() {
		if t != nil { // a device ended this goroutine
			w.fail(t, q.Runner.Blame(w.device, &t.call, guard.ErrGoexit))
			w.finish(t)
			q.set.workers.Go(w.serve)
		}
	}()
	for t = w.tasks.Peek(); t != nil; t = w.tasks.Peek() {
		if t.isWait {
			q.waitFor(t.ctx, w.device, &t.call)
		} else if q.errs[w.device] == nil {
			w.fail(t, w.run(t))
		}
		w.finish(t)
	}
}

func (w *worker[Call, Buffer]) run(t *task[Call, Buffer]) error {
	if err := t.ctx.Err(); err != nil {
		return err
	}
	operands := w.operands[:0]
	for _, parts := range t.values[:t.operands] {
		b, err := parts.on(w.device).value()
		if err != nil {
			return err
		}
		operands = append(operands, b)
	}
	results, err := w.stream.Runner.Run(t.ctx, w.device, &t.call, operands)
	clear(w.operands[:min(len(operands), len(w.operands))])
	if err != nil {
		return err
	}
	for i, b := range results {
		p := t.values[int(t.operands)+i].on(w.device)
		p.buffer, p.state = b, made
	}
	return nil
}

// fail fails the step at once, so that no other device goes on waiting for this one. It does nothing for nil.
func (w *worker[Call, Buffer]) fail(t *task[Call, Buffer], err error) {
	q := w.stream
	switch {
	case err == nil:
	case cancellation.Only(t.ctx, err):
		q.errs[w.device] = t.ctx.Err()
		q.step.Fail(cancellation.Error(t.ctx)) // the call's context may have ended before the step's
	default:
		q.errs[w.device] = err
		q.step.Fail(err)
	}
}

func (w *worker[Call, Buffer]) finish(t *task[Call, Buffer]) {
	for _, parts := range t.values {
		if p := parts.on(w.device); p.state == literal {
			p.drop()
		} else {
			w.stream.set.settle(parts, w.device, -1)
		}
	}
	wasWait := t.isWait
	if w.tasks.Pop() && wasWait {
		// Parking hands this core to the caller, who hands it back with the next step. Yielding would let the replicas
		// swap cores, and lose their caches.
		w.tasks.Park()
	}
}
