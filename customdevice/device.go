package customdevice

import (
	"context"
	"reflect"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A Device holds buffers and runs ops on them. Devices are compared with ==, so implement it on a pointer. One that wraps
// another needs a method Unwrap() Device, by which the optional interfaces of the inner one are found; [Intercept]
// has that.
//
// Calls on one lane (see [Site]) never overlap. Calls on different lanes may, and so may Free and Close.
// A buffer is used on another lane only after Wait has returned on the lane that made it. Buffers never change:
// every result is a new reference, which the caller frees once. A call that blocks must end when its context does.
type Device interface {
	// Name identifies the device in errors, logs and a Registry.
	Name() Name

	// Upload copies t to the device. The device may read t until Wait returns, and not after.
	Upload(ctx context.Context, site Site, t *tensor.Tensor) (Buffer, error)

	// Download waits for b, and returns a copy that belongs to the caller.
	Download(ctx context.Context, site Site, b Buffer) (*tensor.Tensor, error)

	// Execute returns one buffer for each of op.Results, and may do so before the op has run. It returns
	// ErrDeclined, having done nothing, if it leaves the op to fallback. It may keep op, but must not change it, and
	// must neither keep nor change the operands slice. The returned slice belongs to the caller.
	Execute(ctx context.Context, site Site, op Op, operands []Buffer) ([]Buffer, error)

	// Wait returns when the lane's calls have finished, even if ctx ends first, and reports the first that failed.
	// It is the last call on every lane, and may also come earlier. The device can then forget the lane.
	Wait(ctx context.Context, site Site) error

	// Free gives up a reference. Work on the buffer may still be pending, and the device may be closed.
	Free(b Buffer)

	// Close ends the device's goroutines. Later calls may fail, but neither panic nor hang. Closing again does nothing.
	Close() error
}

// ErrDeclined is what Execute returns for an op that the device does not implement. The op is then decomposed into
// simpler ones or, last, run on the host. No other error has that effect.
var ErrDeclined = tensor.Errorf(tensor.Unimplemented, "the device declined the op")

// Base supplies, by embedding, the methods that a simple device has nothing to do in.
type Base struct{}

// Execute declines every op.
func (Base) Execute(context.Context, Site, Op, []Buffer) ([]Buffer, error) { return nil, ErrDeclined }

// Wait suits a device that computes on the spot.
func (Base) Wait(context.Context, Site) error { return nil }

// Free suits buffers that the garbage collector frees.
func (Base) Free(Buffer) {}

// Close does nothing.
func (Base) Close() error { return nil }

// A Buffer is a device's reference to a value. Only that device looks further into it than its type, which is the
// one given in [Op.Results], or by [TypeOf] for an upload.
type Buffer interface {
	Type() Type
}

// Host is a tensor in host memory, as a Buffer. A device can use it for its own buffers. It also carries the
// tensor of an upload or download through an interceptor, and the host operands of Pack and Shard.
type Host struct{ Tensor *tensor.Tensor }

// Type returns the tensor's type.
func (h Host) Type() Type { return TypeOf(h.Tensor) }

// Foreign is an operand or result that belongs to another device, as in Transfer, Pack, Unpack and Unwrap.
// Wrappers pass it on untouched. Its value is always complete, and Execute is done with it when it returns.
type Foreign struct {
	Device Device
	Buffer
}

// checkUsable reports why d cannot serve as a device, if it cannot.
func checkUsable(d Device) error {
	switch v := reflect.ValueOf(d); {
	case d == nil || v.Kind() == reflect.Pointer && v.IsNil():
		return invalid.Argument("the device is nil; make one with, for example, cpu.New")
	case !v.Comparable():
		return invalid.Argument("devices of type %T cannot be compared; pass a pointer to it", d)
	}
	return nil
}
