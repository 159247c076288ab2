package kernel

import (
	"context"
	"math/bits"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

const (
	// The rows that go through all positions together: enough to fill the tiles of a product, and few enough that their
	// gates stay in the cache.
	leastScanRows = 12
	mostScanRows  = 96

	sharedWeight = 1 << 17 // elements, from which idle cores are worth waiting for at each position
)

// A Scan is a walk along a batch of sequences, with a product by one weight at each position.
type Scan struct {
	Weight  *tensor.Tensor
	Mask    *tensor.Tensor // bools [rows, positions]; a row skips the positions at which it is false
	Reverse bool           // the forward pass starts at the last position
}

// rowWork takes a row's index, that of the position among those of all rows, and the row of a product or its left operand.
type rowWork = func(u *unit, row, at int, data []byte)

// A cell is what a scan does with a row at a position.
type cell struct {
	backward      bool
	reads, writes []sequence // those that it writes are zeros where a row skips
	prefetches    bool       // its work asks for the next row's memory, so the scan need not

	before rowWork // writes the row of the left operand
	after  rowWork // takes the row of the product
}

// A unit computes on vectors that have an element for each hidden feature.
type unit struct {
	dtype tensor.DType
	shift int // turns bytes into elements, sooner than a division
	width int // of a vector, in bytes
	ones  []byte
	spare []byte
	next  int      // the position that is expected
	ahead [][]byte // what is yet to be prefetched of it
	job   cellJob
}

// part returns some consecutive vectors of a row.
func (u *unit) part(row []byte, first, count int) []byte { return row[first*u.width:][:count*u.width] }

// of returns a tensor's row of so many vectors.
func (u *unit) of(t *tensor.Tensor, index, count int) []byte {
	return u.part(t.Bytes(), index*count, count)
}

// gates cuts a row of four vectors.
func (u *unit) gates(row []byte) (a, b, c, d []byte) {
	return u.part(row, 0, 1), u.part(row, 1, 1), u.part(row, 2, 1), u.part(row, 3, 1)
}

// apply runs an elementwise loop. The weight's size, which is their square, keeps the vectors short enough for one call.
func (u *unit) apply(op Op, dst []byte, operands ...[]byte) {
	u.fetch()
	var first [3]*byte
	for i, operand := range operands {
		first[i] = &operand[:len(dst)][0]
	}
	active.loops[op][u.dtype](&dst[0], first[0], first[1], first[2], len(dst)>>u.shift, 0)
}

// run multiplies by the weight's transpose on the way forward, and by the weight on the way back. No row has a bearing on
// another, so blocks of them go to different cores, which need not meet at each position.
func (s Scan) run(ctx context.Context, c cell) error {
	rows := s.Mask.Shape()[0]
	if rows == 0 {
		return nil
	}
	w := takeWorkspace(s.Weight.DType())
	defer w.release()
	right := FactorOf(ViewOf(s.Weight), !c.backward)
	_, k, n := right.sizes()
	right.Packed = w.area(forRight, roundUp(n*w.size, 2*w.tiler().vector)*k)
	if err := Pack(ctx, right.Packed, right); err != nil {
		return err
	}
	cost := s.Mask.Len() * k * n
	threads := min(threadsFor(ctx, cost), cores.Free(ctx), max(rows/leastScanRows, 1)) // each block reads the whole weight
	height := mostScanRows
	if len(right.Packed) <= blockVectors*w.tiler().vector { // it stays in the cache, and small blocks let a core that is early take some
		height = leastScanRows
	}
	blocks := roundUp(ceilDiv(rows, height), threads)
	return inSoManyParts(ctx, w.dtype, rows, cost, blocks, func(w *workspace, _, start, stop int) {
		s.runBlock(ctx, w, c, right, start, stop)
	})
}

// runBlock takes some rows through all positions. A product has only those that are live there.
func (s Scan) runBlock(ctx context.Context, w *workspace, c cell, right Factor, start, stop int) {
	_, k, n := right.sizes()
	u := &unit{dtype: w.dtype, shift: bits.TrailingZeros(uint(w.size)), width: s.Weight.Shape()[1] * w.size}
	u.ones, u.spare = w.area(forBias, u.width), w.area(forCarried, u.width)
	Fill(u.ones, Element(w.dtype, 1))
	factors := matrix{data: w.area(forLeft, (stop-start)*spread(k*w.size)), stride: spread(k*w.size) / w.size}
	products := matrix{data: w.area(forPartials, (stop-start)*spread(n*w.size)), stride: spread(n*w.size) / w.size}
	length, live := s.Mask.Shape()[1], make([]int, 0, stop-start)
	for i := 0; i < length && ctx.Err() == nil; i++ {
		position := i
		if s.Reverse != c.backward {
			position = length - 1 - i
		}
		live = live[:0]
		for row := start; row < stop; row++ {
			at := row*length + position
			if s.Mask.Bytes()[at] == 0 {
				c.skip(at)
				continue
			}
			if c.backward && row+1 < stop {
				u.expect(&c, at+length)
			}
			c.before(u, row, at, factors.from(len(live), 0, w.size)[:k*w.size])
			live = append(live, row)
		}
		if len(live) == 0 {
			continue
		}
		mul := w.multiply(ctx, right.matrix(), n, k, strip{factors, products, len(live)})
		mul.packed = right.Packed
		mul.runInPart(w.ways > 1 && k*n >= sharedWeight)
		for place, row := range live {
			if !c.backward && place+1 < len(live) {
				u.expect(&c, live[place+1]*length+position)
			}
			c.after(u, row, row*length+position, products.from(place, 0, w.size)[:n*w.size])
		}
	}
}

func (c cell) skip(at int) {
	for _, t := range c.writes {
		clear(t.at(at))
	}
}

// A sequence is a tensor of shape [rows, positions, features].
type sequence struct {
	data []byte
	size int // of a position
}

func sequences(tensors ...*tensor.Tensor) (all []sequence) {
	for _, t := range tensors {
		all = append(all, sequence{t.Bytes(), t.Shape()[2] * t.DType().Size()})
	}
	return all
}

func (s sequence) at(position int) []byte { return s.data[position*s.size:][:s.size] }

// expect has the unit fetch a position while it computes. The rows lie too far apart for the hardware to foresee them.
func (u *unit) expect(c *cell, at int) {
	u.next, u.ahead = at, u.ahead[:0]
	if c.prefetches {
		return
	}
	for _, t := range c.writes {
		u.ahead = append(u.ahead, t.at(at))
	}
	for _, t := range c.reads {
		u.ahead = append(u.ahead, t.at(at))
	}
}

// fetch asks for about as much as arrives during a loop over one vector. More would stall the loop.
func (u *unit) fetch() {
	const line = 64
	for left := 2 * u.width; left > 0 && len(u.ahead) > 0 && active.prefetch != nil; {
		next := &u.ahead[len(u.ahead)-1]
		count := min(left, len(*next))
		active.prefetch(&(*next)[0], ceilDiv(count, line))
		*next, left = (*next)[count:], left-count
		if len(*next) == 0 {
			u.ahead = u.ahead[:len(u.ahead)-1]
		}
	}
}
