package gpu

import (
	"cmp"
	"context"
	"errors"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/gpu/kernels"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// An exchange is one replica's part in a collective with replicas elsewhere. It runs the op's host kernel on a goroutine of
// its own, so it follows the same tree and the same protocol as a replica on any other device. The GPU computes meanwhile.
//
// The operands and results are packed into memory of its own, which passes through pinned memory in one copy each way.
type exchange struct {
	device  *Device
	site    customdevice.Site
	origin  customdevice.CallError
	record  *catalog.Op
	attrs   ir.Attrs
	in, out []kernels.Array // packed; the results of an op that works in place are its operands

	checklist *checklist
	status    kernels.Array // packed before the operands, so that nothing which comes of bad data leaves the GPU

	packed                 backend.Memory
	inBytes, outFrom, size int

	done chan struct{}
	err  error // set before done is closed
}

// collective runs one, and waits for it.
func (l *lane) collective(ctx context.Context, record *catalog.Op, attrs ir.Attrs, in, out []kernels.Array) error {
	e, err := l.startExchange(ctx, nil, record, attrs, in, out)
	if err != nil {
		return err
	}
	return l.finishExchange(e, out)
}

// startExchange begins one that follows another, unless that is nil. Only the types of out matter yet.
func (l *lane) startExchange(ctx context.Context, after *exchange, record *catalog.Op, attrs ir.Attrs, in, out []kernels.Array) (_ *exchange, err error) {
	e := &exchange{device: l.device, site: l.site, origin: l.origin(), record: record, attrs: attrs, done: make(chan struct{})}
	status := l.checklist.toRead()
	e.checklist, e.status = l.checklist, e.pack(status)[0]
	e.in = e.pack(in...)
	e.inBytes, e.out = e.size, e.in
	if !record.InPlace {
		e.outFrom = e.size
		e.out = e.pack(out...)
	}
	e.packed, err = l.Take(e.size)
	if err != nil {
		return nil, err
	}
	var ready backend.Event
	err = l.issue(func(k *kernels.Launcher) {
		k.Assign(e.onGPU(e.status), status)
		for i, a := range in {
			k.Assign(e.onGPU(e.in[i]), a)
		}
	})
	if err == nil {
		ready, err = l.device.compute.Mark()
	}
	if err != nil {
		l.Release(e.packed)
		return nil, err
	}
	go e.run(ctx, ready, after)
	return e, nil
}

// pack gives each array the next place.
func (e *exchange) pack(arrays ...kernels.Array) (packed []kernels.Array) {
	for _, a := range arrays {
		packed = append(packed, kernels.Array{Offset: e.size, DType: a.DType, Shape: a.Shape})
		e.size += memory.Aligned(a.Size())
	}
	return packed
}

func (e *exchange) onGPU(packed kernels.Array) kernels.Array {
	packed.Memory = e.packed
	return packed
}

// run fails the step if the exchange fails, since the others may be waiting for it.
func (e *exchange) run(ctx context.Context, ready backend.Event, after *exchange) {
	defer close(e.done)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(e.device.closing, func() { cancel(errClosed) })()
	err := ready.Wait()
	if err == nil {
		err = e.onHost(ctx, after)
	}
	switch {
	case err == nil:
	case errors.As(err, new(*customdevice.CallError)): // of a check, or of an earlier exchange
		e.err = err
	case e.device.closing.Err() != nil:
		e.err = blame(e.origin, errClosed)
	case cancellation.Only(ctx, err):
		e.err = err
		return
	default:
		e.err = blame(e.origin, err)
	}
	if e.site.Step != nil {
		e.site.Step.Fail(e.err)
	}
}

func (e *exchange) onHost(ctx context.Context, after *exchange) (err error) {
	defer guard.Recover(&err)
	if after != nil {
		<-after.done
		if after.err != nil {
			return cmp.Or(ctx.Err(), after.err)
		}
	}
	pinned, err := e.device.staging.take(max(e.size, 1))
	if err != nil {
		return err
	}
	defer e.device.staging.give(pinned)
	queue := e.device.transfers
	if e.inBytes > 0 {
		err = queue.Read(pinned[:e.inBytes], e.packed, 0)
		err = cmp.Or(err, drain(queue))
	}
	if err == nil {
		err = e.checklist.failureIn(pinned[:e.status.Size()])
	}
	if err == nil {
		err = e.record.Kernel(ctx, driver.KernelSite(&e.site), e.attrs, tensorsIn(pinned, e.in), tensorsIn(pinned, e.out))
	}
	if err == nil && e.size > e.outFrom {
		err = queue.Write(e.packed, e.outFrom, pinned[e.outFrom:e.size])
		err = cmp.Or(err, drain(queue))
	}
	return err
}

func tensorsIn(pinned []byte, packed []kernels.Array) (tensors []*tensor.Tensor) {
	for _, a := range packed {
		t, _ := tensor.WrapBytes(a.DType, a.Shape, pinned[a.Offset:][:a.Size()]) // the size is the shape's
		tensors = append(tensors, t)
	}
	return tensors
}

// finishExchange waits for one, and queues the copy of each result that has been given memory.
func (l *lane) finishExchange(e *exchange, out []kernels.Array) error {
	<-e.done
	defer l.Release(e.packed)
	if e.err != nil {
		return e.err
	}
	return l.issue(func(k *kernels.Launcher) {
		for i, a := range out {
			if a.Memory != 0 {
				k.Assign(a, e.onGPU(e.out[i]))
			}
		}
	})
}

var combiners = map[collective.Reduction]kernel.Op{
	collective.Sum: kernel.Add, collective.Mean: kernel.Add, collective.Product: kernel.Mul,
	collective.Min: kernel.Minimum, collective.Max: kernel.Maximum,
}

// combine is an all-reduce whose operands are all on this GPU. The terms are those of the first total by replica, then those
// of the second, and so on.
func combine(k *kernels.Launcher, reduction collective.Reduction, totals, terms []kernels.Array) {
	members := len(terms) / len(totals)
	for i, total := range totals {
		k.Combine(combiners[reduction], reduction == collective.Mean, total, terms[i*members:][:members])
	}
}
