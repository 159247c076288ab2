package memory

import (
	"iter"
	"math/bits"
)

// An Extent is a run of bytes in one of a [Heap]'s mappings. Extents tile a mapping, and no two neighbours are both
// dirty or both clean.
type Extent struct {
	mapping       []byte
	start, size   int
	state         state
	before, after *Extent // in the mapping
	prev, next    *Extent // in the bin, unless it is in use
}

type state uint8

const (
	dirty state = iota // free, with memory behind it
	clean              // free, and only addresses: whole pages that the system has back, or never gave
	inUse
)

// Bytes returns the extent's memory.
func (e *Extent) Bytes() []byte { return e.mapping[e.start:][:e.size:e.size] }

// split leaves e its first size bytes, and returns the rest. Neither may be in a bin.
func (e *Extent) split(size int) *Extent {
	rest := &Extent{mapping: e.mapping, start: e.start + size, size: e.size - size, state: e.state, before: e, after: e.after}
	if e.after != nil {
		e.after.before = rest
	}
	e.size, e.after = size, rest
	return rest
}

// absorb joins the following extent to e. Neither may be in a bin.
func (e *Extent) absorb() {
	e.size += e.after.size
	e.after = e.after.after
	if e.after != nil {
		e.after.before = e
	}
}

// wholePages returns the bounds of the pages that e shares with no other extent. It has none unless start < stop.
func (e *Extent) wholePages() (start, stop int) {
	return roundUp(e.start, pageSize), (e.start + e.size) / pageSize * pageSize
}

// bins sort free extents by size, four bins to each power of two. Those with a whole page are filed at twice their size.
// The others are all under two pages, so the bins from that size on hold exactly what the system can have back.
type bins struct {
	heads [4 * bits.UintSize]*Extent
	bytes int
}

func binOf(size int) int {
	shift := bits.Len(uint(size)) - 3
	return 4*shift + size>>shift&3
}

func (e *Extent) bin() int {
	if start, stop := e.wholePages(); start < stop {
		return binOf(2 * e.size)
	}
	return binOf(e.size)
}

func (b *bins) add(e *Extent) {
	head := &b.heads[e.bin()]
	e.prev, e.next = nil, *head
	if e.next != nil {
		e.next.prev = e
	}
	*head = e
	b.bytes += e.size
}

func (b *bins) remove(e *Extent) {
	if e.prev != nil {
		e.prev.next = e.next
	} else {
		b.heads[e.bin()] = e.next
	}
	if e.next != nil {
		e.next.prev = e.prev
	}
	e.prev, e.next = nil, nil
	b.bytes -= e.size
}

// maxProbes bounds a search, so that its time does not grow with the number of extents.
const maxProbes = 16

// fit returns about the smallest extent of at least the size, or nil.
func (b *bins) fit(size int) (best *Extent) {
	first := binOf(size)
	if size >= 2*pageSize {
		first = binOf(2 * size)
	}
	for _, e := range b.heads[first:] {
		for probes := 0; e != nil && probes < maxProbes; probes++ {
			if e.size >= size && (best == nil || e.size < best.size) {
				best = e
			}
			e = e.next
		}
		if best != nil {
			break
		}
	}
	return best
}

// largest yields a few of the largest extents.
func (b *bins) largest() iter.Seq[*Extent] {
	return func(yield func(*Extent) bool) {
		probes := 0
		for bin := len(b.heads) - 1; bin >= 0; bin-- {
			for e := b.heads[bin]; e != nil; e = e.next {
				probes++
				if probes > maxProbes || !yield(e) {
					return
				}
			}
		}
	}
}
