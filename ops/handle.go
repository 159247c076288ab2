package ops

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/tensor"
)

// A Handle refers to a value on a device, which may not have been computed yet. Values never change. Copies of a
// Handle are the same handle, and compare equal. All methods are safe on a zero, failed or released one.
type Handle step.Handle

func (h Handle) engine() step.Handle { return step.Handle(h) }

// A Source is a value that may be read more than once in a step, as a variable is. Gradients are taken with
// respect to sources. A Handle is its own source.
type Source interface {
	// Reads returns the handles through which the step has seen the value.
	Reads(s *Scope) []Handle
}

// Reads implements [Source].
func (h Handle) Reads(*Scope) []Handle { return []Handle{h} }

// IsZero reports whether h is the zero Handle.
func (h Handle) IsZero() bool { return h.engine().IsZero() }

// Err returns why the handle cannot be used, as far as is known without waiting for queued work.
func (h Handle) Err() error { return h.engine().Err() }

// Device returns the device that holds the value, or nil if none does.
func (h Handle) Device() customdevice.Device { return h.engine().Device() }

// Type returns the element type, the kind and each replica's shape. It is zero if the op failed.
func (h Handle) Type() customdevice.Type { return h.engine().Type() }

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
	for replica := 1; t.Ragged() && replica < h.engine().Replicas(); replica++ {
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
	return h.Type().Len(h.engine().Parts())
}

// Release frees the value, once queued work is done with it. Within a step that is optional, and saves memory;
// a kept handle needs it. Releasing again does nothing.
func (h Handle) Release() { h.engine().Release() }

// Read waits for the value and returns a copy. A per-device value can be read only if there is one replica.
// If ctx ends while the handle's step is still running, the step fails.
func (h Handle) Read(ctx context.Context) (t *tensor.Tensor, err error) {
	t, err = h.engine().Read(ctx)
	if err == nil {
		span.NoteRead(h.engine(), t)
	}
	return t, err
}
