package cpu

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/owned"
	"github.com/lockstep/lockstep/tensor"
)

// A buffer is one reference to a block, or else to a promise of one.
type buffer struct {
	owned.Tag[Device]
	typ     customdevice.Type
	block   *block
	tensor  *tensor.Tensor
	promise *promise
	self    [1]customdevice.Buffer // saves allocating the slice for a single result
}

func (b *buffer) Type() customdevice.Type { return b.typ }

// contents are the elements of a buffer, and the block that they lie in.
type contents struct {
	block  *block
	tensor *tensor.Tensor
}

// as returns the contents in another shape.
func (c contents) as(t, from customdevice.Type) (_ contents, err error) {
	if !t.Fits(from) {
		c.tensor, err = tensor.WrapBytes(t.DType, t.Shape(), c.tensor.Bytes())
	}
	return c, err
}

// open returns the contents of one of the device's buffers, which are valid until that is freed.
func (d *Device) open(ctx context.Context, b customdevice.Buffer) (contents, error) {
	if d.closed.Load() {
		return contents{}, errClosed
	}
	own, err := owned.By[*buffer](d, b)
	if err != nil {
		return contents{}, err
	}
	if own.promise == nil {
		return contents{own.block, own.tensor}, nil
	}
	block, err := own.promise.fulfil(ctx)
	if err != nil {
		return contents{}, err
	}
	return contents{block, block.tensor}.as(own.typ, own.promise.typ)
}

// newBuffer takes over a reference to a block whose tensor has the given type.
func (d *Device) newBuffer(block *block, t customdevice.Type) *buffer {
	b := &buffer{typ: t, block: block, tensor: block.tensor}
	owned.Claim(&b.Tag, d)
	return b
}

// residentBuffer is newBuffer with no garbage. The buffer lives in its block and comes back with it, so it is only for
// the library's own callers, which free a buffer once and then forget it.
func (d *Device) residentBuffer(block *block, t customdevice.Type) *buffer {
	b := &block.resident
	*b = buffer{typ: t, block: block, tensor: block.tensor}
	owned.Claim(&b.Tag, d)
	return b
}

// refer returns a new reference to contents of the given type.
func (d *Device) refer(c contents, t customdevice.Type) *buffer {
	c.block.references.Add(1)
	b := &buffer{typ: t, block: c.block, tensor: c.tensor}
	owned.Claim(&b.Tag, d)
	return b
}

// referToPromise returns a new reference to a promise.
func (d *Device) referToPromise(r *promise, t customdevice.Type) *buffer {
	r.references.Add(1)
	b := &buffer{typ: t, promise: r}
	owned.Claim(&b.Tag, d)
	return b
}

// share returns the one result of a view. That of a promise is the promise, which may be on its way to a variable.
func (d *Device) share(ctx context.Context, operand customdevice.Buffer, t customdevice.Type) ([]customdevice.Buffer, error) {
	if r := d.unfulfilled(operand); r != nil && t.Fits(r.typ) {
		b := d.referToPromise(r, t)
		return append(b.self[:0], b), nil
	}
	c, err := d.open(ctx, operand)
	if err == nil {
		c, err = c.as(t, operand.Type())
	}
	if err != nil {
		return nil, err
	}
	b := d.refer(c, t)
	return append(b.self[:0], b), nil
}

// unfulfilled returns the promise of a buffer that can be used, if its update has not run.
func (d *Device) unfulfilled(b customdevice.Buffer) *promise {
	own, err := owned.By[*buffer](d, b)
	if err != nil || own.promise == nil || own.promise.pending.done.Load() || d.closed.Load() {
		return nil
	}
	return own.promise
}

// shareEach returns a view of each operand.
func (d *Device) shareEach(ctx context.Context, operands []customdevice.Buffer, types []customdevice.Type) (results []customdevice.Buffer, _ error) {
	if d.closed.Load() {
		return nil, errClosed
	}
	for i, operand := range operands {
		view, err := d.share(ctx, operand, types[i])
		if err != nil {
			d.freeAll(results)
			return nil, err
		}
		results = append(results, view...)
	}
	return results, nil
}

// Free implements [customdevice.Device]. Freeing a buffer again does nothing.
func (d *Device) Free(b customdevice.Buffer) {
	own, ok := b.(*buffer)
	if !ok || owned.Free(&own.Tag) == nil {
		return
	}
	block, promise := own.block, own.promise
	own.block, own.tensor, own.promise = nil, nil, nil
	block.release()
	if promise != nil {
		promise.release()
	}
}

func (d *Device) freeAll(buffers []customdevice.Buffer) {
	for _, b := range buffers {
		d.Free(b)
	}
}
