package kernel

import (
	"context"
	"runtime"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// Gather picks the slices of x along an axis that indices name.
func Gather(ctx context.Context, out, x, indices *tensor.Tensor, axis int) error {
	return inRounds(x, out, indices, axis, func(_ *workspace, p picks) error {
		if p.outer == 1 {
			return p.gatherRows(ctx)
		}
		return p.each(ctx, func(_ int64, inWhole, picked []byte) { copy(picked, inWhole) })
	})
}

// gatherRows is for a table, which is likely to be far larger than the cache.
func (p *picks) gatherRows(ctx context.Context) error {
	const together = 64
	dst, src, positions, size := p.picked[p.first*p.size:], p.whole, p.positions, p.size
	return inParts(ctx, tensor.Uint8, len(positions), len(positions)*size/4*elementCost, func(_ *workspace, _, start, stop int) {
		for ; start < stop && ctx.Err() == nil; start += together {
			GatherRows(dst[start*size:], src, positions[start:min(start+together, stop)], size)
		}
	})
}

// ScatterAdd sets out to x with each slice of updates added at its index, in the order of the indices. The floats
// for an index that comes very often are summed in blocks first.
func ScatterAdd(ctx context.Context, out, x, indices, updates *tensor.Tensor, axis int) error {
	copy(out.Bytes(), x.Bytes())
	return inRounds(out, updates, indices, axis, func(w *workspace, p picks) error { return p.add(ctx, w) })
}

func (p *picks) add(ctx context.Context, w *workspace) error {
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
	first, total        int // picks before these, and in all rounds
}

// roundIndices is how many indices are held at a time. Sums are cut between rounds, so a change to it changes results.
const roundIndices = 1 << 17

// inRounds calls f for the picks of some of the indices at a time.
func inRounds(whole, picked, indices *tensor.Tensor, axis int, f func(*workspace, picks) error) (err error) {
	w := takeWorkspace(whole.DType())
	defer w.release()
	outer, length, inner := split(whole.Shape(), axis)
	if picked.Len() == 0 {
		outer = 0
	}
	p := picks{whole: whole.Bytes(), picked: picked.Bytes(), outer: outer, length: length, size: inner * w.size, total: indices.Len()}
	for ; p.first < p.total && err == nil; p.first += roundIndices {
		p.positions, err = w.checkedIndices(indices, p.first, length, AxisIndex)
		if err == nil {
			err = f(w, p)
		}
	}
	return err
}

func (p *picks) inWhole(i int, position int64) []byte {
	return p.whole[(i*p.length+int(position))*p.size:][:p.size]
}

func (p *picks) inPicks(i, pick int) []byte {
	return p.picked[(i*p.total+p.first+pick)*p.size:][:p.size]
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

// MostPicks returns how often one round of a scatter with so many indices adds to a position one by one. The chain of
// additions goes on in the other rounds.
func MostPicks(indices int) int { return max(sequentialRows/ceilDiv(indices, roundIndices), 1) }

// frequent returns the picks of each position that has too many for one chain of additions.
func (p *picks) frequent(w *workspace) map[int64][]int {
	if p.total <= sequentialRows {
		return nil
	}
	most := byte(MostPicks(p.total))
	counts := w.area(forEdge, p.length)
	clear(counts)
	for _, position := range p.positions {
		counts[position] = min(counts[position], sequentialRows) + 1
	}
	lengths := map[int64]int{}
	for _, position := range p.positions {
		if counts[position] > most {
			lengths[position]++
		}
	}
	// The lists lie in the workspace. As garbage of each round they would pile up past a device's limit.
	frequent, room := make(map[int64][]int, len(lengths)), cast[int](w.area(forCarried, 8*len(p.positions)))
	for position, length := range lengths {
		frequent[position], room = room[:0:length], room[length:]
	}
	for pick, position := range p.positions {
		if counts[position] > most {
			frequent[position] = append(frequent[position], pick)
		}
	}
	return frequent
}

// An IndexKind has the words for an index that is out of range.
type IndexKind struct{ noun, within, remedy string }

// The kinds of index.
var (
	AxisIndex  = IndexKind{"index", "an axis of that length", "check the indices, such as an embedding's tokens and their padding"}
	ClassLabel = IndexKind{"label", "logits with that many classes", "check the labels, or have nn.WeightedCrossEntropy ignore one"}
)

// OutOfRange returns that of an index which does not lie from 0 up to limit.
func (k IndexKind) OutOfRange(index int64, position, limit int) error {
	return invalid.Argument("%s %d, at position %d, is out of range: it must be at least 0 and below %d for %s; %s",
		k.noun, index, position, limit, k.within, k.remedy)
}

// checkedIndices returns one round of an integer tensor's elements, if they all lie from 0 up to limit. It may use
// the area for the right operand.
func (w *workspace) checkedIndices(t *tensor.Tensor, first, limit int, kind IndexKind) ([]int64, error) {
	count, size := min(t.Len()-first, roundIndices), t.DType().Size()
	data := t.Bytes()[first*size:][:count*size]
	if t.DType() != tensor.Int64 {
		wide := w.area(forRight, 8*count)
		Convert(tensor.Int64, wide, t.DType(), data)
		data = wide
	}
	indices := cast[int64](data)
	for position, index := range indices {
		if index < 0 || index >= int64(limit) {
			return nil, kind.OutOfRange(index, first+position, limit)
		}
	}
	return indices, nil
}

// GatherRows copies the given rows of src, each of size bytes, one after another into dst.
func GatherRows[Index int | int64](dst, src []byte, rows []Index, size int) {
	fetchRows(src, rows, size)
	for i, row := range rows {
		copy(dst[i*size:][:size], src[int(row)*size:])
	}
}

// fetchRows asks for the start of every row at once, so that their cache misses overlap.
func fetchRows[Index int | int64](src []byte, rows []Index, size int) {
	const line = 64
	lines := ceilDiv(min(size, 1024), line)
	if active.prefetch != nil && lines > 0 {
		for _, row := range rows {
			active.prefetch(&src[int(row)*size], lines)
		}
		return
	}
	var touched byte
	for offset := 0; offset < lines*line; offset += line {
		for _, row := range rows {
			touched |= src[int(row)*size+offset]
		}
	}
	runtime.KeepAlive(touched)
}
