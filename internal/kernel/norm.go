package kernel

import (
	"context"
	"math"

	"github.com/lockstep/lockstep/tensor"
)

// A RowNorm gives each row of a tensor, along its last axis, a mean square of 1, and then multiplies it by a weight.
type RowNorm struct {
	Epsilon float64
	Centers bool // the row's mean is taken off first, and a bias is added last
}

// Apply normalizes x. The bias is nil unless the norm centers.
func (n RowNorm) Apply(ctx context.Context, out, x, weight, bias *tensor.Tensor) error {
	if x.DType() == tensor.Float32 {
		return applyRowNorm[float32](ctx, n, out, x, weight, bias)
	}
	return applyRowNorm[float64](ctx, n, out, x, weight, bias)
}

// Gradient gives the gradients of x and of the weight from that of the result.
func (n RowNorm) Gradient(ctx context.Context, ofX, ofWeight, gradient, x, weight *tensor.Tensor) error {
	if x.DType() == tensor.Float32 {
		return rowNormGradient[float32](ctx, n, ofX, ofWeight, gradient, x, weight)
	}
	return rowNormGradient[float64](ctx, n, ofX, ofWeight, gradient, x, weight)
}

// A normalizer works on one row at a time.
type normalizer[T float] struct {
	RowNorm
	rowMath[T]
	normal, spare []T
}

func newNormalizer[T float](w *workspace, n RowNorm, width int) normalizer[T] {
	return normalizer[T]{n, rowMathOf[T](w), scratch[T](w, forLeft, width), scratch[T](w, forRight, width)}
}

// normalize sets n.normal, and returns what the row was divided by.
func (n *normalizer[T]) normalize(row []T) (deviation float64) {
	const safe = 0x1p-80 // a mean square above it has lost nothing to underflow
	centered, square := n.measure(row)
	square += n.Epsilon
	unit := 1.0
	if !(square > safe) || math.IsInf(square, 1) {
		// The same again, in a unit that keeps the sums in range.
		unit = n.unitOf(row)
		n.applyScalar(Div, n.normal, row, T(unit))
		centered, square = n.measure(n.normal)
		if square == 0 {
			unit = 1
		}
		square += n.Epsilon / unit / unit
	}
	deviation = math.Sqrt(square)
	n.applyScalar(Mul, n.normal, centered, T(1/deviation))
	return deviation * unit
}

// measure returns the row less its mean if the norm centers, and the mean square of that.
func (n *normalizer[T]) measure(row []T) (centered []T, square float64) {
	width := float64(len(row))
	if n.Centers {
		// The second mean is what the first lost to rounding. It leaves a constant row at exactly 0.
		for range 2 {
			n.applyScalar(Sub, n.normal, row, T(float64(n.fold(Add, row, n.spare))/width))
			row = n.normal
		}
	}
	return row, float64(n.dot(row, row, n.spare)) / width
}

// unitOf returns a power of two near the largest magnitude of a row, or the root of epsilon if that is larger.
func (n *normalizer[T]) unitOf(row []T) float64 {
	largest := math.Sqrt(n.Epsilon)
	for _, x := range row {
		largest = max(largest, math.Abs(float64(x)))
	}
	if !(largest > 0) || math.IsInf(largest, 1) {
		return 1
	}
	_, exponent := math.Frexp(largest)
	return math.Ldexp(0.5, exponent)
}

const normCost = 6 * elementCost

func applyRowNorm[T float](ctx context.Context, norm RowNorm, out, x, weight, bias *tensor.Tensor) error {
	if x.Len() == 0 {
		return nil
	}
	width, results, rows := weight.Len(), elements[T](out), elements[T](x)
	return inParts(ctx, x.DType(), len(rows)/width, len(rows)*normCost, func(w *workspace, _, start, stop int) {
		n := newNormalizer[T](w, norm, width)
		for i := start; i < stop && (i%sequentialRows != 0 || ctx.Err() == nil); i++ {
			n.normalize(rows[i*width:][:width])
			result := results[i*width:][:width]
			n.apply(Mul, result, n.normal, elements[T](weight))
			if norm.Centers {
				n.apply(Add, result, result, elements[T](bias))
			}
		}
	})
}

// rowNormGradient sums the weight's gradient over blocks of rows, which cores share, and then over the blocks.
func rowNormGradient[T float](ctx context.Context, norm RowNorm, ofX, ofWeight, gradient, x, weight *tensor.Tensor) error {
	clear(ofWeight.Bytes())
	if x.Len() == 0 {
		return nil
	}
	width, results, outer, rows := weight.Len(), elements[T](ofX), elements[T](gradient), elements[T](x)
	count := len(rows) / width
	blocks := ceilDiv(count, sequentialRows)
	whole := takeWorkspace(x.DType())
	defer whole.release()
	sums := scratch[T](whole, forLeft, blocks*width)
	err := inParts(ctx, x.DType(), blocks, 2*len(rows)*normCost, func(w *workspace, _, start, stop int) {
		n := newNormalizer[T](w, norm, width)
		for block := start; block < stop && ctx.Err() == nil; block++ {
			sum := sums[block*width:][:width]
			clear(sum)
			for i := block * sequentialRows; i < min((block+1)*sequentialRows, count); i++ {
				n.back(results[i*width:][:width], sum, outer[i*width:], rows[i*width:][:width], elements[T](weight))
			}
		}
	})
	if err != nil {
		return err
	}
	whole.sumRows(ctx, ofWeight.Bytes(), blocks, func(_ []byte, block int) []byte { return cast[byte](sums[block*width:][:width]) })
	return ctx.Err()
}

// back sets a row's gradient, and adds to the weight's. It takes off what would only change the row's length or mean.
func (n *normalizer[T]) back(result, ofWeight, gradient, row, weight []T) {
	width := float64(len(row))
	deviation := n.normalize(row)
	n.apply(Mul, n.spare, gradient, n.normal)
	n.apply(Add, ofWeight, ofWeight, n.spare)
	along := T(float64(n.dot(n.spare, weight, n.spare)) / width)
	n.apply(Mul, result, gradient, weight)
	if n.Centers {
		n.applyScalar(Sub, result, result, T(float64(n.fold(Add, result, n.spare))/width))
	}
	n.applyScalar(Mul, n.normal, n.normal, along)
	n.apply(Sub, result, result, n.normal)
	n.applyScalar(Div, result, result, T(deviation))
}
