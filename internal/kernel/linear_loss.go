package kernel

import (
	"context"
	"math"

	"github.com/lockstep/lockstep/internal/elementary"
	"github.com/lockstep/lockstep/tensor"
)

// A LinearLoss is the cross-entropy of the logits X·Weightᵀ. It holds those of a band of rows at a time.
type LinearLoss struct {
	X, Weight, Labels *tensor.Tensor

	// For the gradients: that of the losses, and where to put those of X and of the weight. The last may be nil.
	Outer, OfX, OfWeight *tensor.Tensor
}

// Run gives each row's loss, with the same bits whether or not it gives the gradients.
func (l *LinearLoss) Run(ctx context.Context, losses *tensor.Tensor) error {
	if losses.DType() == tensor.Float32 {
		return linearLoss(ctx, l, elements[float32](losses))
	}
	return linearLoss(ctx, l, elements[float64](losses))
}

// bandRows is the most rows that have their logits at a time. Each band reads the weight twice and adds to its gradient, so it
// must not be thin. That gradient is summed band by band, so a change here changes results.
const bandRows = 256

// Band returns the rows in each band of one round of labels.
func Band(labels int) int { return evenly(labels, bandRows, 1) }

func linearLoss[T float](ctx context.Context, l *LinearLoss, losses []T) error {
	classes, features := l.Weight.Shape()[0], l.Weight.Shape()[1]
	if l.OfWeight != nil && len(losses) == 0 {
		clear(l.OfWeight.Bytes())
	}
	w := takeWorkspace(l.X.DType())
	defer w.release()
	weight := matrix{data: l.Weight.Bytes(), stride: features}
	for done := 0; done < len(losses) && ctx.Err() == nil; {
		labels, err := w.checkedIndices(l.Labels, done, classes, ClassLabel)
		if err != nil {
			return err
		}
		for band := Band(len(labels)); len(labels) > 0 && ctx.Err() == nil; {
			rows, stride := min(band, len(labels)), spread(classes*w.size)/w.size
			logits := matrix{data: w.area(forPartials, rows*stride*w.size), stride: stride}
			x := matrix{data: l.X.Bytes()[done*features*w.size:], stride: features}
			w.multiply(ctx, weight.turned(), classes, features, strip{x, logits, rows}).run()
			var outer []T
			if l.Outer != nil {
				outer = elements[T](l.Outer)[done:]
			}
			bandLosses(ctx, losses[done:][:rows], logits, classes, labels, outer)
			if l.Outer != nil {
				ofX := matrix{data: l.OfX.Bytes()[done*features*w.size:], stride: features}
				w.multiply(ctx, weight, features, classes, strip{logits, ofX, rows}).run()
			}
			if l.OfWeight != nil {
				mul := w.multiply(ctx, x, features, rows, strip{logits.turned(), matrix{data: l.OfWeight.Bytes(), stride: features}, classes})
				mul.adds = done > 0
				mul.run()
			}
			done, labels = done+rows, labels[rows:]
		}
	}
	return ctx.Err()
}

// bandLosses gives the losses of some rows of logits. If outer is set, it replaces the logits with their gradients.
func bandLosses[T float](ctx context.Context, losses []T, logits matrix, classes int, labels []int64, outer []T) {
	_ = inParts(ctx, tensor.DTypeOf[T](), len(losses), 3*len(losses)*classes*elementCost, func(w *workspace, _, start, stop int) { // the caller asks ctx
		m, spare := rowMathOf[T](w), scratch[T](w, forPartials, classes/2)
		for i := start; i < stop && ctx.Err() == nil; i++ {
			row, label := cast[T](logits.data)[i*logits.stride:][:classes], labels[i]
			var total T
			losses[i], total = m.crossEntropy(row, spare, label)
			if outer != nil {
				atLabel := (row[label]/total - 1) * outer[i]
				m.applyScalar(Mul, row, row, outer[i]/total)
				row[label] = atLabel
			}
		}
	})
}

// crossEntropy returns a row's loss as [CrossEntropy] defines it. It leaves the softmax in the row, times the total.
func (m rowMath[T]) crossEntropy(row, spare []T, label int64) (loss, total T) {
	largest := m.fold(larger, row, spare)
	if certain := certainClass(row, largest); certain >= 0 {
		clear(row)
		row[certain] = 1
		if certain == label {
			return 0, 1
		}
		return T(math.Inf(1)), 1
	}
	behind := largest - row[label]
	m.applyScalar(expBelow, row, row, largest)
	total = m.fold(Add, row, spare)
	return T(elementary.Log(float64(total))) + behind, total
}
