package kernel

import (
	"context"
	"math"
	"math/bits"
	"slices"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// laneCount is the width of the rows into which narrower ones are joined, and from which they are folded back.
const laneCount = 512

// Reduce combines the elements of x over the marked axes with Add, Mul, Maximum or Minimum. Nothing at all
// combines to the op's identity.
func Reduce(ctx context.Context, op Op, out, x *tensor.Tensor, reduced []bool) error {
	if x.Len() == 0 {
		identity := map[Op]float64{Add: 0, Mul: 1, Maximum: math.Inf(-1), Minimum: math.Inf(1)}[op]
		Fill(out.Bytes(), Element(out.DType(), identity))
		return nil
	}
	w := takeWorkspace(x.DType())
	defer w.release()
	shape, data, spare, next := x.Shape(), x.Bytes(), forLeft, forRight
	for run := nextRun(shape, reduced); run.count > 0; run = nextRun(shape, reduced) {
		outer, length := shape[:run.first].Len(), shape[run.first:][:run.count].Len()
		for axis := range run.count {
			shape[run.first+axis] = 1
		}
		result := out.Bytes()
		if len(data)/length > len(result) {
			result = w.area(spare, len(data)/length)
			spare, next = next, spare
		}
		width := len(result) / outer
		err := inParts(ctx, w.dtype, outer, len(data)/w.size*elementCost, func(own *workspace, _, start, stop int) {
			r := reducer{ctx: ctx, op: op, workspace: own}
			if width == w.size && length <= shortReduction && stop-start >= length {
				r.reduceShortRows(result[start*width:stop*width], data[start*width*length:], length)
				return
			}
			for i := start; i < stop && ctx.Err() == nil; i++ {
				r.data = data[i*width*length:]
				r.reduce(result[i*width:][:width], width*length)
			}
		})
		if err != nil {
			return err
		}
		data = result
	}
	copy(out.Bytes(), data)
	return ctx.Err()
}

// nextRun returns the neighbouring axes to reduce next, or none. Outer ones are faster, but short ones wait for longer
// ones, since they would leave a partial result that is nearly as large as the operand.
func nextRun(shape tensor.Shape, reduced []bool) (next interval) {
	const longEnough = 8
	best := 1
	for axis := 0; axis < len(shape); axis++ {
		first, length := axis, 1
		for ; axis < len(shape) && (reduced[axis] || shape[axis] == 1); axis++ {
			length *= shape[axis]
		}
		if min(length, longEnough) > best {
			next, best = interval{first, axis - first}, min(length, longEnough)
		}
	}
	return next
}

// Fold is [Reduce] over all elements of the last link's result, which is a temporary. The chain has no period.
func (c *Chain) Fold(ctx context.Context, op Op, result []byte, arrays [][]byte) error {
	cost := c.Length * len(c.Links) * elementCost
	return inParts(ctx, c.Links[len(c.Links)-1].Result.DType, 1, cost, func(w *workspace, _, _, _ int) {
		r := reducer{ctx: ctx, op: op, workspace: w, chain: c, arrays: arrays}
		r.reduce(result, c.Length*w.size)
	})
}

type reducer struct {
	ctx context.Context
	op  Op
	*workspace

	// The elements lie in data, or else a chain computes them.
	data   []byte
	chain  *Chain
	arrays [][]byte
}

// rows are some of a reducer's, which lie stride bytes apart from start on.
type rows struct{ start, stride, count int }

func (s rows) halves() (first, second rows) {
	middle := s.count / 2
	return rows{s.start, s.stride, middle}, rows{s.start + middle*s.stride, s.stride, s.count - middle}
}

// each visits the rows in order. A chain's must follow one another, and divide a stretch.
func (r *reducer) each(src rows, width int, visit func(row []byte)) {
	if r.chain == nil {
		for i := range src.count {
			visit(r.data[src.start+i*src.stride:][:width])
		}
		return
	}
	r.chain.runSpan(r.arrays, MaxPeriod, src.start/r.size, (src.start+src.count*width)/r.size, func(stretch []byte) {
		for row := range slices.Chunk(stretch, width) {
			visit(row)
		}
	})
}

// reduce combines so many bytes of rows, each as wide as dst.
func (r *reducer) reduce(dst []byte, bytes int) {
	width := min(max(laneCount*r.size/len(dst), 1)*len(dst), bytes)
	joined := rows{0, width, bytes / width}
	if width == len(dst) {
		r.shareRows(dst, joined)
		return
	}
	lanes := r.area(forEdge, width)
	r.shareRows(lanes, joined)
	if rest := bytes % width; rest > 0 {
		r.each(rows{bytes - rest, rest, 1}, rest, func(row []byte) { r.into(lanes, row) })
	}
	r.foldLanes(dst, lanes)
}

// shortReduction is the longest row that costs less to turn than its calls would.
const shortReduction = 128

// reduceShortRows combines each row of data into an element of dst, in the order that reduce would. It turns a block of rows,
// so that one call takes a step for all of them.
func (r *reducer) reduceShortRows(dst, data []byte, length int) {
	const blockBytes = 16 << 10
	for block := range slices.Chunk(dst, blockBytes/roundUp(length, 16)/r.size*r.size) {
		if r.ctx.Err() != nil {
			return
		}
		rows, lanes := len(block)/r.size, r.area(forEdge, len(block)*length)
		transpose(r.size, lanes, rows, data, length, rows, length)
		r.foldLanes(block, lanes)
		data = data[len(lanes):]
	}
}

// foldLanes combines rows as wide as dst by halves, and overwrites them.
func (r *reducer) foldLanes(dst, lanes []byte) {
	for half := len(lanes); half > len(dst); {
		whole := half
		half = (whole/len(dst) + 1) / 2 * len(dst)
		r.into(lanes, lanes[half:whole])
	}
	copy(dst, lanes)
}

// shareRows is combineRows in as many ways as the workspace may. It cuts between the tree's branches, or between columns.
func (r *reducer) shareRows(dst []byte, src rows) {
	const leastColumns = 1024 // bytes
	byColumns := r.chain == nil && len(dst) >= 2*leastColumns && (src.count <= sequentialRows || len(dst) > laneCount*r.size)
	if r.ways < 2 || src.count <= sequentialRows && !byColumns {
		r.combineRows(dst, src, r.area(forPartials, bits.Len(uint(src.count/sequentialRows))*len(dst)))
		return
	}
	var dsts [2][]byte
	var srcs [2]rows
	if byColumns {
		middle := len(dst) / 2 &^ 63
		dsts, srcs = [2][]byte{dst[:middle], dst[middle:]}, [2]rows{src, {src.start + middle, src.stride, src.count}}
	} else {
		dsts = [2][]byte{dst, r.area(forSums, len(dst))}
		srcs[0], srcs[1] = src.halves()
	}
	shared := *r
	cores.Share(r.ctx, 2, func(half int) {
		own := shared
		own.workspace = takeWorkspace(shared.dtype)
		defer own.release()
		own.ways = shared.ways / 2
		own.shareRows(dsts[half], srcs[half])
	})
	if !byColumns {
		r.into(dst, dsts[1])
	}
}

// combineRows needs a row of halves for each time that it splits src.
func (r *reducer) combineRows(dst []byte, src rows, halves []byte) {
	if r.ctx.Err() != nil {
		return
	}
	if src.count > sequentialRows {
		first, second := src.halves()
		r.combineRows(dst, first, halves)
		r.combineRows(halves[:len(dst)], second, halves[len(dst):])
		r.into(dst, halves[:len(dst)])
		return
	}
	begun := false
	r.each(src, len(dst), func(row []byte) {
		if begun {
			r.into(dst, row)
			return
		}
		copy(dst, row)
		begun = true
	})
}

// into combines src into the start of dst.
func (r *reducer) into(dst, src []byte) { Combine(r.op, r.dtype, dst[:len(src)], dst, src) }

// BlockSquares sets each element of out to what [Reduce] gives for the squares of one block of x, in the given unit. The last
// block may be short.
func BlockSquares(ctx context.Context, out, x, unit *tensor.Tensor, length int) error {
	dtype := x.DType()
	scaled := Place{Spacing: Temporary, DType: dtype}
	links := []Link{
		{Op: Div, Result: scaled, Operands: []Place{{Whole, 0, dtype}, {Single, 1, dtype}}},
		{Op: Mul, Result: scaled, Operands: []Place{scaled, scaled}},
	}
	return inParts(ctx, dtype, out.Len(), x.Len()*len(links)*elementCost, func(w *workspace, _, start, stop int) {
		r := reducer{ctx: ctx, op: Add, workspace: w, chain: &Chain{Links: links, Temporaries: 1}, arrays: [][]byte{nil, unit.Bytes()}}
		for block := start; block < stop && ctx.Err() == nil; block++ {
			r.chain.Length, r.arrays[0] = min(length, x.Len()-block*length), x.Bytes()[block*length*w.size:]
			r.reduce(out.Bytes()[block*w.size:][:w.size], r.chain.Length*w.size)
		}
	})
}
