package function

import (
	"context"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

const (
	// patience is how often a signature must miss to get a place, when there are more than the cache holds. A trace costs
	// several eager calls, so making one at each miss would be slower than having no cache.
	patience = 16
	// few traces are made, and few evicted, without waiting to see whether that pays.
	few = 4
	// rememberedMisses bounds the signatures that wait for a place.
	rememberedMisses = 1024
	// spareBytes is how much the constants of all traces may take beyond those of the largest, before the cache is full.
	spareBytes = 64 << 20
)

// A cache holds a function's traces.
type cache struct {
	capacity int
	wary     bool // beyond a few, it traces no signature at first sight

	mu        sync.Mutex // guards the rest, and each entry's used
	clock     uint64     // counts the calls of find
	evictions int
	entries   *simplelru.LRU[signature, *entry]
	misses    *simplelru.LRU[signature, streak]
	known     footprints
}

// An entry is a trace that somebody has begun.
type entry struct {
	done  chan struct{}
	step  context.Context // of whoever began it
	trace *trace          // set before done is closed; nil if they failed
	used  uint64          // by the cache's clock
}

// A streak counts a signature's misses from some time on.
type streak struct {
	since   uint64
	misses  int
	demands uint64 // the calls of Recheck before the last miss
}

func newCache(capacity int, wary bool) *cache {
	entries, err := simplelru.NewLRU[signature, *entry](capacity, nil)
	if err != nil {
		return nil
	}
	misses, _ := simplelru.NewLRU[signature, streak](rememberedMisses, nil) // it fails only for a bad size
	return &cache{capacity: capacity, wary: wary, entries: entries, misses: misses}
}

func (e *entry) isDone() bool {
	select {
	case <-e.done:
		return true
	default:
		return false
	}
}

// find returns the key's entry, or nil if it has no place. The caller must fill a new one, and gets the traces that
// made room for it.
func (c *cache) find(step context.Context, key signature, args []ops.Handle, demands uint64) (e *entry, isNew bool, evicted []*trace) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.clock++
	if e, ok := c.entries.Get(key); ok {
		e.used = c.clock
		return e, false, nil
	}
	if !c.known.heavy(argumentBytes(args)) && !c.admits(key, demands) {
		return nil, false, nil
	}
	for c.full() {
		c.evictions++
		if _, oldest, _ := c.entries.RemoveOldest(); oldest.isDone() && oldest.trace != nil {
			evicted = append(evicted, oldest.trace)
		}
	}
	e = &entry{done: make(chan struct{}), step: step, used: c.clock}
	c.entries.Add(key, e)
	c.misses.Remove(key)
	return e, true, evicted
}

func (c *cache) learn(f footprint) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.known.add(f)
}

// admits counts a miss, and reports whether the key has earned a place. It needs the mutex.
func (c *cache) admits(key signature, demands uint64) bool {
	full := c.full()
	if full && c.evictions < few || !full && (!c.wary || c.entries.Len() < few) {
		return true
	}
	s, seen := c.misses.Get(key)
	if seen && !full && c.entries.Len()+c.misses.Len() <= c.capacity {
		return true
	}
	if _, oldest, _ := c.entries.GetOldest(); full && s.since < oldest.used {
		s = streak{since: c.clock, demands: s.demands} // that trace is in use too
	}
	if s.demands == demands { // or else a trace would have been rechecked, and have saved nothing
		s.misses++
	}
	s.demands = demands
	c.misses.Add(key, s)
	return s.misses >= patience
}

// full needs the mutex.
func (c *cache) full() bool {
	if c.entries.Len() >= c.capacity {
		return true
	}
	total, largest := 0, 0
	lastOwner := map[*tensor.Tensor]*trace{}
	for _, t := range c.finished() {
		own := 0
		for _, constant := range t.constants {
			if lastOwner[constant] == nil {
				total += len(constant.Bytes())
			}
			if lastOwner[constant] != t {
				own += len(constant.Bytes())
			}
			lastOwner[constant] = t
		}
		largest = max(largest, own)
	}
	return total-largest >= spareBytes
}

// finished needs the mutex.
func (c *cache) finished() (traces []*trace) {
	for _, e := range c.entries.Values() {
		if e.isDone() && e.trace != nil {
			traces = append(traces, e.trace)
		}
	}
	return traces
}

func (c *cache) traces() []*trace {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.finished()
}

// remove reports whether e was still the key's entry.
func (c *cache) remove(key signature, e *entry) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	current, _ := c.entries.Peek(key)
	return current == e && c.entries.Remove(key)
}
