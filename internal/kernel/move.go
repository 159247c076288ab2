package kernel

import (
	"context"
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// Fill repeats a pattern, such as the bytes of an element, all through dst.
func Fill[T any](dst, pattern []T) {
	for done := copy(dst, pattern); done < len(dst); {
		done += copy(dst[done:], dst[:done])
	}
}

// FillTensor sets every element of out to a number. Memory that is new costs a fault for each page, which other cores share.
func FillTensor(ctx context.Context, out *tensor.Tensor, value float64) {
	element, count := Element(out.DType(), value), out.Len()
	parts := partsFor(ctx, count*elementCost)
	if parts == 1 {
		Fill(out.Bytes(), element)
		return
	}
	cores.Share(ctx, parts, func(part int) {
		Fill(out.Bytes()[count*part/parts*len(element):count*(part+1)/parts*len(element)], element)
	})
}

// Stream is copy for a few kilobytes that would only push better things out of the cache.
func Stream(dst, src []byte) {
	const line = 64
	head := min(len(src), int(-uintptr(unsafe.Pointer(unsafe.SliceData(dst)))%line))
	if lines := (len(src) - head) / line; lines > 0 && active.stream != nil {
		copy(dst, src[:head])
		active.stream(&dst[head:len(src)][0], &src[head], lines)
		dst, src = dst[head+lines*line:], src[head+lines*line:]
	}
	copy(dst, src)
}

// Broadcast repeats x to the shape of out.
func Broadcast(ctx context.Context, out, x *tensor.Tensor) {
	shape := out.Shape()
	Copy(ctx, ViewOf(out), View{x, Layout{Shape: shape, Strides: broadcastStrides(x.Shape(), shape)}})
}

// Extract copies the part of whole that begins at start along an axis.
func Extract(ctx context.Context, part, whole *tensor.Tensor, axis, start int) {
	if part.Len() > 0 {
		inPart, inWhole, rows := asMatrices(part, whole, axis, start)
		copyMatrix(ctx, part.DType().Size(), inPart, inWhole, rows, inPart.stride)
	}
}

// Insert is the reverse of Extract. It leaves the rest of whole as it is.
func Insert(ctx context.Context, whole, part *tensor.Tensor, axis, start int) {
	if part.Len() > 0 {
		inPart, inWhole, rows := asMatrices(part, whole, axis, start)
		copyMatrix(ctx, part.DType().Size(), inWhole, inPart, rows, inPart.stride)
	}
}

// asMatrices shows a part, and its place in whole, with a row for each index of the axes before the given one.
func asMatrices(part, whole *tensor.Tensor, axis, start int) (inPart, inWhole matrix, rows int) {
	rows, length, inner := split(whole.Shape(), axis)
	inPart = matrix{data: part.Bytes(), stride: part.Len() / rows}
	inWhole = matrix{data: whole.Bytes()[start*inner*whole.DType().Size():], stride: length * inner}
	return inPart, inWhole, rows
}

// copyMatrix allocates nothing unless the copy is worth other cores, since a Concat may have thousands of small parts.
func copyMatrix(ctx context.Context, size int, dst, src matrix, rows, columns int) {
	if threadsFor(ctx, rows*columns*elementCost) == 1 {
		copyRows(dst.data, dst.stride*size, src.data, src.stride*size, rows, columns*size)
		return
	}
	copyStrided(ctx, size, tensor.Shape{rows, columns}, dst.data, []int{dst.stride, 1}, src.data, []int{src.stride, 1})
}

func copyStrided(ctx context.Context, size int, shape tensor.Shape, dst []byte, dstStrides []int, src []byte, srcStrides []int) {
	w := newWalk(shape, dstStrides, srcStrides)
	if w.row.length > 1 && w.row.steps[0] != 1 { // a part of dst that is one element wide
		w.outer, w.row = append(w.outer, w.row), walkAxis{length: 1}
	}
	w.share(ctx, shape.Len(), func(part walk) { copyWalk(size, part, dst, src) })
}

func copyWalk(size int, w walk, dst, src []byte) {
	length, step := w.row.length, w.row.steps[1]
	if last := len(w.outer) - 1; step > 1 && last >= 0 && w.outer[last].steps[1] == 1 {
		columns := w.outer[last]
		w.outer = w.outer[:last]
		for start := range w.rows {
			transpose(size, dst[start[0]*size:], columns.steps[0], src[start[1]*size:], step, length, columns.length)
		}
		return
	}
	if last := len(w.outer) - 1; step == 1 && last >= 0 { // short rows would take less time than the walk from one to the next
		rows := w.outer[last]
		w.outer = w.outer[:last]
		for start := range w.rows {
			copyRows(dst[start[0]*size:], rows.steps[0]*size, src[start[1]*size:], rows.steps[1]*size, rows.length, length*size)
		}
		return
	}
	for start := range w.rows {
		to, from := dst[start[0]*size:][:length*size], src[start[1]*size:]
		switch step {
		case 0:
			Fill(to, from[:size])
		case 1:
			copy(to, from)
		default:
			transpose(size, to, length, from, step, length, 1)
		}
	}
}

// transpose writes the columns of a matrix in src as rows in dst. Strides are in elements of the given size.
func transpose(size int, dst []byte, dstStride int, src []byte, srcStride, rows, columns int) {
	switch size {
	case 1:
		transposeOf(dst, dstStride, src, srcStride, rows, columns)
	case 2:
		transposeOf(cast[uint16](dst), dstStride, cast[uint16](src), srcStride, rows, columns)
	case 4:
		transposeOf(cast[uint32](dst), dstStride, cast[uint32](src), srcStride, rows, columns)
	default:
		transposeOf(cast[uint64](dst), dstStride, cast[uint64](src), srcStride, rows, columns)
	}
}

// A transposer turns a strip of rows of 4-byte elements into columns, four columns at a time. Strides are in bytes.
type transposer struct {
	rows  int
	strip func(dst, src *byte, dstStride, srcStride, columns int)
}

func transposeOf[T any](dst []T, dstStride int, src []T, srcStride, rows, columns int) {
	const plainStrip, block = 8, 512
	_, _ = dst[(columns-1)*dstStride+rows-1], src[(rows-1)*srcStride+columns-1] // for the assembly
	if rows == 3 && dstStride == 3 {
		interleave(dst, src[:columns], src[srcStride:], src[2*srcStride:])
		return
	}
	for left := 0; left < columns; left += block {
		right := min(left+block, columns)
		for top, bottom := 0, 0; top < rows; top = bottom {
			column := left
			bottom = min(top+plainStrip, rows)
			for _, t := range slices.Backward(active.transposers) {
				if unsafe.Sizeof(dst[0]) == 4 && top+t.rows <= rows {
					to, from := unsafe.Pointer(&dst[left*dstStride+top]), unsafe.Pointer(&src[top*srcStride+left])
					t.strip((*byte)(to), (*byte)(from), dstStride*4, srcStride*4, right-left)
					bottom, column = top+t.rows, left+(right-left)&^3
					break
				}
			}
			for row := top; row < bottom && column < right; row++ {
				spreadOut(dst[column*dstStride+row:], dstStride, src[row*srcStride:][column:right])
			}
		}
	}
}

// interleave is the transpose that puts the colours of an image last.
//
//go:noinline
func interleave[T any](dst, red, green, blue []T) {
	green, blue = green[:len(red)], blue[:len(red)]
	for i := range red {
		pixel := dst[3*i : 3*i+3 : 3*i+3]
		pixel[0], pixel[1], pixel[2] = red[i], green[i], blue[i]
	}
}

// spreadOut copies elements to places that lie a stride apart. Inlined, it would keep its index in memory.
//
//go:noinline
func spreadOut[T any](dst []T, stride int, src []T) {
	for i, element := range src {
		dst[i*stride] = element
	}
}

// Join sets out to the elements of some tensors, one after another.
func Join(ctx context.Context, out *tensor.Tensor, parts []*tensor.Tensor) error {
	rest := out.Bytes()
	for _, part := range parts {
		copyInParts(ctx, rest, part.Bytes())
		rest = rest[len(part.Bytes()):]
	}
	return ctx.Err()
}

// copyInParts is copy on idle cores too. It stops when ctx ends.
func copyInParts(ctx context.Context, dst, src []byte) {
	const cacheLine = 64
	lines := ceilDiv(len(src), cacheLine)
	_ = inParts(ctx, tensor.Uint8, lines, lines*elementCost, func(_ *workspace, _, start, stop int) { // which is ctx's error
		copy(dst[start*cacheLine:], src[start*cacheLine:min(stop*cacheLine, len(src))])
	})
}
