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

// eachSoftmax calls f for each row of x, with the exponentials of its elements less the largest, which cannot
// overflow. It computes those for many short rows at once.
func eachSoftmax[T float](x *tensor.Tensor, f func(index int, row, exponentials []T, largest T, sum float64)) {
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
		r := run{loop: active.loops[Exp][w.dtype], data: [4][]byte{scratch, scratch}, sizes: offsets{w.size, w.size}}
		r.apply(offsets{}, len(rows))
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

func softmax[T float](out, x *tensor.Tensor, logarithm bool) {
	results := elements[T](out)
	eachSoftmax(x, func(index int, row, exponentials []T, largest T, sum float64) {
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

func crossEntropy[T float](out, logits *tensor.Tensor, labels []int64) {
	if losses := elements[T](out); len(labels) > 0 {
		eachSoftmax(logits, func(i int, row, _ []T, largest T, sum float64) {
			losses[i] = T(math.Log(sum)) - (row[labels[i]] - largest)
		})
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
