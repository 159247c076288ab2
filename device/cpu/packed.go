package cpu

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/kernel"
)

// A product spends much of its time packing a transposed weight, unless it has many rows, and so does a convolution of few
// images. So a weight that several calls have used unchanged, as in serving, keeps a packed copy. That is memory for reuse:
// it is made only where there is room, and gives way to any buffer.

// usesBeforePacking is more than the calls of a training step that see a weight, unless that has micro-batches.
const usesBeforePacking = 3

// A popularity counts the calls that would have liked a block packed, since its elements were written.
type popularity struct {
	calls  atomic.Int32
	latest atomic.Uint64 // stands for the last of them, which each replica makes
}

// packedCopies are those of one pool's blocks.
type packedCopies struct {
	bytes atomic.Int64

	mu     sync.Mutex // guards copies; taken before the pool's
	copies map[*block]packedCopy
}

type packedCopy struct {
	*block // one reference
	form   kernel.PackedForm
}

// packedFor returns a reference to the packed copy of a weight that is all of the block, or nil.
func (b *block) packedFor(site *customdevice.Site, form kernel.PackedForm, size int, pack func([]byte) error) *block {
	if b == nil || b.loan.Foreign() || site.Step == nil {
		return nil
	}
	call := site.Step.ID()<<24 + uint64(site.Index)
	isNew := b.popularity.latest.Swap(call) != call
	if isNew && b.popularity.calls.Load() < usesBeforePacking && b.popularity.calls.Add(1) < usesBeforePacking {
		return nil
	}
	if known, ok := b.pool.packed.find(b, form); ok || !isNew {
		return known
	}
	if !b.pool.hasRoomToSpare(int64(size)) {
		return nil
	}
	made, err := b.pool.get(size, nil)
	if err != nil || pack(made.memory[:size]) != nil {
		made.release()
		return nil
	}
	b.pool.packed.add(b, packedCopy{made, form})
	return made
}

// hasRoomToSpare leaves a quarter of each limit, so that a copy is not made only to give way again.
func (p *pool) hasRoomToSpare(size int64) bool {
	return !slices.ContainsFunc(p.payers, func(a *account) bool { return a.inUse.Load()+size/int64(len(p.payers)) > a.limit/4*3 })
}

// find reports whether a block has a copy, and returns a reference to that if it has the given form.
func (c *packedCopies) find(of *block, form kernel.PackedForm) (*block, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	known, ok := c.copies[of]
	if !ok || known.form != form {
		return nil, ok
	}
	known.references.Add(1)
	return known.block, true
}

func (c *packedCopies) add(of *block, made packedCopy) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, raced := c.copies[of]; raced {
		return
	}
	if c.copies == nil {
		c.copies = map[*block]packedCopy{}
	}
	made.references.Add(1)
	c.copies[of] = made
	c.bytes.Add(int64(len(made.memory)))
}

// forgetPacked is for when a block's elements are about to change, and nobody else refers to it.
func (b *block) forgetPacked() {
	if b.popularity.latest.Load() == 0 {
		return
	}
	b.popularity.calls.Store(0)
	b.popularity.latest.Store(0)
	b.pool.packed.drop(b)
}

func (c *packedCopies) drop(of *block) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(of)
}

func (c *packedCopies) dropAll() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for of := range c.copies {
		c.remove(of)
	}
}

// remove needs the mutex, so that whoever finds a copy gone also finds its memory refunded.
func (c *packedCopies) remove(of *block) {
	if known, ok := c.copies[of]; ok {
		delete(c.copies, of)
		c.bytes.Add(-int64(len(known.memory)))
		known.release()
	}
}
