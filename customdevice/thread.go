package customdevice

import (
	"context"
	"errors"
	"runtime"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// OnOneThread calls open on a locked OS thread, and returns a device that makes every call to the opened one on that
// same thread, one at a time, as GPU libraries need. Close is the last of them: it ends the thread, so it has to
// free whatever buffers remain.
//
// Collectives are declined, and so run on the host. A thread that waited in one could not serve the other lanes,
// which the other replicas may be waiting for. Of a graph that has collectives, the device gets the pieces in between.
func OnOneThread(open func() (Device, error)) (Device, error) {
	if open == nil {
		return nil, invalid.Argument("OnOneThread needs a function that opens the device")
	}
	t := &threaded{calls: make(chan threadCall), ended: make(chan struct{})}
	go t.serve()
	err := t.do(context.Background(), func() error {
		t.stopping = true // unless all goes well
		d, err := open()
		if err != nil {
			return err
		}
		if t.device, err = NewFallback(d); err != nil {
			return err
		}
		if _, parallel := Find[Topology](d); parallel {
			return errors.Join(invalid.Argument("a parallel device runs its components on threads of their own; put each of them on one thread instead"), d.Close())
		}
		t.name, t.stopping = d.Name(), false
		return nil
	})
	if err != nil {
		<-t.ended
		return nil, err
	}
	return t, nil
}

type threaded struct {
	device   *Fallback
	name     Name
	calls    chan threadCall
	ended    chan struct{}
	stopping bool // the thread's own
}

type threadCall struct {
	run  func() error
	done chan error
}

func (t *threaded) serve() {
	runtime.LockOSThread() // for good, so that no other goroutine inherits what the device leaves on the thread
	defer close(t.ended)
	for !t.stopping {
		(<-t.calls).answer()
	}
}

func (c threadCall) answer() {
	err := guard.ErrGoexit
	defer func() { c.done <- err }()
	defer guard.Recover(&err)
	err = c.run()
}

var errThreadEnded = tensor.Errorf(tensor.FailedPrecondition, "the device is closed, or has ended its thread; make a new one")

// do gives up on ctx only while the thread is busy with others. A call that has begun ends with ctx by itself.
func (t *threaded) do(ctx context.Context, run func() error) error {
	call := threadCall{run, make(chan error, 1)}
	select {
	case t.calls <- call:
		return <-call.done
	case <-t.ended:
		return errThreadEnded
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t *threaded) Name() Name     { return t.name }
func (t *threaded) Unwrap() Device { return t.device.device }

func (t *threaded) Upload(ctx context.Context, site Site, host *tensor.Tensor) (b Buffer, err error) {
	err = t.do(ctx, func() (err error) {
		b, err = t.device.Upload(ctx, site, host)
		return err
	})
	return b, err
}

func (t *threaded) Download(ctx context.Context, site Site, b Buffer) (host *tensor.Tensor, err error) {
	err = t.do(ctx, func() (err error) {
		host, err = t.device.Download(ctx, site, b)
		return err
	})
	return host, err
}

func (t *threaded) Execute(ctx context.Context, site Site, op Op, operands []Buffer) (results []Buffer, err error) {
	// An unwrapped buffer would be used off the thread, so it is copied instead.
	if isCollective(op.Name) || op.Name == OpUnwrap || op.Graph().HasCollective() {
		return nil, ErrDeclined
	}
	err = t.do(ctx, func() (err error) {
		results, err = t.device.device.Execute(ctx, site, op, operands)
		return err
	})
	return results, err
}

func (t *threaded) Wait(ctx context.Context, site Site) error {
	return t.do(context.WithoutCancel(ctx), func() error { return t.device.Wait(ctx, site) })
}

func (t *threaded) Free(b Buffer) {
	_ = t.do(context.Background(), func() error { // it fails only once Close has freed everything
		t.device.Free(b)
		return nil
	})
}

func (t *threaded) Close() (err error) {
	_ = t.do(context.Background(), func() error { // it fails only if the device is closed already
		t.stopping = true
		err = t.device.Close()
		return nil
	})
	<-t.ended
	return err
}
