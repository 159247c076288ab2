package kernel

import (
	"context"

	"github.com/lockstep/lockstep/tensor"
)

// Rotate takes the elements of each row of x as pairs, half a row apart, and turns each by an angle. The cosines and the sines
// have one shape, which broadcasts to half of x along all axes but the last.
func Rotate(ctx context.Context, out, x, cosines, sines *tensor.Tensor) error {
	if x.DType() == tensor.Float32 {
		return rotate[float32](ctx, out, x, cosines, sines)
	}
	return rotate[float64](ctx, out, x, cosines, sines)
}

func rotate[T float](ctx context.Context, out, x, cosines, sines *tensor.Tensor) error {
	if x.Len() == 0 {
		return nil
	}
	shape, angles := x.Shape(), cosines.Shape()
	width, rows := lastAxis(x), shape[:len(shape)-1]
	results, all, cos, sin := elements[T](out), elements[T](x), elements[T](cosines), elements[T](sines)
	newWalk(rows, stridesOf(rows), broadcastStrides(angles[:len(angles)-1], rows)).share(ctx, x.Len(), func(part walk) {
		for start := range part.rows {
			if ctx.Err() != nil {
				return
			}
			for i := range part.row.length {
				row, angle := (start[0]+i*part.row.steps[0])*width, (start[1]+i*part.row.steps[1])*width/2
				rotateRow(results[row:][:width], all[row:][:width], cos[angle:][:width/2], sin[angle:])
			}
		}
	})
	return ctx.Err()
}

func rotateRow[T float](dst, row, cos, sin []T) {
	half := len(cos)
	left, right, toLeft, toRight := row[:half], row[half:][:half], dst[:half], dst[half:][:half]
	for i, s := range sin[:half] {
		x, y, c := left[i], right[i], cos[i]
		toLeft[i], toRight[i] = T(x*c)-T(y*s), T(y*c)+T(x*s)
	}
}
