package cpu

import (
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/slab"
	"github.com/lockstep/lockstep/tensor"
)

const (
	minBlock   = 64 // a cache line, so that replicas never share one
	classCount = 4 * 64
	// minRetained is what a pool may hold however little has been in use.
	minRetained = 16 << 20
)

type block struct {
	memory     []byte
	references atomic.Int32
	next       *block       // in the free list
	adopted    bool         // others may share the memory, so it is never written to
	loan       *memory.Loan // if it is adopted from outside Go
	typ        customdevice.Type
	tensor     *tensor.Tensor    // memory, as typ
	scratch    [4]*tensor.Tensor // for the arguments of the kernel that writes the block
	frame      *frame            // of the call whose arena it last was
}

// A pool reuses blocks of four sizes for each power of two. The last freed is the first reused, while it is
// still in the cache.
type pool struct {
	mu                         sync.Mutex
	free                       [classCount]*block
	inUse, pooled, peak, limit int64
	buffers                    slab.Slab[buffer]
	closed                     bool
}

func sizeClass(size int) (class int, rounded uint64) {
	last := uint64(max(size, minBlock) - 1)
	shift := bits.Len64(last) - 3
	return 4*shift + int(last>>shift&3), (last>>shift + 1) << shift
}

// get returns a new buffer with only its block set.
func (p *pool) get(size int) (*buffer, error) {
	class, rounded := sizeClass(size)
	b, err := p.reserve(class, rounded)
	if err == nil && b.block == nil {
		b.block = &block{memory: memory.New(int(rounded))}
	}
	return b, err
}

// adopt is get for memory that is filled already.
func (p *pool) adopt(data []byte) (*buffer, error) {
	if len(data) >= minShared {
		p.mu.Lock()
		p.drop() // it stands in for what the pool would have given
		p.mu.Unlock()
	}
	b, err := p.reserve(sizeClass(len(data)))
	if err != nil {
		return nil, err
	}
	b.block = &block{memory: data, adopted: true}
	return b, nil
}

// reserve counts a block as in use, and takes it from the free list if it can.
func (p *pool) reserve(class int, size uint64) (*buffer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if size > uint64(max(p.limit-p.inUse, 0)) {
		return nil, tensor.Errorf(tensor.ResourceExhausted,
			"cannot allocate %d bytes with %d in use and a limit of %d; use smaller batches, release handles, or raise cpu.WithMemoryLimit",
			size, p.inUse, p.limit)
	}
	p.inUse += int64(size)
	p.peak = max(p.peak, p.inUse)
	b := &p.buffers.Take(1)[0]
	if b.block = p.free[class]; b.block != nil {
		p.free[class], b.block.next = b.block.next, nil
		p.pooled -= int64(size)
	} else if p.inUse+p.pooled > min(p.limit, max(2*p.peak, minRetained)) {
		p.drop() // the sizes in demand have changed
	}
	return b, nil
}

func (p *pool) put(b *block) {
	class, size := sizeClass(len(b.memory))
	p.mu.Lock()
	defer p.mu.Unlock()
	p.inUse -= int64(size)
	if !p.closed && !b.adopted {
		p.free[class], b.next = b, p.free[class]
		p.pooled += int64(size)
	}
}

func (p *pool) drop() {
	clear(p.free[:])
	p.pooled = 0
}

func (p *pool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.drop()
}

func (p *pool) stats() MemoryStats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return MemoryStats{p.inUse, p.pooled, p.limit}
}
