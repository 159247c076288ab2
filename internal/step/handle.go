package step

import (
	"sync/atomic"
	"unsafe"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A Handle is an ops.Handle, whose documentation covers the methods that the two share.
type Handle struct{ value *value }

// Handles returns handles of a type that is defined over Handle, in the same memory.
func Handles[H ~struct{ value *value }](handles []H) []Handle {
	return *(*[]Handle)(unsafe.Pointer(&handles))
}

// As undoes [Handles].
func As[H ~struct{ value *value }](handles []Handle) []H { return *(*[]H)(unsafe.Pointer(&handles)) }

// A value is what a handle refers to. Its buffer is freed with the last reference. The mutex of its own step keeps it
// from being released, so only another step has to take one.
type value struct {
	step     *step               // nil on the host, or if the op failed
	target   *target             // nil on the host
	buffer   customdevice.Buffer // nil while it is evicted
	origin   *origin             // nil unless it can be evicted
	typ      customdevice.Type
	sharding *sharding // nil unless the replicas divide its rows
	held     *[]int    // see MarkHeld
	err      error
	lineage  digest.Digest // of a mirrored value on a device that spans processes

	references atomic.Int32 // the handle's, and one for each call that is using the buffer
	released   atomic.Bool
	made       int   // how many calls its step had made, its own included
	slot       int32 // in the step's values; guarded by its mutex
	keep       bool  // guarded by the step's mutex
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
	if v.references.Add(-1) == 0 && v.target != nil && v.buffer != nil {
		v.target.whole.Free(v.buffer)
		v.buffer = nil
	}
}

func (v *value) release() {
	if !v.released.Swap(true) {
		v.origin = nil
		v.drop()
	}
}

// IsZero reports whether h is the zero Handle.
func (h Handle) IsZero() bool { return h.value == nil }

// Err returns why the handle cannot be used, as far as is known without waiting for queued work.
func (h Handle) Err() error {
	switch v := h.value; {
	case v == nil:
		return errZero
	case v.step == nil:
		return v.err
	case v.step.trace != nil && v.step.ended.Load():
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

// Replicas counts those of the value's device.
func (h Handle) Replicas() int {
	if h.Device() == nil {
		return 1
	}
	return h.value.target.site.Replicas
}

// Parts returns how many different values the handle may hold.
func (h Handle) Parts() int {
	if h.Type().Kind == customdevice.Mirrored {
		return 1
	}
	return h.Replicas()
}

// Rows is parallel.Rows, but does not tell a micro-batch that its size matters.
func (h Handle) Rows() (rows int) {
	for part := range h.Parts() {
		if shape := h.Type().ShapeOn(part); len(shape) > 0 {
			rows += shape[0]
		}
	}
	return rows
}

// Release frees the value, once queued work is done with it.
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
	if v.sharding != nil {
		st.forgetWhole(v)
	}
	st.pinDependents(v)
	if last := len(st.values) - 1; last >= 0 && !v.released.Load() {
		st.values[v.slot] = st.values[last]
		st.values[v.slot].slot = v.slot
		st.values[last] = nil
		st.values = st.values[:last]
	}
	v.release()
}

// Scope returns a scope of the step that made the handle, on no device, or nil if none did.
func (h Handle) Scope() *Scope {
	if h.value == nil || h.value.step == nil {
		return nil
	}
	return &Scope{step: h.value.step}
}
