package customdevice

import (
	"context"
	"errors"
	"maps"
	"sync"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/tensor"
)

// A Fallback makes a partial device whole. An op that the device declines is decomposed into simpler ops or, last,
// run on the host. It also holds the device to its contract: a panic or a result of the wrong type becomes an
// Internal error, and every error a [CallError].
//
// Scopes and queues fall back for every leaf by themselves. Add your own to count fallbacks, or to refuse them.
type Fallback struct {
	device   Device
	replicas int
	strict   bool
	sharing

	mu     sync.Mutex
	counts FallbackCounts
}

// FallbackCounts says how often each op was declined, by what became of it. It leaves out an Alias that became
// one more reference to the same buffer.
type FallbackCounts struct {
	Decomposed map[string]int
	OnHost     map[string]int
}

// A FallbackOption configures a Fallback.
type FallbackOption func(*fallbackSettings)

type fallbackSettings Fallback // so that no option can be applied to one that is in use

// WithoutHost makes an op fail with Unimplemented where it would run on the host. Decompositions stay on the device,
// and are still allowed.
func WithoutHost() FallbackOption { return func(f *fallbackSettings) { f.strict = true } }

// NewFallback wraps d.
func NewFallback(d Device, options ...FallbackOption) (f *Fallback, err error) {
	defer guard.Recover(&err)
	if err := checkUsable(d); err != nil {
		return nil, err
	}
	_ = d.Name() // errors will need it, so it must not be the thing that panics
	f = &Fallback{device: d, replicas: Replicas(d)}
	option.Apply((*fallbackSettings)(f), options)
	return f, nil
}

// Counts returns the fallbacks so far.
func (f *Fallback) Counts() FallbackCounts {
	f.mu.Lock()
	defer f.mu.Unlock()
	return FallbackCounts{maps.Clone(f.counts.Decomposed), maps.Clone(f.counts.OnHost)}
}

func (f *Fallback) count(counts *map[string]int, op string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if *counts == nil {
		*counts = map[string]int{}
	}
	(*counts)[op]++
}

// Name returns the wrapped device's name.
func (f *Fallback) Name() Name { return f.device.Name() }

// Unwrap returns the wrapped device.
func (f *Fallback) Unwrap() Device { return f.device }

// Upload implements [Device].
func (f *Fallback) Upload(ctx context.Context, site Site, t *tensor.Tensor) (b Buffer, err error) {
	defer f.explain(&err, MethodUpload.String(), &site)
	defer guard.Recover(&err)
	if b, err = f.device.Upload(ctx, site, t); err != nil {
		return nil, err
	}
	return b, f.checkResults([]Buffer{b}, []Type{TypeOf(t)})
}

// Download implements [Device].
func (f *Fallback) Download(ctx context.Context, site Site, b Buffer) (t *tensor.Tensor, err error) {
	defer f.explain(&err, MethodDownload.String(), &site)
	defer guard.Recover(&err)
	if t, err = f.device.Download(ctx, site, b); err != nil {
		return nil, err
	}
	if !TypeOf(t).Fits(b.Type()) {
		return nil, tensor.Errorf(tensor.Internal, "the device returned %v for a buffer of %v", TypeOf(t), b.Type())
	}
	return t, nil
}

// Execute implements [Device]. It never declines.
func (f *Fallback) Execute(ctx context.Context, site Site, op Op, operands []Buffer) (results []Buffer, err error) {
	if op.Name == OpUnwrap {
		return f.unwrapValue(ctx, site, op, operands)
	}
	return f.execute(ctx, &site, &op, operands, 0)
}

func (f *Fallback) execute(ctx context.Context, site *Site, op *Op, operands []Buffer, depth int) (results []Buffer, err error) {
	defer f.explain(&err, op.Name, site)
	defer guard.Recover(&err)
	if op.Name == OpTransfer {
		ctx = f.unshared(ctx)
		results, err = f.transfer(ctx, *site, *op, operands)
	} else {
		results, err = f.device.Execute(f.forDevice(ctx), *site, *op, operands)
	}
	if err != nil && errors.Is(err, ErrDeclined) {
		results, err = f.fallBack(ctx, *site, *op, operands, depth)
	}
	if err == nil {
		err = f.checkResults(results, op.Results)
	}
	if err != nil {
		return nil, err
	}
	return results, nil
}

// Wait implements [Device].
func (f *Fallback) Wait(ctx context.Context, site Site) (err error) {
	defer f.explain(&err, MethodWait.String(), &site)
	defer guard.Recover(&err)
	return f.device.Wait(ctx, site)
}

// Free implements [Device]. It drops a panic, having no way to report one.
func (f *Fallback) Free(b Buffer) {
	defer func() { _ = recover() }()
	if !shared.remove(f.device, b) {
		f.device.Free(b)
	}
}

// Close closes the wrapped device.
func (f *Fallback) Close() (err error) {
	defer guard.Recover(&err)
	return f.device.Close()
}

// checkResults frees results that are not of the wanted types.
func (f *Fallback) checkResults(results []Buffer, want []Type) (err error) {
	if len(results) != len(want) {
		err = tensor.Errorf(tensor.Internal, "the device returned %d results where %d were due", len(results), len(want))
	}
	for i := 0; err == nil && i < len(want); i++ {
		if results[i] == nil {
			err = tensor.Errorf(tensor.Internal, "the device returned nil for result %d", i)
		} else if got := results[i].Type(); !got.Fits(want[i]) {
			err = tensor.Errorf(tensor.Internal, "the device returned %v for result %d, where %v was due", got, i, want[i])
		}
	}
	if err != nil {
		freeAll(f, results)
	}
	return err
}

func freeAll(d Device, buffers []Buffer) {
	for _, b := range buffers {
		if foreign, ok := b.(Foreign); ok {
			foreign.Device.Free(foreign.Buffer)
		} else if b != nil {
			d.Free(b)
		}
	}
}

// explain says which call *err came from, unless a device nearer to the cause has done so.
func (f *Fallback) explain(err *error, call string, site *Site) {
	if *err == nil {
		return
	}
	if _, explained := errors.AsType[*CallError](*err); explained {
		return
	}
	e := &CallError{Call: call, Device: f.Name(), Line: site.Line, Err: *err}
	if f.replicas == 1 {
		e.Replica, e.Replicas = site.Replica, site.Replicas
	}
	*err = e
}
