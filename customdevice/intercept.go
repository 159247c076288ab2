package customdevice

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/tensor"
)

// A Method is one of the calls that a device receives.
type Method uint8

// The methods that an interceptor sees.
const (
	MethodUpload Method = iota + 1
	MethodDownload
	MethodExecute
	MethodWait
	MethodFree
)

// String returns the method's name in [Device].
func (m Method) String() string {
	if m < MethodUpload || m > MethodFree {
		return fmt.Sprintf("Method(%d)", uint8(m))
	}
	return [...]string{"Upload", "Download", "Execute", "Wait", "Free"}[m-MethodUpload]
}

// A Call is any call to a device, as one value. An upload's operand and a download's result are [Host] buffers.
type Call struct {
	Method   Method
	Site     Site // zero for MethodFree
	Op       Op   // only for MethodExecute
	Operands []Buffer

	replicas int
}

// Name returns the op's name, or else the method's.
func (c Call) Name() string {
	if c.Method == MethodExecute {
		return c.Op.Name
	}
	return c.Method.String()
}

// Bytes returns the size, over all replicas, of what the call uploads, downloads or frees, or of the results that an
// op leaves on this device. Adding it for each upload and op that succeeds, and subtracting it for each free,
// gives the size of the device's live buffers, with shared memory counted once for each reference.
func (c Call) Bytes() int64 {
	var total int64
	add := func(t Type) { total += int64(t.Len(max(c.replicas, 1))) * int64(t.DType.Size()) }
	if c.Method != MethodExecute {
		for _, b := range c.Operands {
			add(b.Type())
		}
	} else if !c.Op.hasForeignResults() {
		for _, t := range c.Op.Results {
			add(t)
		}
	}
	return total
}

// Next passes a call on to the wrapped device.
type Next func(ctx context.Context, call Call) ([]Buffer, error)

// An Interceptor handles a call: it passes it or a changed copy to next, answers it with buffers that it got from
// next, or fails it. It follows the rules of [Device], so calls may overlap, and it frees through next any buffer
// that it gets and does not return. It keeps neither next nor the call's Operands.
type Interceptor func(ctx context.Context, call Call, next Next) ([]Buffer, error)

// Intercept returns a device that hands every call to intercept, and otherwise is like d, whose name and buffers it
// shares. A wait or a free reaches d even if the interceptor does not pass it on, or panics. The call of a
// graph is declined, so the interceptor gets its ops one by one.
func Intercept(d Device, intercept Interceptor, options ...InterceptOption) Device {
	whole, err := NewFallback(d)
	if err == nil && intercept == nil {
		err = invalid.Argument("the interceptor is nil")
	}
	if err != nil {
		return &unusable{err: err}
	}
	w := &intercepted{device: d, whole: whole, intercept: intercept}
	w.next = w.forward
	option.Apply(w, options)
	return w
}

// An InterceptOption configures [Intercept].
type InterceptOption func(*intercepted)

// WithWholeCalls hands the interceptor the call of a graph as one op, so that the device beneath can optimize it.
func WithWholeCalls() InterceptOption { return func(w *intercepted) { w.wholeCalls = true } }

type intercepted struct {
	wholeCalls bool
	device     Device
	whole      *Fallback
	intercept  Interceptor
	next       Next
}

func (w *intercepted) Name() Name     { return w.device.Name() }
func (w *intercepted) Unwrap() Device { return w.device }
func (w *intercepted) Close() error   { return w.device.Close() }

func (w *intercepted) Upload(ctx context.Context, site Site, t *tensor.Tensor) (Buffer, error) {
	return w.one(ctx, Call{MethodUpload, site, Op{}, []Buffer{Host{t}}, w.whole.replicas})
}

