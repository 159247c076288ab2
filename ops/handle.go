package ops

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/clone"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/staging"
	"github.com/lockstep/lockstep/tensor"
)

// A Handle refers to a value on a device, which may not have been computed yet. Values never change. Copies of a
// Handle are the same handle, and compare equal. All methods are safe on a zero, failed or released one.
type Handle struct{ value *value }

type value struct {
	step    *step   // nil on the host, or if the op failed
	target  *target // nil on the host
	buffer  customdevice.Buffer
	typ     customdevice.Type
	err     error
	lineage uint64 // of a mirrored value on a device that spans processes; see [joint]

	references atomic.Int32 // the handle's, and one for each call that is using the buffer
	released   atomic.Bool
	made       int  // how many calls its step had made, its own included
	slot       int  // in the step's values; guarded by its mutex
	keep       bool // guarded by the step's mutex
}

var (
	errZero     = invalid.Argument("the handle is zero: no op made it, or it stands for a gradient that does not exist")
	errReleased = tensor.Errorf(tensor.FailedPrecondition, "the handle has been released; to use one after its Run, pass it to Scope.Keep")
)

// hold keeps the buffer alive until drop, unless it is gone already.
func (v *value) hold() bool {
	for {
		n := v.references.Load()
		if n == 0 || v.references.CompareAndSwap(n, n+1) {
			return n > 0
		}
	}
}

func (v *value) drop() {
	if v.references.Add(-1) == 0 && v.target != nil {
		v.target.whole.Free(v.buffer)
		v.buffer = nil
	}
}

func (v *value) release() {
	if !v.released.Swap(true) {
		v.drop()
	}
}

// A Source is a value that may be read more than once in a step, as a variable is. Gradients are taken with
// respect to sources. A Handle is its own source.
type Source interface {
	// Reads returns the handles through which the step has seen the value.
	Reads(s *Scope) []Handle
}

// Reads implements [Source].
func (h Handle) Reads(*Scope) []Handle { return []Handle{h} }

// IsZero reports whether h is the zero Handle.
func (h Handle) IsZero() bool { return h.value == nil }

// Err returns why the handle cannot be used, as far as is known without waiting for queued work.
func (h Handle) Err() error {
	switch v := h.value; {
	case v == nil:
		return errZero
	case v.step == nil:
		return v.err
	case v.step.stage != nil && v.step.ended.Load():
		return errTracedOutside
	case !v.released.Load():
		return v.step.err()
	case v.step.failure.Load() != nil:
		return v.step.err()
	}
	return errReleased
}

// Device returns the device that holds the value, or nil if none does.
func (h Handle) Device() customdevice.Device {
	if h.value == nil || h.value.target == nil {
		return nil
	}
	return h.value.target.device
}

// Type returns the element type, the kind and each replica's shape. It is zero if the op failed.
func (h Handle) Type() customdevice.Type {
	if h.value == nil {
		return customdevice.Type{}
	}
	return h.value.typ
}

// DType returns the element type, or 0 if the op failed.
func (h Handle) DType() tensor.DType { return h.Type().DType }

// Shape returns the shape that the replicas have in common, with -1 for each axis on which they differ. It fails
// if the op did, or if the replicas differ in rank.
func (h Handle) Shape() (tensor.Shape, error) {
	t := h.Type()
	if t.DType == 0 {
		return nil, h.Err()
	}
	common := append(tensor.Shape{}, t.Shape()...)
	for replica := 1; t.Ragged() && replica < h.replicas(); replica++ {
		shape := t.ShapeOn(replica)
		if len(shape) != len(common) {
			return nil, invalid.Argument("there is no common shape: replica 0 has %v and replica %d has %v; ask Type().ShapeOn for each", t.Shape(), replica, shape)
		}
		for axis, length := range shape {
			if length != common[axis] {
				common[axis] = -1
			}
		}
	}
	return common, nil
}

// Dim returns the length of one axis of [Handle.Shape], or -1 if there is none to give, as when shards are uneven.
// For the size of a sharded batch, use parallel.Rows.
func (h Handle) Dim(axis int) int {
	shape, _ := h.Shape()
	if axis < -len(shape) || axis >= len(shape) {
		return -1
	}
	return shape[(axis+len(shape))%len(shape)]
}

// Len returns the number of elements: on all replicas together, if the value is per-device. It is 0 if the op failed.
func (h Handle) Len() int {
	if h.DType() == 0 {
		return 0
	}
	return h.Type().Len(h.parts())
}

func (h Handle) replicas() int {
	if h.Device() == nil {
		return 1
	}
	return h.value.target.site.Replicas
}

// parts returns how many different values the handle may hold.
func (h Handle) parts() int {
	if h.Type().Kind == customdevice.Mirrored {
		return 1
	}
	return h.replicas()
}

// Release frees the value, once queued work is done with it. Within a step that is optional, and saves memory;
// a kept handle needs it. Releasing again does nothing.
func (h Handle) Release() {
	v := h.value
	if v == nil || v.step == nil {
		return
	}
	v.step.mu.Lock()
	defer v.step.mu.Unlock()
	v.step.release(v)
}

// release needs the mutex.
func (st *step) release(v *value) {
	if last := len(st.values) - 1; last >= 0 && !v.released.Load() {
		st.values[v.slot] = st.values[last]
		st.values[v.slot].slot = v.slot
		st.values = slices.Delete(st.values, last, last+1)
	}
	v.release()
}

// Read waits for the value and returns a copy. A per-device value can be read only if there is one replica.
// If ctx ends while the handle's step is still running, the step fails.
func (h Handle) Read(ctx context.Context) (t *tensor.Tensor, err error) {
	switch err := h.Err(); {
	case err != nil:
		return nil, err
	case ctx == nil:
		return nil, invalid.Argument("Read needs a context")
	case h.value.isTraced():
		return nil, h.value.step.reject(h.value.target, "Read", callsite.User(), errTracedRead)
	case h.parts() > 1:
		return nil, h.errPerDevice()
	case h.Device() == nil:
		return clone.Tensor(h.value.buffer.(customdevice.Host).Tensor)
	}
	if st := h.value.step; !st.ended.Load() {
		defer context.AfterFunc(ctx, func() {
			st.control.Fail(tensor.Errorf(tensor.CodeOf(ctx.Err()), "reading a handle: %w", context.Cause(ctx)))
		})()
		t, err = st.download(h.value.target, h.value)
		if err == nil {
			st.notify(staging.Download, attrs{"value": t}, []Handle{h}, nil)
		}
		return t, err
	}
	err = Run(ctx, h.Device(), func(s *Scope) (err error) {
		t, err = s.step.download(s.target, h.value)
		return err
	}, alone)
	return t, err
}

func (h Handle) errPerDevice() error {
	return invalid.Argument("the value is per-device, with a part on each of %d replicas; take them apart with parallel.Unpack, or join them with parallel.AllGather", h.replicas())
}

func (st *step) download(t *target, v *value) (*tensor.Tensor, error) {
	line := callsite.User()
	st.mu.Lock()
	defer st.mu.Unlock()
	if err := st.usable(); err != nil {
		return nil, err
	}
	if !v.hold() {
		return nil, errReleased
	}
	defer v.drop()
	result, err := t.whole.Download(st.ctx, st.nextSite(t, line), v.buffer)
	if err = st.rootCause(err); err != nil {
		return nil, err
	}
	return result, nil
}
