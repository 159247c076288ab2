package cpu

import (
	"fmt"
	"iter"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/tensor"
)

// An account holds a device to its limit. It pays for the blocks of the device's own pool, and for an equal part of each
// block of the pools that the device shares with others.
type account struct {
	limit int64
	inUse atomic.Int64

	mu    sync.Mutex // guards pools; taken before a pool's
	pools []*pool    // its own, and then the shared ones; replaced, never changed
}

// charge never counts what it refuses, not even for a moment, since that would fail other steps too.
func (a *account) charge(size int64) error {
	for {
		inUse := a.inUse.Load()
		if size > max(min(a.limit-inUse, math.MaxInt), 0) {
			return errPastTheLimit(uint64(size), inUse, a.limit)
		}
		if a.inUse.CompareAndSwap(inUse, inUse+size) {
			return nil
		}
	}
}

func errPastTheLimit(size uint64, inUse, limit int64) error {
	return tensor.Errorf(tensor.ResourceExhausted,
		"cannot allocate %d bytes with %d in use and a limit of %d; use smaller batches, release handles, or raise cpu.WithMemoryLimit",
		size, inUse, limit)
}

// partOf returns what one of some payers pays of a size. The parts add up to it.
func partOf(size int64, payer, payers int) int64 {
	part := size / int64(payers)
	if int64(payer) < size%int64(payers) {
		part++
	}
	return part
}

// A split says who pays for a block. It has the bytes that each payer alone needs, or is nil. They pay the rest equally.
type split []int64

// parts yields what each of some payers pays of a size.
func (s split) parts(size int64, payers int) iter.Seq2[int, int64] {
	return func(yield func(int, int64) bool) {
		for _, own := range s {
			size -= own
		}
		for i := range payers {
			part := partOf(size, i, payers)
			if s != nil {
				part += s[i]
			}
			if !yield(i, part) {
				return
			}
		}
	}
}

// charge has each of the pool's payers pay its part, or none.
func (p *pool) charge(size uint64, s split) error {
	if first := p.payers[0]; size > math.MaxInt64/2 {
		return errPastTheLimit(size, first.inUse.Load(), first.limit)
	}
	for i, part := range s.parts(int64(size), len(p.payers)) {
		payer := p.payers[i]
		err := payer.charge(part)
		if err != nil {
			payer.dropPacked() // or wait for whoever is dropping them
			err = payer.charge(part)
		}
		if err == nil {
			continue
		}
		p.refund(int64(size), s, i)
		if len(p.payers) > 1 {
			err = &driver.MemberError{Member: i, Err: fmt.Errorf("for its part of %d bytes that %d devices share, the device %w", size, len(p.payers), err)}
		}
		return err
	}
	return nil
}

// refund gives the first payers their parts back.
func (p *pool) refund(size int64, s split, payers int) {
	for i, part := range s.parts(size, len(p.payers)) {
		if i < payers {
			p.payers[i].inUse.Add(-part)
		}
	}
}

// sharing is held while accounts look for a pool to share, and join it. It is taken before any other mutex.
var sharing sync.Mutex

// sharedPool returns the pool that exactly these accounts share.
func sharedPool(payers []*account) *pool {
	sharing.Lock()
	defer sharing.Unlock()
	known := payers[0].allPools()
	if i := slices.IndexFunc(known, func(p *pool) bool { return slices.Equal(p.payers, payers) }); i >= 0 {
		return known[i]
	}
	p := &pool{payers: payers}
	for _, payer := range payers {
		p.limit += min(max(payer.limit, 0), math.MaxInt64/int64(len(payers)))
		payer.join(p)
	}
	return p
}

func (a *account) join(p *pool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !slices.Contains(a.pools, p) { // a device may be listed twice
		a.pools = append(slices.DeleteFunc(slices.Clone(a.pools), (*pool).isSpent), p)
	}
}

func (a *account) allPools() []*pool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.pools
}

// dropPacked gives up the packed copies that the account pays for.
func (a *account) dropPacked() {
	for _, p := range a.allPools() {
		p.packed.dropAll()
	}
}

// share returns the account's part of some bytes of each of its pools.
func (a *account) share(bytesOf func(*pool) int64) (bytes int64) {
	for _, p := range a.allPools() {
		whole := bytesOf(p)
		for i, payer := range p.payers {
			if payer == a {
				bytes += partOf(whole, i, len(p.payers))
			}
		}
	}
	return bytes
}

func (a *account) idle() int64 { return a.share((*pool).idleBytes) }

func (a *account) stats() MemoryStats {
	packed := a.share(func(p *pool) int64 { return p.packed.bytes.Load() })
	return MemoryStats{max(a.inUse.Load()-packed, 0), a.idle() + packed, a.limit}
}

// balance keeps what is idle within the limit too, once a pool has grown. A pool by itself sees to that already.
func (a *account) balance(grown *pool) {
	pools := a.allPools()
	if len(pools) == 1 {
		return
	}
	for _, p := range append(slices.DeleteFunc(slices.Clone(pools), func(p *pool) bool { return p == grown }), grown) {
		if excess := a.inUse.Load() + a.idle() - a.limit; excess > 0 {
			p.shed(excess * int64(len(p.payers)))
		}
	}
}
