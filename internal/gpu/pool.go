package gpu

import (
	"errors"
	"math/bits"
	"sync"

	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/tensor"
)

const (
	minBlock = 512

	// A pool may hold so many times the most that has been in use, or minRetained. It is generous, since giving memory back to
	// a driver waits for the GPU.
	retention   = 3
	minRetained = 256 << 20

	maxConstants = 1 << 13
)

// A pool holds a device to its limit, and keeps what is released for the next use of about that size. Memory of 0 stands
// for that of an empty array.
type pool struct {
	// These never change.
	driver         backend.Driver
	limit, largest int64

	mu        sync.Mutex // guards the rest
	blocks    map[backend.Memory]*block
	idle      map[int64][]backend.Memory // by size
	constants map[any]backend.Memory     // each holds a reference, but gives way to any buffer
	watched   map[any]bool               // the keys that will be forgotten
	inUse     int64
	held      int64 // in use or idle
	peak      int64
}

type block struct {
	size       int64
	references int
}

func (p *pool) init(driver backend.Driver, limit int64) {
	p.driver, p.limit, p.largest = driver, limit, driver.Properties().MaxAllocation
	p.blocks, p.idle, p.constants = map[backend.Memory]*block{}, map[int64][]backend.Memory{}, map[any]backend.Memory{}
	p.watched = map[any]bool{}
}

// rounded returns the next of sixteen sizes for each power of two.
func rounded(size int64) int64 {
	unit := max(int64(1)<<bits.Len64(uint64(size-1))>>5, minBlock)
	return (size + unit - 1) / unit * unit
}

// take returns memory full of rubbish, with one reference.
func (p *pool) take(bytes int) (backend.Memory, error) {
	if bytes == 0 {
		return 0, nil
	}
	if int64(bytes) > p.largest {
		return 0, tensor.Errorf(tensor.ResourceExhausted, "cannot allocate %d bytes, as the GPU allows at most %d at once; use smaller batches", bytes, p.largest)
	}
	size := min(rounded(int64(bytes)), p.largest)
	p.mu.Lock()
	defer p.mu.Unlock()
	if size > p.limit-p.inUse {
		p.dropConstants()
	}
	if size > p.limit-p.inUse {
		return 0, tensor.Errorf(tensor.ResourceExhausted,
			"cannot allocate %d bytes with %d in use and a limit of %d; use smaller batches, release handles, or raise the device's memory limit",
			size, p.inUse, p.limit)
	}
	memory := p.reuse(size)
	if memory == 0 {
		var err error
		memory, err = p.allocate(size)
		if err != nil {
			return 0, err
		}
	}
	b := p.blocks[memory]
	b.references = 1
	p.inUse += b.size
	p.peak = max(p.peak, p.inUse)
	return memory, nil
}

// retain adds a reference.
func (p *pool) retain(memory backend.Memory) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if b := p.blocks[memory]; b != nil {
		b.references++
	}
}

// release gives up a reference. It does not call the driver, and does nothing once the pool is closed.
func (p *pool) release(memory backend.Memory) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unrefer(memory)
}

// find returns a reference to the constant with a key, or 0.
func (p *pool) find(key any) backend.Memory {
	p.mu.Lock()
	defer p.mu.Unlock()
	memory := p.constants[key]
	if memory != 0 {
		p.blocks[memory].references++
	}
	return memory
}

// keep makes memory the constant with a key.
func (p *pool) keep(key any, memory backend.Memory) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.constants) == maxConstants {
		p.dropConstants()
	}
	p.unrefer(p.constants[key])
	p.constants[key] = memory
	p.blocks[memory].references++
}

// watch reports whether a key is new. The caller must then see to it that the key is forgotten.
func (p *pool) watch(key any) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	isNew := !p.watched[key]
	p.watched[key] = true
	return isNew
}

func (p *pool) forget(key any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unrefer(p.constants[key])
	delete(p.constants, key)
	delete(p.watched, key)
}

func (p *pool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for memory := range p.blocks {
		p.driver.Free(memory)
	}
	p.blocks, p.idle, p.constants, p.inUse = nil, nil, nil, 0
}

// The methods below need the mutex.

// reuse returns an idle block that is at most a quarter too large and within the limit, or 0.
func (p *pool) reuse(size int64) backend.Memory {
	for candidate := size; candidate <= min(size+size/4, p.limit-p.inUse); candidate = rounded(candidate + 1) {
		if idle := p.idle[candidate]; len(idle) > 0 {
			p.idle[candidate] = idle[:len(idle)-1]
			return idle[len(idle)-1]
		}
	}
	return 0
}

func (p *pool) allocate(size int64) (backend.Memory, error) {
	if p.held+size > min(max(retention*max(p.peak, p.inUse+size), minRetained), p.limit) {
		p.freeIdle()
	}
	memory, err := p.driver.Allocate(int(size))
	if errors.Is(err, tensor.ResourceExhausted) {
		p.dropConstants()
		p.freeIdle()
		memory, err = p.driver.Allocate(int(size))
	}
	if err != nil {
		return 0, err
	}
	p.blocks[memory] = &block{size: size}
	p.held += size
	return memory, nil
}

func (p *pool) unrefer(memory backend.Memory) {
	b := p.blocks[memory]
	if b == nil {
		return
	}
	b.references--
	if b.references == 0 {
		p.inUse -= b.size
		p.idle[b.size] = append(p.idle[b.size], memory)
	}
}

func (p *pool) dropConstants() {
	for _, memory := range p.constants {
		p.unrefer(memory)
	}
	clear(p.constants)
}

func (p *pool) freeIdle() {
	for size, idle := range p.idle {
		for _, memory := range idle {
			p.driver.Free(memory)
			delete(p.blocks, memory)
			p.held -= size
		}
	}
	clear(p.idle)
}
