package train

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// Correct reports for each example whether its largest logit is at its label. Its mean is the accuracy. An ignored
// label is never correct, so leave those out with nn.Weigh.
func Correct(s *ops.Scope, logits, labels ops.Handle) ops.Handle {
	predicted := ops.ArgMax(s, logits, -1)
	return ops.Equal(s, predicted, labelsLike(s, "Correct", predicted, logits, labels))
}

// CorrectInTop is [Correct] for the top-k accuracy: it reports whether the label is among the k largest logits. Of equal logits the
// earlier ranks higher, so ties never make more than k classes correct.
func CorrectInTop(s *ops.Scope, logits, labels ops.Handle, k int) ops.Handle {
	if k < 1 {
		return s.Fail("CorrectInTop", invalid.Argument("k is %d; it must be 1 or more", k))
	}
	if shape := logits.Type().ShapeOn(0); len(shape) > 0 {
		k = min(k, shape[len(shape)-1])
	}
	_, top := ops.TopK(s, logits, -1, k)
	wanted := labelsLike(s, "CorrectInTop", ops.Max(s, top, -1), logits, labels)
	hits := ops.Sum(s, ops.Cast(s, ops.Equal(s, top, ops.ExpandDims(s, wanted, -1)), tensor.Int32), -1)
	return ops.Greater(s, hits, ops.Scalar(s, hits, 0))
}

// labelsLike returns the labels in the type of the classes that were predicted from the logits, whose shape they must have.
func labelsLike(s *ops.Scope, op string, predicted, logits, labels ops.Handle) ops.Handle {
	wanted := ops.Cast(s, labels, tensor.Int64)
	if s.Err() == nil && (!labels.DType().IsInteger() || !predicted.Type().Fits(wanted.Type())) {
		return s.Fail(op, invalid.Argument("the labels are %v, but logits %v need one integer class number for each row", labels.Type(), logits.Type()))
	}
	if shape := logits.Type().ShapeOn(0); s.Err() == nil && shape[len(shape)-1] == 1 { // which would make 0 the prediction for all
		ops.Assert(s, ops.Less(s, wanted, ops.Scalar(s, wanted, 1)), "one logit stands for one class, whose label is 0; for a binary classifier, compare ops.Greater of the logit and 0 with the label")
	}
	return wanted
}
