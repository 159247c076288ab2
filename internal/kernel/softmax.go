package kernel

import (
	"context"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/elementary"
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
	if logits.DType() == tensor.Float32 {
		return crossEntropy[float32](ctx, out, logits, labels)
	}
	return crossEntropy[float64](ctx, out, logits, labels)
}

// CrossEntropyGradient gives the gradient of the logits from that of CrossEntropy's result.
func CrossEntropyGradient(ctx context.Context, out, gradient, logits, labels *tensor.Tensor) error {
	if logits.DType() == tensor.Float32 {
		return crossEntropyGradient[float32](ctx, out, gradient, logits, labels)
	}
	return crossEntropyGradient[float64](ctx, out, gradient, logits, labels)
}

// withLabels calls f for some rows of logits at a time, with the number of the first and their labels.
func withLabels[T float](ctx context.Context, logits, labels *tensor.Tensor, f func(first int, rows []T, classes []int64)) error {
	w := takeWorkspace(logits.DType())
	defer w.release()
	width := lastAxis(logits)
	for first := 0; first < labels.Len() && ctx.Err() == nil; first += roundIndices {
		classes, err := w.checkedIndices(labels, first, width, ClassLabel)
		if err != nil {
			return err
		}
		f(first, elements[T](logits)[first*width:][:len(classes)*width], classes)
	}
	return ctx.Err()
}

func lastAxis(t *tensor.Tensor) int {
	shape := t.Shape()
	return shape[len(shape)-1]
}

// longRow is the width above which a row's exponentials are not held in scratch memory.
const longRow = 1 << 17

// A softmaxVisitor is called for several rows at once.
type softmaxVisitor[T float] = func(index int, row, exponentials []T, largest T, sum float64)

// eachSoftmax calls f for each row of x, with the exponentials of its elements less the largest, which cannot
// overflow. It computes those for many short rows at once. For a long row they lie in out, or with no out f has none.
func eachSoftmax[T float](ctx context.Context, out, x []T, width int, f softmaxVisitor[T]) {
	if len(x) == 0 {
		return
	}
	const rowCost, costOfEach = 2000, 4 * elementCost
	count := len(x) / width
	_ = inParts(ctx, tensor.DTypeOf[T](), count, count*rowCost+len(x)*costOfEach, func(w *workspace, _, start, stop int) { // callers ask ctx
		if width > longRow {
			eachLongSoftmax(ctx, w, out, x[:stop*width], start, width, f)
		} else {
			eachShortSoftmax(ctx, w, x[start*width:stop*width], start, width, f)
		}
	})
}

// eachShortSoftmax takes rows whose first has the given index.
func eachShortSoftmax[T float](ctx context.Context, w *workspace, x []T, index, width int, f softmaxVisitor[T]) {
	var largest [64]T
	for rows := range slices.Chunk(x, min(ceilDiv(2048, width), len(largest))*width) {
		scratch := w.area(forPartials, len(rows)*w.size)
		exponentials := cast[T](scratch)
		for i := range len(rows) / width {
			row := rows[i*width:][:width]
			largest[i] = largestOf(row)
			shift(exponentials[i*width:], row, largest[i])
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

func eachLongSoftmax[T float](ctx context.Context, w *workspace, out, x []T, first, width int, f softmaxVisitor[T]) {
	for index := first; index < len(x)/width; index++ {
		row, sum := x[index*width:][:width], 0.0
		largest := largestOf(row)
		var exponentials []T
		if out != nil {
			exponentials = out[index*width:][:width]
		}
		for start := 0; start < width; start += longRow {
			if ctx.Err() != nil {
				return
			}
			stop := min(start+longRow, width)
			scratch := w.area(forPartials, (stop-start)*w.size)
			shift(cast[T](scratch), row[start:stop], largest)
			w.inPlace(Exp, scratch)
			for _, value := range cast[T](scratch) {
				sum += float64(value)
			}
			if out != nil {
				copy(exponentials[start:], cast[T](scratch))
			}
		}
		f(index, row, exponentials, largest, sum)
	}
}

func largestOf[T float](row []T) T {
	largest := row[0]
	for _, value := range row {
		if value > largest { // a NaN reaches the sum by itself
			largest = value
		}
	}
	return largest
}

func shift[T float](dst, row []T, by T) {
	dst = dst[:len(row)]
	for i, value := range row {
		dst[i] = value - by
	}
}

func softmax[T float](ctx context.Context, out, x *tensor.Tensor, logarithm bool) {
	results := elements[T](out)
	eachSoftmax(ctx, results, elements[T](x), lastAxis(x), func(index int, row, exponentials []T, largest T, sum float64) {
		dst := results[index*len(row):][:len(row)]
		if logarithm {
			logSum := T(elementary.Log(sum))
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

func crossEntropy[T float](ctx context.Context, out, logits, labels *tensor.Tensor) error {
	return withLabels(ctx, logits, labels, func(first int, rows []T, classes []int64) {
		losses := elements[T](out)[first:]
		eachSoftmax(ctx, nil, rows, len(rows)/len(classes), func(i int, row, _ []T, largest T, sum float64) {
			switch certain := certainClass(row, largest); certain {
			case -1:
				losses[i] = T(elementary.Log(sum)) - (row[classes[i]] - largest)
			case classes[i]:
				losses[i] = 0
			default:
				losses[i] = largest
			}
		})
	})
}

func crossEntropyGradient[T float](ctx context.Context, out, gradient, logits, labels *tensor.Tensor) error {
	return withLabels(ctx, logits, labels, func(first int, rows []T, classes []int64) {
		width := len(rows) / len(classes)
		results, scales := elements[T](out)[first*width:], elements[T](gradient)[first:]
		eachSoftmax(ctx, results, rows, width, func(i int, row, exponentials []T, largest T, sum float64) {
			if certain := certainClass(row, largest); certain >= 0 {
				clear(exponentials)
				exponentials[certain], sum = 1, 1
			}
			dst, label, scale := results[i*width:][:len(exponentials)], classes[i], scales[i]
			atLabel := (exponentials[label]/T(sum) - 1) * scale
			for j, value := range exponentials {
				dst[j] = value / T(sum) * scale
			}
			dst[label] = atLabel
		})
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
