package kernel

import (
	"context"
	"runtime"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// Gather picks the slices of x along an axis that indices name.
func Gather(ctx context.Context, out, x, indices *tensor.Tensor, axis int) error {
	w := takeWorkspace(out.DType())
	defer w.release()
	p, err := w.newPicks(x, out, indices, axis)
	if err != nil {
		return err
	}
	return p.each(ctx, func(_ int64, inWhole, picked []byte) { copy(picked, inWhole) })
}

// ScatterAdd sets out to x with each slice of updates added at its index, in the order of the indices. The floats
// for an index that comes very often are summed in blocks first.
func ScatterAdd(ctx context.Context, out, x, indices, updates *tensor.Tensor, axis int) error {
	w := takeWorkspace(out.DType())
	defer w.release()
	p, err := w.newPicks(out, updates, indices, axis)
	if err != nil {
		return err
	}
	copy(out.Bytes(), x.Bytes())
	var frequent map[int64][]int
	if w.dtype.IsFloat() && p.outer > 0 {
		frequent = p.frequent(w)
	}
	for position, picks := range frequent {
		for i := 0; i < p.outer && ctx.Err() == nil; i++ {
			sum := w.area(forLeft, p.size)
			w.sumRows(ctx, sum, len(picks), func(_ []byte, j int) []byte { return p.inPicks(i, picks[j]) })
			inWhole := p.inWhole(i, position)
			Combine(Add, w.dtype, inWhole, inWhole, sum)
		}
	}
	return p.each(ctx, func(position int64, inWhole, update []byte) {
		if frequent[position] == nil {
			Combine(Add, w.dtype, inWhole, inWhole, update)
		}
	})
}

// picks pairs the slices of one tensor with those of a whole, [outer, length, slice], at some positions.
type picks struct {
	whole, picked       []byte
	positions           []int64
	outer, length, size int // the last is that of a slice in bytes; outer is 0 if nothing is picked
}

func (w *workspace) newPicks(whole, picked, indices *tensor.Tensor, axis int) (picks, error) {
	outer, length, inner := split(whole.Shape(), axis)
	if picked.Len() == 0 {
		outer = 0
	}
	positions, err := w.checkedIndices(indices, length, "index", "an axis of that length")
	return picks{whole.Bytes(), picked.Bytes(), positions, outer, length, inner * whole.DType().Size()}, err
}

func (p *picks) inWhole(i int, position int64) []byte {
	return p.whole[(i*p.length+int(position))*p.size:][:p.size]
}

func (p *picks) inPicks(i, pick int) []byte {
	return p.picked[(i*len(p.positions)+pick)*p.size:][:p.size]
}

func (p *picks) each(ctx context.Context, f func(position int64, inWhole, inPicks []byte)) error {
	for i := range p.outer {
		for pick, position := range p.positions {
			if pick%sequentialRows == 0 && ctx.Err() != nil {
				return ctx.Err()
			}
			f(position, p.inWhole(i, position), p.inPicks(i, pick))
		}
	}
	return ctx.Err()
}

// frequent returns the picks of each position that has too many for one chain of additions.
func (p *picks) frequent(w *workspace) map[int64][]int {
	if len(p.positions) <= sequentialRows {
		return nil
	}
	counts := w.area(forEdge, p.length)
	clear(counts)
	for _, position := range p.positions {
		counts[position] = min(counts[position], sequentialRows) + 1
	}
	frequent := map[int64][]int{}
	for pick, position := range p.positions {
		if counts[position] > sequentialRows {
			frequent[position] = append(frequent[position], pick)
		}
	}
	return frequent
}

// checkedIndices returns the elements of an integer tensor, if they all lie from 0 up to limit. It may use
// the area for the right operand.
func (w *workspace) checkedIndices(t *tensor.Tensor, limit int, noun, within string) ([]int64, error) {
	data := t.Bytes()
	if t.DType() != tensor.Int64 {
		data = w.area(forRight, 8*t.Len())
		Convert(tensor.Int64, data, t.DType(), t.Bytes())
	}
	indices := cast[int64](data)
	for position, index := range indices {
		if index < 0 || index >= int64(limit) {
			return nil, invalid.Argument("%s %d, at position %d, is out of range: it must be at least 0 and below %d for %s",
				noun, index, position, limit, within)
		}
	}
	return indices, nil
}

// GatherRows copies the given rows of src, each of size bytes, one after another into dst.
func GatherRows(dst, src []byte, rows []int, size int) {
	// Touching every row first lets their cache misses overlap.
	var touched byte
	for offset := 0; offset < min(size, 1024); offset += 64 {
		for _, row := range rows {
			touched |= src[row*size+offset]
		}
	}
	runtime.KeepAlive(touched)
	for i, row := range rows {
		copy(dst[i*size:][:size], src[row*size:])
	}
}
