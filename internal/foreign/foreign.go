// Package foreign keeps the books for a device whose buffers belong to a C library, so that none is used after it was
// freed, freed twice, or left when the device closes.
package foreign

import (
	"context"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/owned"
	"github.com/lockstep/lockstep/tensor"
)

// A Table holds one device's objects. It is safe for concurrent use.
type Table struct {
	release func(uintptr)
	using   sync.RWMutex // written only to close
	closed  bool

	mu     sync.Mutex
	counts map[uintptr]int // of each object's buffers
}

// NewTable returns a table that frees objects with release.
func NewTable(release func(object uintptr)) *Table {
	return &Table{release: release, counts: map[uintptr]int{}}
}

type buffer struct {
	owned.Tag[Table]
	object uintptr
	typ    customdevice.Type
}

func (b *buffer) Type() customdevice.Type { return b.typ }

// Use calls f with the buffers' objects, and keeps the device open until it returns.
func (t *Table) Use(ctx context.Context, buffers []customdevice.Buffer, f func(objects []uintptr) error) error {
	t.using.RLock()
	defer t.using.RUnlock()
	if t.closed {
		return tensor.Errorf(tensor.FailedPrecondition, "the device is closed; open it again")
	}
	objects := make([]uintptr, len(buffers))
	for i, b := range buffers {
		own, err := owned.By[*buffer](t, b)
		if err != nil {
			return err
		}
		objects[i] = own.object
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return f(objects)
}

// Hold returns a new buffer for an object, which is freed with its last. Call it within Use.
func (t *Table) Hold(object uintptr, typ customdevice.Type) customdevice.Buffer {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counts[object]++
	b := &buffer{object: object, typ: typ}
	owned.Claim(&b.Tag, t)
	return b
}

// Free gives up a buffer, unless that has been done.
func (t *Table) Free(b customdevice.Buffer) {
	t.using.RLock()
	defer t.using.RUnlock()
	t.Drop(b)
}

// Drop is Free within Use, or after Close.
func (t *Table) Drop(b customdevice.Buffer) {
	own, err := owned.By[*buffer](t, b)
	if err != nil || owned.Free(&own.Tag) == nil || t.closed {
		return
	}
	t.mu.Lock()
	t.counts[own.object]--
	last := t.counts[own.object] == 0
	if last {
		delete(t.counts, own.object)
	}
	t.mu.Unlock()
	if last {
		t.release(own.object)
	}
}

// Close waits for the calls under way and frees all objects. It reports whether the table was open.
func (t *Table) Close() bool {
	t.using.Lock()
	defer t.using.Unlock()
	if t.closed {
		return false
	}
	for object := range t.counts {
		t.release(object)
	}
	t.counts, t.closed = nil, true
	return true
}

// Lengths returns a shape as C takes it. The slice is never empty, so that it has an address.
func Lengths(shape []int) []int64 {
	lengths := make([]int64, max(len(shape), 1))
	for i, length := range shape {
		lengths[i] = int64(length)
	}
	return lengths
}

// Settle makes bytes from outside a sound tensor, in which a bool is 0 or 1.
func Settle(t *tensor.Tensor) *tensor.Tensor {
	for i := 0; t.DType() == tensor.Bool && i < t.Len(); i++ {
		t.Bytes()[i] = min(t.Bytes()[i], 1)
	}
	return t
}
