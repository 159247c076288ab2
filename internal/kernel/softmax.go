package kernel

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// Softmax normalizes the exponentials of x along its last axis, and takes their logarithms if asked.
func Softmax(out, x *tensor.Tensor, logarithm bool) {
	if x.DType() == tensor.Float32 {
		softmax[float32](out, x, logarithm)
	} else {
		softmax[float64](out, x, logarithm)
	}
}

// CrossEntropy gives, for each row of logits, minus the logarithm of the softmax at the row's label.
func CrossEntropy(out, logits, labels *tensor.Tensor) error {
	classes, err := checkedLabels(logits, labels)
	if logits.DType() == tensor.Float32 {
		crossEntropy[float32](out, logits, classes)
	} else {
		crossEntropy[float64](out, logits, classes)
	}
	return err
}

// CrossEntropyGradient gives the gradient of the logits from that of CrossEntropy's result.
func CrossEntropyGradient(out, gradient, logits, labels *tensor.Tensor) error {
	classes, err := checkedLabels(logits, labels)
	if logits.DType() == tensor.Float32 {
		crossEntropyGradient[float32](out, gradient, logits, classes)
	} else {
		crossEntropyGradient[float64](out, gradient, logits, classes)
	}
	return err
}

func checkedLabels(logits, labels *tensor.Tensor) ([]int64, error) {
	return checkedIndices(labels, lastAxis(logits), "label", "logits with that many classes")
}

func lastAxis(t *tensor.Tensor) int {
	shape := t.Shape()
	return shape[len(shape)-1]
}

// exponentials sets dst to exp(row - largest), which cannot overflow.
func exponentials[T float](dst, row []T) (largest T, sum float64) {
	dtype, bytes := tensor.DTypeOf[T](), cast[byte](dst)
	largest = slices.Max(row)
	for i, x := range row {
		dst[i] = x - largest
	}
	r := run{loop: active.loops[Exp][dtype], data: [4][]byte{bytes, bytes}, sizes: offsets{dtype.Size(), dtype.Size()}}
	r.apply(offsets{}, len(dst))
	for _, x := range dst {
		sum += float64(x)
	}
	return largest, sum
}

func softmax[T float](out, x *tensor.Tensor, logarithm bool) {
	width, results, rows := lastAxis(x), elements[T](out), elements[T](x)
	for start := 0; start < len(rows); start += width {
		dst, row := results[start:][:width], rows[start:][:width]
		largest, sum := exponentials(dst, row)
		if logarithm {
			logSum := T(math.Log(sum))
			for i, value := range row {
				dst[i] = value - largest - logSum
			}
			continue
		}
		for i := range dst {
			dst[i] /= T(sum)
		}
	}
}

func crossEntropy[T float](out, logits *tensor.Tensor, labels []int64) {
	if len(labels) == 0 {
		return
	}
	width, losses, rows := lastAxis(logits), elements[T](out), elements[T](logits)
	scratch := make([]T, width)
	for i, label := range labels {
		row := rows[i*width:][:width]
		largest, sum := exponentials(scratch, row)
		losses[i] = T(math.Log(sum)) - (row[label] - largest)
	}
}

func crossEntropyGradient[T float](out, gradient, logits *tensor.Tensor, labels []int64) {
	softmax[T](out, logits, false)
	width, results, scales := lastAxis(logits), elements[T](out), elements[T](gradient)
	for i, label := range labels {
		row := results[i*width:][:width]
		row[label]--
		for j := range row {
			row[j] *= scales[i]
		}
	}
}
