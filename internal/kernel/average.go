package kernel

import (
	"cmp"
	"context"

	"github.com/lockstep/lockstep/tensor"
)

// AveragePool2D gives the mean of each window.
func AveragePool2D(ctx context.Context, out, x *tensor.Tensor, window Window) error {
	if err := pool(ctx, sumOfAll, x, out, nil, window); err != nil || AllFinite(ctx, out) {
		return cmp.Or(err, ctx.Err())
	}
	if out.DType() == tensor.Float32 {
		return mendOverflows[float32](ctx, imagesOf(out), imagesOf(x), window)
	}
	return mendOverflows[float64](ctx, imagesOf(out), imagesOf(x), window)
}

// AveragePool2DGradient shares each pooled element's gradient among the pixels of its window.
func AveragePool2DGradient(ctx context.Context, out, gradient *tensor.Tensor, window Window) error {
	return pool(ctx, addToAll, out, gradient, nil, window)
}

// averageRow sets row to the means of the job's windows.
func (w *workspace) averageRow(ctx context.Context, row []byte, taps []int, divisor []byte) {
	job, blocks := &w.pool, ceilDiv(len(taps), longestChain)
	w.sumBlocks(ctx, row, blocks, func(dst []byte, block int) {
		first := block * longestChain
		job.pooled, job.taps, job.tapCount = &dst[0], &taps[first], min(longestChain, len(taps)-first)
		w.poolRow(sumOfAll)
	})
	Combine(Div, w.dtype, row, row, divisor)
}

// mendOverflows computes anew each mean that is not finite, in case only its sum was too large.
func mendOverflows[T float](ctx context.Context, out, x images, window Window) error {
	const shrink = 0x1p-32 // no window has that many taps
	means, values := cast[T](out.data), cast[T](x.data)
	down, across := window.overlap(0, x.height, out.height), window.overlap(1, x.width, out.width)
	for i, mean := range means {
		if !isNaN(mean * 0) {
			continue
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		pixel := i / out.channels
		image, y, column := pixel/out.width/out.height, pixel/out.width%out.height, pixel%out.width
		rows, columns := down.inside(y), across.inside(column)
		top, left := down.position(y, rows.first), across.position(column, columns.first)
		sum := 0.0
		for row := range rows.count {
			first := ((image*x.height+top+row)*x.width+left)*x.channels + i%x.channels
			for tap := range columns.count {
				sum += float64(float64(values[first+tap*x.channels]) * shrink)
			}
		}
		means[i] = T(sum / (float64(window.Size[0]*window.Size[1]) * shrink))
	}
	return nil
}

// shareRow adds a share of each gradient in row to every pixel of its window. Dividing first keeps the sums in range.
func (w *workspace) shareRow(row, divisor []byte) {
	shares := w.area(forPartials, len(row))
	Combine(Div, w.dtype, shares, row, divisor)
	w.pool.pooled = &shares[0]
	w.poolRow(addToAll)
}
