package kernel

import (
	"context"

	"github.com/lockstep/lockstep/tensor"
)

const (
	widenedBytes   = 128 << 10 // of a block of a weight, which is packed or read while it is in the second-level cache
	widenedColumns = 64        // the unit of a block's width: whole panels, and whole cache lines of a row
	widenedAhead   = 8         // rows, which lie too far apart for the hardware to foresee
)

// WideningMatMul multiplies the float32 rows of a by a matrix of a half type, which it widens a few columns at a time.
// No column has a bearing on another, so it gives the bits of [Convert] followed by [MatMul].
func WideningMatMul(ctx context.Context, out, a, b *tensor.Tensor, transposed bool) error {
	if a.Len() == 0 || b.Len() == 0 {
		return Epilogue{}.ofNothing(ctx, out)
	}
	k, n := b.Shape()[0], b.Shape()[1]
	if transposed {
		k, n = n, k
	}
	rows, columns := a.Len()/k, max(widenedBytes/4/k/widenedColumns, 1)*widenedColumns
	return inParts(ctx, tensor.Float32, ceilDiv(n, columns), (rows+8)*n*k, func(w *workspace, _, start, stop int) {
		for left := start * columns; left < min(stop*columns, n) && ctx.Err() == nil; left += columns {
			width := min(columns, n-left)
			own := strip{matrix{data: a.Bytes(), stride: k}, matrix{data: out.Bytes()[left*w.size:], stride: n}, rows}
			w.multiply(ctx, w.widen(b, transposed, left, width), width, k, own).runInPart(w.ways > 1)
		}
	})
}

// widen returns some columns of a right operand as float32, in the workspace's memory.
func (w *workspace) widen(b *tensor.Tensor, transposed bool, left, columns int) matrix {
	lines, stride, size := b.Shape()[0], b.Shape()[1], b.DType().Size()
	if transposed {
		block := w.area(forRight, columns*stride*w.size)
		Convert(w.dtype, block, b.DType(), b.Bytes()[left*stride*size:][:columns*stride*size])
		return matrix{block, stride, true}
	}
	row := columns * w.size
	block := w.area(forRight, lines*row)
	for i := range lines {
		if i+widenedAhead < lines && active.prefetch != nil {
			active.prefetch(&b.Bytes()[((i+widenedAhead)*stride+left)*size], ceilDiv(columns*size, 64))
		}
		Convert(w.dtype, block[i*row:][:row], b.DType(), b.Bytes()[(i*stride+left)*size:][:columns*size])
	}
	return matrix{block, columns, false}
}

// runInPart is run for a product within one part of a kernel. It stays on its core, unless others have no parts of their own.
func (mul *multiplication) runInPart(coresToSpare bool) {
	if coresToSpare {
		mul.run()
		return
	}
	g := mul.cut(1)
	for index := range g.count() {
		mul.computePart(g.part(index))
	}
}
