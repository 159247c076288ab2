package kernel

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// Subsample keeps every so many positions of an axis, from the first on.
func (l Layout) Subsample(axis, step int) Layout {
	step = min(step, max(l.Shape[axis], 1)) // so that nothing overflows
	l = l.Slice(axis, 0, ceilDiv(l.Shape[axis], step))
	l.Strides = slices.Clone(l.Strides)
	l.Strides[axis] *= step
	return l
}

// Tile repeats x along each axis, until it fills out.
func Tile(ctx context.Context, out, x *tensor.Tensor) {
	if out.Len() == 0 {
		return
	}
	shape := tiles(x.Shape(), out.Shape())
	strides := make([]int, len(shape))
	for axis, stride := range stridesOf(x.Shape()) {
		strides[2*axis+1] = stride
	}
	Copy(ctx, View{out, Dense(shape)}, View{x, Layout{Shape: shape, Strides: strides}})
}

// SumTiles adds up the parts of x that Tile would fill with copies of out.
func SumTiles(ctx context.Context, out, x *tensor.Tensor) error {
	if x.Len() == 0 {
		clear(out.Bytes())
		return nil
	}
	shape := tiles(out.Shape(), x.Shape())
	reduced := make([]bool, len(shape))
	for axis := range reduced {
		reduced[axis] = axis%2 == 0
	}
	tiled, err := tensor.WrapBytes(x.DType(), shape, x.Bytes())
	if err != nil {
		return err
	}
	return Reduce(ctx, Add, out, tiled, reduced)
}

// tiles cuts each axis of a whole in two: which tile, and where in it.
func tiles(tile, whole tensor.Shape) (shape tensor.Shape) {
	for axis, length := range tile {
		shape = append(shape, whole[axis]/length, length)
	}
	return shape
}

// Spread copies slice i of x along an axis to position first + i·step of out, and leaves the others as they are. The
// step may be negative.
func Spread(ctx context.Context, out, x *tensor.Tensor, axis, first, step int) error {
	if x.Len() == 0 {
		return nil
	}
	outer, count, inner := split(x.Shape(), axis)
	length, size := out.Shape()[axis], inner*x.DType().Size()
	return inParts(ctx, x.DType(), outer*count, x.Len()*elementCost, func(_ *workspace, _, start, stop int) {
		for start < stop && ctx.Err() == nil {
			block, i := start/count, start%count
			n := min(count-i, stop-start, ceilDiv(maxRun, inner))
			spreadSlices(size, out.Bytes(), block*length+first+i*step, step, x.Bytes()[start*size:][:n*size])
			start += n
		}
	})
}

// spreadSlices counts its positions in slices of the given size.
func spreadSlices(size int, dst []byte, position, step int, src []byte) {
	switch size {
	case 1:
		spreadOf(dst, position, step, src)
	case 2:
		spreadOf(cast[[2]byte](dst), position, step, cast[[2]byte](src))
	case 4:
		spreadOf(cast[[4]byte](dst), position, step, cast[[4]byte](src))
	case 8:
		spreadOf(cast[[8]byte](dst), position, step, cast[[8]byte](src))
	default:
		for i := range len(src) / size {
			copy(dst[(position+i*step)*size:][:size], src[i*size:])
		}
	}
}

func spreadOf[T any](dst []T, position, step int, src []T) {
	for i, value := range src {
		dst[position+i*step] = value
	}
}

// Triangle copies the matrices of x, with zeros below a diagonal if upper is set, and otherwise above it. Diagonal 0
// is the main one, and those above it are positive.
func Triangle(ctx context.Context, out, x *tensor.Tensor, diagonal int, upper bool) error {
	if x.Len() == 0 {
		return nil
	}
	shape := x.Shape()
	_, rows, columns := split(shape, len(shape)-2)
	diagonal = min(max(diagonal, -rows), columns)
	return inParts(ctx, x.DType(), x.Len()/columns, x.Len()*elementCost, func(w *workspace, _, start, stop int) {
		width := columns * w.size
		for row := start; row < stop && ctx.Err() == nil; row++ {
			dst, src := out.Bytes()[row*width:][:width], x.Bytes()[row*width:][:width]
			onDiagonal := (row%rows + diagonal) * w.size
			if upper {
				cut := min(max(onDiagonal, 0), width)
				clear(dst[:cut])
				copy(dst[cut:], src[cut:])
			} else {
				cut := min(max(onDiagonal+w.size, 0), width)
				copy(dst[:cut], src)
				clear(dst[cut:])
			}
		}
	})
}
