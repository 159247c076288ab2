package kernel

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// A Tap adds a multiple of one slice of an operand to one of the result.
type Tap struct {
	From, To int
	Weight   float64
}

// Resample sets each slice of out along an axis to the sum of its taps of the floats x, in their order.
func Resample(ctx context.Context, out, x *tensor.Tensor, axis int, taps []Tap) error {
	switch {
	case out.Len() == 0:
		return nil
	case out.DType() == tensor.Float32:
		return resample[float32](ctx, out, x, axis, taps)
	}
	return resample[float64](ctx, out, x, axis, taps)
}

// A term is a tap in the type of the elements, with the offset of its slice.
type term[T float] struct {
	offset int
	weight T
}

func resample[T float](ctx context.Context, out, x *tensor.Tensor, axis int, taps []Tap) error {
	outer, length, inner := split(out.Shape(), axis)
	terms, starts := make([]term[T], len(taps)), make([]int, length+1)
	for i, tap := range slices.SortedStableFunc(slices.Values(taps), func(a, b Tap) int { return cmp.Compare(a.To, b.To) }) {
		terms[i] = term[T]{tap.From * inner, T(tap.Weight)}
		starts[tap.To+1]++
	}
	for i := range length {
		starts[i+1] += starts[i]
	}
	results, values, block := elements[T](out), elements[T](x), x.Len()/outer
	return inParts(ctx, out.DType(), outer*length, outer*len(taps)*inner*elementCost, func(w *workspace, _, start, stop int) {
		src, i := values[start/length*block:], start%length
		for slice := start; slice < stop; slice++ {
			if (i == 0 || inner >= shortRow) && ctx.Err() != nil {
				return
			}
			blendInBlocks(ctx, w, results[slice*inner:][:inner], src, terms[starts[i]:starts[i+1]])
			i++
			if i == length {
				src, i = src[block:], 0
			}
		}
	})
}

func blendInBlocks[T float](ctx context.Context, w *workspace, dst, src []T, terms []term[T]) {
	if len(terms) <= sequentialRows {
		blend(w, dst, src, terms)
		return
	}
	w.sumBlocks(ctx, cast[byte](dst), ceilDiv(len(terms), sequentialRows), func(sum []byte, block int) {
		first := block * sequentialRows
		blend(w, cast[T](sum), src, terms[first:min(first+sequentialRows, len(terms))])
	})
}

// blend gives the same bits in both of its ways.
func blend[T float](w *workspace, dst, src []T, terms []term[T]) {
	const fewest = 8 // elements that are worth the call of a loop
	switch {
	case len(terms) == 0:
		clear(dst)
	case len(dst) < fewest:
		blendShort(dst, src, terms)
	default:
		for start := 0; start < len(dst); start += MaxPeriod {
			sums, n, op := address(&dst[start]), min(len(dst)-start, MaxPeriod), Mul
			for i := range terms {
				active.loops[op][w.dtype](sums, address(&src[terms[i].offset+start:][:n][0]), address(&terms[i].weight), sums, n, 0b010)
				op = MulAdd
			}
		}
	}
}

func blendShort[T float](dst, src []T, terms []term[T]) {
	for i, value := range src[terms[0].offset:][:len(dst)] {
		dst[i] = value * terms[0].weight
	}
	for _, t := range terms[1:] {
		for i, value := range src[t.offset:][:len(dst)] {
			dst[i] += T(value * t.weight)
		}
	}
}
