package cpu

import (
	"math/bits"
	"runtime/debug"
	"sync"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

const (
	minBlock   = memory.Alignment // a cache line, so that replicas never share one
	classCount = 16 * 54

	// A pool's first small blocks are on Go's heap, so that a device that is little used maps nothing.
	maxGoBlock = 16 << 10
	maxGoBytes = 1 << 20

	// minRetained is what a pool may hold however little has been in use.
	minRetained = 16 << 20
	// Beyond the most that has been in use, a pool grows by one part in so many before it empties its free lists into
	// the heap, and before it returns memory to the system.
	flushSlack = 16
	trimSlack  = 4
)

// A pool keeps freed blocks in lists, of sixteen sizes for each power of two. The last freed is the first reused, while
// it is still in the cache. When the sizes in demand change, the lists go back to the heap, which joins and splits them.
//
// The heap is unmapped once the pool is unreachable, so whoever touches a block's memory must hold on to the block.
type pool struct {
	// These never change.
	payers []*account // of one device, or of those that share it
	limit  int64      // the most that they can pay for

	packed packedCopies

	mu     sync.Mutex // guards the rest; taken before the heap's
	free   [classCount]*block
	heap   *memory.Heap // nil until it is needed
	closed bool

	inUse, peak int64
	listed      int64 // in the free lists
	fromGo      int64 // ever taken from Go's heap
	garbage     int64 // adopted from Go's heap and given up, since the last collection that the pool asked for
}

func sizeClass(size int) (class int, rounded uint64) {
	last := uint64(max(size, 1) - 1)
	shift := max(bits.Len64(last)-5, 6)
	return 16*(shift-6) + int(last>>shift), (last>>shift + 1) << shift
}

func (p *pool) get(size int, s split) (*block, error) {
	class, rounded := sizeClass(size)
	if err := p.charge(rounded, s); err != nil {
		return nil, err
	}
	if b := p.getListed(class, int64(rounded)); b != nil {
		b.split = s
		return b, nil
	}
	b, err := p.getNew(int64(rounded))
	if err != nil {
		p.refund(int64(rounded), s, len(p.payers))
		return nil, err
	}
	b.split = s
	p.balance()
	return b, nil
}

func (p *pool) getListed(class int, size int64) *block {
	p.mu.Lock()
	defer p.mu.Unlock()
	b := p.free[class]
	if b == nil {
		return nil
	}
	p.free[class], b.next = b.next, nil
	p.listed -= size
	return p.lend(b, size)
}

// getNew is get for a size that no free list has.
func (p *pool) getNew(size int64) (*block, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	crowded := p.inUse+p.idle()+size > p.allowance(size, flushSlack)
	if !crowded && size <= maxGoBlock && p.fromGo+size <= maxGoBytes {
		p.fromGo += size
		return p.lend(&block{memory: memory.New(int(size))}, size), nil
	}
	if p.heap == nil {
		p.heap = memory.NewHeap(p, p.limit, (*pool).giveWay)
	}
	extent := p.heap.Reuse(int(size))
	if extent == nil {
		if crowded {
			p.flush()
		}
		p.collectGarbage()
		var err error
		extent, err = p.heap.Take(int(size))
		if err != nil && p.listed > 0 {
			p.flush()
			extent, err = p.heap.Take(int(size))
		}
		if err != nil {
			return nil, tensor.Errorf(tensor.ResourceExhausted, "with %d bytes in use, the device %w", p.inUse, err)
		}
	}
	b := p.lend(&block{memory: extent.Bytes(), extent: extent}, size)
	p.shrink(p.allowance(0, trimSlack)) // before the new pages are touched
	return b, nil
}

// balance is for when the pool has grown.
func (p *pool) balance() {
	for _, payer := range p.payers {
		payer.balance(p)
	}
}

// adopt is get for memory that is filled already.
func (p *pool) adopt(data []byte) (*block, error) {
	_, rounded := sizeClass(len(data))
	if err := p.charge(rounded, nil); err != nil {
		return nil, err
	}
	defer p.balance()
	p.mu.Lock()
	defer p.mu.Unlock()
	b := p.lend(&block{memory: data, adopted: true}, int64(rounded))
	if len(data) >= memory.WorthSharing {
		p.shrink(0) // it stands in for what the pool would have given
	} else {
		p.shrink(p.allowance(0, trimSlack))
	}
	return b, nil
}

func (p *pool) put(b *block) {
	class, size := sizeClass(len(b.memory))
	p.refund(int64(size), b.split, len(p.payers))
	p.mu.Lock()
	defer p.mu.Unlock()
	p.inUse -= int64(size)
	if b.adopted {
		if !b.loan.Foreign() {
			p.garbage += int64(size)
		}
		return
	}
	p.free[class], b.next = b, p.free[class]
	p.listed += int64(size)
	if p.closed {
		p.shrink(0)
	}
}

// giveWay returns idle memory that would take the process well past the limit, together with so many other bytes, such as
// a kernel's scratch.
func (p *pool) giveWay(size int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if int64(size) > p.limit/8 {
		p.shrink(max(p.limit-int64(size), 0))
	}
}

// close returns all memory that is idle, or becomes so. Buffers that are still held keep theirs.
func (p *pool) close() {
	p.packed.dropAll()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.shrink(0)
	if p.heap != nil {
		memory.ShedScratch()
	}
}

// shed returns so many bytes of idle memory to the system, or all.
func (p *pool) shed(bytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.shrink(p.inUse + p.idle() - bytes)
}

func (p *pool) idleBytes() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.idle()
}

// isSpent reports whether the pool will never hold memory again.
func (p *pool) isSpent() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.closed && p.inUse == 0
}

// The methods below need the mutex.

// lend counts a block as in use, by one buffer.
func (p *pool) lend(b *block, size int64) *block {
	p.inUse += size
	p.peak = max(p.peak, p.inUse)
	b.pool = p
	b.references.Store(1)
	return b
}

// allowance returns how much the pool may hold once more bytes are in use.
func (p *pool) allowance(more, slack int64) int64 {
	peak := max(p.peak, p.inUse+more)
	return min(max(peak+min(peak/slack, p.limit-peak), minRetained), p.limit)
}

func (p *pool) idle() int64 {
	if p.heap == nil {
		return p.listed
	}
	return p.listed + int64(p.heap.Spare())
}

// flush empties the free lists into the heap.
func (p *pool) flush() {
	for class := 0; p.listed > 0; class++ {
		for b := p.free[class]; b != nil; b = b.next {
			p.listed -= int64(len(b.memory))
			if b.extent != nil {
				p.heap.Free(b.extent)
			}
		}
		p.free[class] = nil
	}
}

// shrink returns idle memory to the system, until the pool holds no more than the bound or only what is in use.
func (p *pool) shrink(bound int64) {
	if p.inUse+p.idle() <= bound {
		return
	}
	p.flush()
	if p.heap != nil {
		p.heap.Trim(int(max(bound-p.inUse, 0)))
	}
}

// collectGarbage has Go return what the pool adopted and gave up, such as the weights that training began with, before
// the heap grows to replace it. A step that makes little garbage would not bring a collection about for long.
func (p *pool) collectGarbage() {
	if p.garbage > max(p.peak/8, minRetained) {
		p.garbage = 0
		debug.FreeOSMemory()
	}
}
