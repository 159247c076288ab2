package kernel

import (
	"context"
	"math/bits"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// Coalesce adds up the rows that have the same int64 index, in the place of the first of them and in the order of [ScatterAdd].
// The other places get zeros, and -1 in distinct. The rows are those of the parts, one after another.
func Coalesce(ctx context.Context, sums, distinct, indices *tensor.Tensor, parts []*tensor.Tensor) error {
	w := takeWorkspace(sums.DType())
	defer w.release()
	ids := elements[int64](indices)
	c := coalescing{sums: sums.Bytes(), size: len(sums.Bytes()) / max(len(ids), 1), next: cast[int](w.area(forRight, 8*len(ids)))}
	for _, part := range parts {
		c.starts, c.parts = append(c.starts, c.count), append(c.parts, part.Bytes())
		c.count += part.Shape()[0]
	}
	firsts := elements[int64](distinct)
	c.link(ctx, w, ids, firsts)
	if c.size == 0 || ctx.Err() != nil {
		return ctx.Err()
	}
	return inParts(ctx, w.dtype, len(ids), sums.Len()*elementCost, func(own *workspace, _, start, stop int) {
		for ; start < stop && ctx.Err() == nil; start += sequentialRows {
			c.fill(ctx, own, start, min(start+sequentialRows, stop))
		}
	})
}

// A coalescing has the places of each index in a list.
type coalescing struct {
	sums   []byte
	parts  [][]byte
	starts []int // the first place of each part
	count  int
	size   int   // of a row, in bytes
	next   []int // by place: the next with its index, or count; complemented unless it is the first
}

// link goes backward, so that a place finds the one after it in the hash table.
func (c *coalescing) link(ctx context.Context, w *workspace, ids, firsts []int64) {
	const golden = 0x9e3779b97f4a7c15 // 2⁶⁴ over the golden ratio
	// The table is open, and at most half full. Each entry is a place plus one, or 0.
	width := bits.Len(uint(2 * len(ids)))
	table := cast[int](w.area(forLeft, 8<<width))
	clear(table)
	for place, id := range slices.Backward(ids) {
		if place%maxRun == 0 && ctx.Err() != nil {
			return
		}
		entry := int(uint64(id) * golden >> (64 - width))
		for table[entry] != 0 && ids[table[entry]-1] != id {
			entry = (entry + 1) & (len(table) - 1)
		}
		c.next[place], firsts[place] = c.count, id
		if later := table[entry] - 1; later >= 0 {
			c.next[place], c.next[later], firsts[later] = later, ^c.next[later], -1
		}
		table[entry] = place + 1
	}
}

// rowsFrom returns those of one part, from a place on.
func (c *coalescing) rowsFrom(place int) []byte {
	after, _ := slices.BinarySearch(c.starts, place+1)
	return c.parts[after-1][(place-c.starts[after-1])*c.size:]
}

func (c *coalescing) row(place int) []byte { return c.rowsFrom(place)[:c.size] }

// fill sets some places. It first takes each index for unique, as most are.
func (c *coalescing) fill(ctx context.Context, w *workspace, start, stop int) {
	w.scalars[0] = 0 // which a scatter starts from, and which takes away the sign of another zero
	for place := start; place < stop; {
		rows := c.rowsFrom(place)
		rows = rows[:min(len(rows), (stop-place)*c.size)]
		Combine(Add, w.dtype, c.sums[place*c.size:][:len(rows)], rows, cast[byte](w.scalars[:1])[:w.size])
		place += len(rows) / c.size
	}
	for place := start; place < stop; place++ {
		if next := c.next[place]; next != c.count {
			total := c.sums[place*c.size:][:c.size]
			clear(total)
			if next >= 0 {
				c.sum(ctx, w, total, place)
			}
		}
	}
}

// sum adds the rows of the index that is first in a place.
func (c *coalescing) sum(ctx context.Context, w *workspace, total []byte, first int) {
	round := cast[int](w.area(forCarried, 8*min(c.count, roundIndices)))
	for place := first; place < c.count && ctx.Err() == nil; {
		end := min((place/roundIndices+1)*roundIndices, c.count)
		for round = round[:0]; place < end; place = max(c.next[place], ^c.next[place]) {
			round = append(round, place)
		}
		c.addRound(ctx, w, total, round)
	}
}

func (c *coalescing) addRound(ctx context.Context, w *workspace, total []byte, places []int) {
	if len(places) <= MostPicks(c.count) {
		for _, place := range places {
			Combine(Add, w.dtype, total, total, c.row(place))
		}
		return
	}
	sum := w.area(forLeft, c.size)
	w.sumRows(ctx, sum, len(places), func(_ []byte, i int) []byte { return c.row(places[i]) })
	Combine(Add, w.dtype, total, total, sum)
}
