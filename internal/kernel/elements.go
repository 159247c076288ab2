package kernel

import (
	"context"
	"math"

	"github.com/lockstep/lockstep/tensor"
)

// GatherElements sets each element of out to that of x in the same place, but for its position along an axis, which
// indices give.
func GatherElements(ctx context.Context, out, x, indices *tensor.Tensor, axis int) error {
	gather := elementMovers[x.DType().Size()].gather
	return eachOffset(ctx, x, indices, axis, func(first int, offsets []int) { gather(out, x, first, offsets) })
}

// ScatterElements sets out to x with the updates where GatherElements would take them from. The last one for a place stays.
func ScatterElements(ctx context.Context, out, x, indices, updates *tensor.Tensor, axis int) error {
	copy(out.Bytes(), x.Bytes())
	scatter := elementMovers[x.DType().Size()].scatter
	return eachOffset(ctx, x, indices, axis, func(first int, offsets []int) { scatter(out, updates, first, offsets) })
}

// ScatterAddElements is ScatterElements that adds the updates, in their order.
func ScatterAddElements(ctx context.Context, out, x, indices, updates *tensor.Tensor, axis int) error {
	copy(out.Bytes(), x.Bytes())
	return elementAdders[x.DType()](ctx, out, indices, updates, axis)
}

// elementMovers is indexed by the size of an element.
var elementMovers = [...]struct {
	gather, scatter func(dst, src *tensor.Tensor, first int, offsets []int)
}{
	1: {gatherAt[uint8], scatterAt[uint8]}, 2: {gatherAt[uint16], scatterAt[uint16]},
	4: {gatherAt[uint32], scatterAt[uint32]}, 8: {gatherAt[uint64], scatterAt[uint64]},
}

func gatherAt[T any](dst, src *tensor.Tensor, first int, offsets []int) {
	picked, whole := elements[T](dst)[first:], elements[T](src)
	for i, offset := range offsets {
		picked[i] = whole[offset]
	}
}

func scatterAt[T any](dst, src *tensor.Tensor, first int, offsets []int) {
	whole, picked := elements[T](dst), elements[T](src)[first:]
	for i, offset := range offsets {
		whole[offset] = picked[i]
	}
}

var elementAdders = [dtypeCount]func(ctx context.Context, out, indices, updates *tensor.Tensor, axis int) error{
	tensor.Int8: addAt[uint8], tensor.Int16: addAt[uint16], tensor.Int32: addAt[uint32], tensor.Int64: addAt[uint64],
	tensor.Uint8: addAt[uint8], tensor.Uint16: addAt[uint16], tensor.Uint32: addAt[uint32], tensor.Uint64: addAt[uint64],
	tensor.Float32: addFloatsAt[float32], tensor.Float64: addFloatsAt[float64],
}

func addAt[T number](ctx context.Context, out, indices, updates *tensor.Tensor, axis int) error {
	sums, terms := elements[T](out), elements[T](updates)
	return eachOffset(ctx, out, indices, axis, func(first int, offsets []int) {
		for i, offset := range offsets {
			sums[offset] += terms[first+i]
		}
	})
}

// addFloatsAt uses Kahan's summation where a place may get too many terms for one chain. The offsets go through the
// axes before the given one in order, so it keeps the lost bits of one block of those at a time.
func addFloatsAt[T float](ctx context.Context, out, indices, updates *tensor.Tensor, axis int) error {
	if indices.Len() == 0 || indices.Shape()[axis] <= sequentialRows {
		return addAt[T](ctx, out, indices, updates, axis)
	}
	w := takeWorkspace(out.DType())
	defer w.release()
	sums, terms := elements[T](out), elements[T](updates)
	lost := cast[T](w.area(forPartials, out.Shape()[axis:].Len()*w.size))
	block := -len(lost)
	return eachOffset(ctx, out, indices, axis, func(first int, offsets []int) {
		for i, offset := range offsets {
			if offset >= block+len(lost) {
				block = offset - offset%len(lost)
				clear(lost)
			}
			term := terms[first+i] + lost[offset-block]
			sum := sums[offset] + term
			rest := term - (sum - sums[offset])
			if isNaN(rest) || math.IsInf(float64(rest), 0) {
				rest = 0
			}
			sums[offset], lost[offset-block] = sum, rest
		}
	})
}

// eachOffset calls f with the places in whole that the indices name, one round of them after another.
func eachOffset(ctx context.Context, whole, indices *tensor.Tensor, axis int, f func(first int, offsets []int)) error {
	if indices.Len() == 0 {
		return nil
	}
	w := takeWorkspace(indices.DType())
	defer w.release()
	strides := stridesOf(whole.Shape())
	length, stride := whole.Shape()[axis], strides[axis]
	strides[axis] = 0
	places := newWalk(indices.Shape(), strides)
	room := cast[int](w.area(forLeft, 8*min(indices.Len(), roundIndices)))
	var positions []int64 // of this round, whose first few have their offsets
	first, filled := 0, 0
	for start := range places.rows {
		for done := 0; done < places.row.length; {
			if filled == 0 {
				var err error
				if positions, err = w.checkedIndices(indices, first, length, AxisIndex); err != nil {
					return err
				}
			}
			n, step := min(places.row.length-done, len(positions)-filled), places.row.steps[0]
			locate(room[filled:][:n], positions[filled:], start[0]+done*step, step, stride)
			done, filled = done+n, filled+n
			if filled < len(positions) {
				continue
			}
			f(first, room[:filled])
			if err := ctx.Err(); err != nil {
				return err
			}
			first, filled = first+filled, 0
		}
	}
	return nil
}

// locate gives the offsets of places that lie a step apart, each moved to its position along an axis of the given stride.
func locate(offsets []int, positions []int64, start, step, stride int) {
	for i, position := range positions[:len(offsets)] {
		offsets[i] = start + i*step + int(position)*stride
	}
}
