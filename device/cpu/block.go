package cpu

import (
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// A block is memory from a pool, which it keeps mapped. Its elements never change while it has more than one reference.
type block struct {
	pool       *pool
	split      split
	memory     []byte
	extent     *memory.Extent // that holds the memory, unless it is Go's or adopted
	references atomic.Int32
	next       *block       // in the free list
	adopted    bool         // others may share the memory, so it is never written to
	loan       *memory.Loan // if it was lent
	typ        customdevice.Type
	tensor     *tensor.Tensor    // memory, as typ
	scratch    [4]*tensor.Tensor // for the arguments of the kernel that writes the block
	frame      *frame            // of the call whose arena it last was
	popularity popularity
	resident   buffer // see residentBuffer
}

// take returns a block whose tensor has the given type.
func (p *pool) take(t customdevice.Type) (*block, error) {
	size, err := t.Shape().Bytes(t.DType)
	if err != nil {
		return nil, err
	}
	b, err := p.get(size, nil)
	if err != nil {
		return nil, err
	}
	b.retype(t)
	return b, nil
}

// retype gives a block that nobody else refers to a tensor of a sound type that fits it. A block tends to be used for the
// same type again, and then so is its tensor.
func (b *block) retype(t customdevice.Type) {
	if !b.typ.Fits(t) {
		b.tensor, _ = tensor.WrapBytes(t.DType, t.Shape(), b.memory[:t.Shape().Len()*t.DType.Size()])
		b.typ = t
	}
}

// hold returns a block with a tensor's elements: the tensor's own memory if that is on loan, and otherwise a copy.
func (p *pool) hold(t *tensor.Tensor) (*block, error) {
	loan := memory.Borrow(t)
	if loan == nil {
		b, err := p.take(customdevice.TypeOf(t))
		if err == nil {
			copy(b.tensor.Bytes(), t.Bytes())
		}
		return b, err
	}
	b, err := p.adopt(t.Bytes())
	if err != nil {
		loan.Release()
		return nil, err
	}
	b.loan, b.tensor = loan, t
	return b, nil
}

// isWritable reports whether the block can become a result that is to lie in the given pool.
func (b *block) isWritable(in *pool) bool { return b.pool == in && !b.adopted }

// release gives up one reference. It does nothing for a nil block.
func (b *block) release() {
	if b != nil && b.references.Add(-1) == 0 {
		defer b.loan.Release()
		b.forgetPacked()
		b.pool.put(b)
	}
}

func releaseAll(blocks []*block) {
	for _, b := range blocks {
		b.release()
	}
}
