package testutil

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A Trigger picks the calls that a fault strikes. It is asked about every upload, download and op, one at a time.
// Those made here count the calls that they are asked about, so each device needs its own.
type Trigger func(customdevice.Call) bool

// AtCall picks the nth call, counted from 1.
func AtCall(n int) Trigger {
	seen := 0
	return func(customdevice.Call) bool {
		seen++
		return seen == n
	}
}

// AtOp picks the nth call that has the given name, counted from 1. The name is an op's, or Upload or Download.
func AtOp(name string, n int) Trigger {
	nth := AtCall(n)
	return func(call customdevice.Call) bool { return call.Name() == name && nth(call) }
}

// AtEvery picks all calls that have the given name.
func AtEvery(name string) Trigger {
	return func(call customdevice.Call) bool { return call.Name() == name }
}

// AtRandom picks each call with the given probability. One seed always picks the same positions.
func AtRandom(seed uint64, probability float64) Trigger {
	random := rand.New(rand.NewPCG(seed, 0))
	return func(customdevice.Call) bool { return random.Float64() < probability }
}

// ErrInjected is the cause of the failures that the checks inject, and of others for which none was given.
var ErrInjected = tensor.Errorf(tensor.Unavailable, "injected fault")

// Fail is the fault that fails a call with the given cause, or with [ErrInjected] if that is nil.
func Fail(cause error) customdevice.Interceptor {
	return func(context.Context, customdevice.Call, customdevice.Next) ([]customdevice.Buffer, error) {
		return nil, cmp.Or(cause, ErrInjected)
	}
}

// Panic is [Fail] with a panic. The step's error is Internal, and wraps the cause.
func Panic(cause error) customdevice.Interceptor {
	return func(context.Context, customdevice.Call, customdevice.Next) ([]customdevice.Buffer, error) {
		panic(cmp.Or(cause, ErrInjected))
	}
}

// Delay is the fault that holds a call back for a time, or until its context ends.
func Delay(duration time.Duration) customdevice.Interceptor {
	return func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		select {
		case <-time.After(duration):
			return next(ctx, call)
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// FlipBit is the fault that silently inverts one bit of what a call uploads, downloads or gives as its first result.
// Bits count from the lowest of the first element, and wrap around; a bool has one. An empty value stays as it is.
// To disturb one replica, inject it into that component.
func FlipBit(bit uint) customdevice.Interceptor {
	return func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if call.Method == customdevice.MethodUpload {
			call.Operands = flipped(call.Operands[0], bit)
			return next(ctx, call)
		}
		results, err := next(ctx, call)
		if err != nil || len(results) == 0 || isForeign(results[0]) {
			return results, err
		}
		if call.Method == customdevice.MethodDownload {
			return flipped(results[0], bit), nil
		}
		changed, err := next(ctx, customdevice.Call{Method: customdevice.MethodDownload, Site: call.Site, Operands: results[:1]})
		if err == nil {
			changed, err = next(ctx, customdevice.Call{Method: customdevice.MethodUpload, Site: call.Site, Operands: flipped(changed[0], bit)})
		}
		if err != nil {
			free(ctx, next, results...)
			return nil, fmt.Errorf("flipping a bit: %w", err)
		}
		free(ctx, next, results[0])
		return append(changed, results[1:]...), nil
	}
}

func flipped(host customdevice.Buffer, bit uint) []customdevice.Buffer {
	t := host.(customdevice.Host).Tensor.Clone()
	switch data := t.Bytes(); {
	case len(data) == 0:
	case t.DType() == tensor.Bool:
		data[bit%uint(len(data))] ^= 1
	default:
		data[bit/8%uint(len(data))] ^= 1 << (bit % 8)
	}
	return []customdevice.Buffer{customdevice.Host{Tensor: t}}
}

// A Faulty is a device that misbehaves on purpose.
type Faulty struct {
	wrapper
	mu      sync.Mutex
	strikes int
}

// Inject wraps d so that fault handles the calls that the trigger picks. A fault is [Fail], [Panic], [Delay],
// [FlipBit], or any interceptor.
func Inject(d customdevice.Device, at Trigger, fault customdevice.Interceptor) *Faulty {
	f := &Faulty{}
	f.Device = instrument(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		switch {
		case call.Method == customdevice.MethodWait || call.Method == customdevice.MethodFree:
		case at == nil || fault == nil:
			return nil, invalid.Argument("testutil.Inject needs a trigger and a fault")
		case f.picks(at, call):
			return fault(ctx, call, next)
		}
		return next(ctx, call)
	})
	return f
}

func (f *Faulty) picks(at Trigger, call customdevice.Call) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	picked := at(call)
	if picked {
		f.strikes++
	}
	return picked
}

// Strikes returns how many calls the trigger has picked. A test that expects a fault should see that there was one.
func (f *Faulty) Strikes() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.strikes
}