func (w *intercepted) Download(ctx context.Context, site Site, b Buffer) (*tensor.Tensor, error) {
	result, err := w.one(ctx, Call{MethodDownload, site, Op{}, []Buffer{b}, w.whole.replicas})
	if host, ok := result.(Host); ok || err != nil {
		return host.Tensor, err
	}
	return nil, tensor.Errorf(tensor.Internal, "the interceptor answered a download with %T; it must be a customdevice.Host", result)
}

func (w *intercepted) one(ctx context.Context, call Call) (Buffer, error) {
	results, err := w.intercept(ctx, call, w.next)
	if err != nil {
		return nil, err
	}
	if len(results) != 1 {
		return nil, tensor.Errorf(tensor.Internal, "the interceptor returned %d results where 1 was due", len(results))
	}
	return results[0], nil
}

func (w *intercepted) Execute(ctx context.Context, site Site, op Op, operands []Buffer) ([]Buffer, error) {
	if op.Name == OpCall && !w.wholeCalls {
		return nil, ErrDeclined
	}
	return w.intercept(ctx, Call{MethodExecute, site, op, operands, w.whole.replicas}, w.next)
}

func (w *intercepted) Wait(ctx context.Context, site Site) error {
	return w.unskippable(ctx, MethodWait, &site, nil)
}

func (w *intercepted) Free(b Buffer) {
	_ = w.unskippable(context.Background(), MethodFree, &Site{}, b) // Free cannot fail
}

// A receipt notes whether an interceptor has passed a call on. Frees are as frequent as ops, so receipts are pooled.
type receipt struct {
	device    *intercepted
	method    Method
	forwarded bool
	operands  [1]Buffer
	next      Next
}

var receipts = sync.Pool{New: func() any {
	r := &receipt{}
	r.next = func(ctx context.Context, call Call) ([]Buffer, error) {
		r.forwarded = r.forwarded || call.Method == r.method
		return r.device.forward(ctx, call)
	}
	return r
}}

func (w *intercepted) unskippable(ctx context.Context, method Method, site *Site, freed Buffer) (err error) {
	r := receipts.Get().(*receipt)
	r.device, r.method = w, method
	call := Call{Method: method, Site: *site, replicas: w.whole.replicas}
	if method == MethodFree {
		call.Operands = append(r.operands[:0], freed)
	}
	defer func() {
		if !r.forwarded {
			_, forwardErr := w.forward(ctx, call)
			err = errors.Join(err, forwardErr)
		}
		*r = receipt{next: r.next}
		receipts.Put(r)
	}()
	_, err = w.intercept(ctx, call, r.next)
	return err
}

func (w *intercepted) forward(ctx context.Context, call Call) ([]Buffer, error) {
	switch call.Method {
	case MethodUpload:
		b, err := w.device.Upload(ctx, call.Site, call.Operands[0].(Host).Tensor)
		if err != nil {
			return nil, err
		}
		return []Buffer{b}, nil
	case MethodDownload:
		t, err := w.device.Download(ctx, call.Site, call.Operands[0])
		if err != nil {
			return nil, err
		}
		return []Buffer{Host{t}}, nil
	case MethodExecute:
		if call.Op.Name == OpUnwrap {
			return w.whole.unwrapValue(ctx, call.Site, call.Op, call.Operands)
		}
		op, operands := localize(w.device, call.Op, call.Operands)
		return w.device.Execute(ctx, call.Site, op, operands)
	case MethodWait:
		return nil, w.device.Wait(ctx, call.Site)
	case MethodFree:
		freeAll(w.device, call.Operands)
		return nil, nil
	}
	return nil, invalid.Argument("%v is not a method of a device", call.Method)
}

// unusable is what Intercept returns for arguments that are wrong: a device that says so when it is used.
type unusable struct {
	Base
	err error
}

func (*unusable) Name() Name { return LocalName("INVALID", 0) }

func (u *unusable) Upload(context.Context, Site, *tensor.Tensor) (Buffer, error) { return nil, u.err }

func (u *unusable) Download(context.Context, Site, Buffer) (*tensor.Tensor, error) { return nil, u.err }
