package kernel

import (
	"context"
	"math"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// Softmax normalizes the exponentials of x along its last axis, and takes their logarithms if asked.
func Softmax(ctx context.Context, out, x *tensor.Tensor, logarithm bool) error {
	if x.DType() == tensor.Float32 {
		softmax[float32](ctx, out, x, logarithm)
	} else {
		softmax[float64](ctx, out, x, logarithm)
	}
	return ctx.Err()
}

// CrossEntropy gives, for each row of logits, minus the logarithm of the softmax at the row's label. In a row with one
// logit of +∞, the loss and its gradient are their limits as that logit grows.
func CrossEntropy(ctx context.Context, out, logits, labels *tensor.Tensor) error {
	w := takeWorkspace(logits.DType())
	defer w.release()
	classes, err := w.checkedLabels(logits, labels)
	if err != nil {
		return err
	}
	if logits.DType() == tensor.Float32 {
		crossEntropy[float32](ctx, out, logits, classes)
	} else {
		crossEntropy[float64](ctx, out, logits, classes)
	}
	return ctx.Err()
}

// CrossEntropyGradient gives the gradient of the logits from that of CrossEntropy's result.
func CrossEntropyGradient(ctx context.Context, out, gradient, logits, labels *tensor.Tensor) error {
	w := takeWorkspace(logits.DType())
	defer w.release()
	classes, err := w.checkedLabels(logits, labels)
	if err != nil {
		return err
	}
	if logits.DType() == tensor.Float32 {
		crossEntropyGradient[float32](ctx, out, gradient, logits, classes)
	} else {
		crossEntropyGradient[float64](ctx, out, gradient, logits, classes)
	}
	return ctx.Err()
}

func (w *workspace) checkedLabels(logits, labels *tensor.Tensor) ([]int64, error) {
	return w.checkedIndices(labels, lastAxis(logits), "label", "logits with that many classes")
}

func lastAxis(t *tensor.Tensor) int {
	shape := t.Shape()
	return shape[len(shape)-1]
}

// eachSoftmax calls f for each row of x, with the exponentials of its elements less the largest, which cannot
// overflow. It computes those for many short rows at once.
func eachSoftmax[T float](ctx context.Context, x *tensor.Tensor, f func(index int, row, exponentials []T, largest T, sum float64)) {
	if x.Len() == 0 {
		return
	}
	w := takeWorkspace(x.DType())
	defer w.release()
	var largest [64]T
	width, index := lastAxis(x), 0
	for rows := range slices.Chunk(elements[T](x), min(ceilDiv(2048, width), len(largest))*width) {
		scratch := w.area(forPartials, len(rows)*w.size)
		exponentials := cast[T](scratch)
		for i := range len(rows) / width {
			row, shifted := rows[i*width:][:width], exponentials[i*width:][:width]
			top := row[0]
			for _, value := range row {
				if value > top { // a NaN reaches the sum by itself
					top = value
				}
			}
			for j, value := range row {
				shifted[j] = value - top
			}
			largest[i] = top
		}
		w.inPlace(Exp, scratch)
		if ctx.Err() != nil {
			return
		}
		for i := range len(rows) / width {
			own, sum := exponentials[i*width:][:width], 0.0
			for _, value := range own {
				sum += float64(value)
			}
			f(index, rows[i*width:][:width], own, largest[i], sum)
			index++
		}
	}
}

func softmax[T float](ctx context.Context, out, x *tensor.Tensor, logarithm bool) {
	results := elements[T](out)
	eachSoftmax(ctx, x, func(index int, row, exponentials []T, largest T, sum float64) {
		dst := results[index*len(row):][:len(row)]
		if logarithm {
			logSum := T(math.Log(sum))
			for i, value := range row {
				dst[i] = value - largest - logSum
			}
			return
		}
		exponentials = exponentials[:len(dst)]
		for i := range dst {
			dst[i] = exponentials[i] / T(sum)
		}
	})
}

func crossEntropy[T float](ctx context.Context, out, logits *tensor.Tensor, labels []int64) {
	losses := elements[T](out)
	eachSoftmax(ctx, logits, func(i int, row, _ []T, largest T, sum float64) {
		switch certain := certainClass(row, largest); certain {
		case -1:
			losses[i] = T(math.Log(sum)) - (row[labels[i]] - largest)
		case labels[i]:
			losses[i] = 0
		default:
			losses[i] = largest
		}
	})
}

func crossEntropyGradient[T float](ctx context.Context, out, gradient, logits *tensor.Tensor, labels []int64) {
	results, scales := elements[T](out), elements[T](gradient)
	eachSoftmax(ctx, logits, func(i int, row, exponentials []T, largest T, sum float64) {
		if certain := certainClass(row, largest); certain >= 0 {
			clear(exponentials)
			exponentials[certain], sum = 1, 1
		}
		dst, label, scale := results[i*len(row):][:len(exponentials)], labels[i], scales[i]
		for j, value := range exponentials {
			dst[j] = value / T(sum) * scale
		}
		dst[label] = (exponentials[label]/T(sum) - 1) * scale
	})
}

// certainClass returns the class whose logit is +∞ while all others are less, or -1 if there is none.
func certainClass[T float](row []T, largest T) int64 {
	if !math.IsInf(float64(largest), 1) {
		return -1
	}
	class := slices.Index(row, largest)
	if slices.Contains(row[class+1:], largest) || slices.ContainsFunc(row, isNaN) {
		return -1
	}
	return int64(class)
}
