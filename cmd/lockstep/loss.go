package main

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

// A comparison gives a number for each target.
type comparison = func(s *ops.Scope, predictions, targets ops.Handle) ops.Handle

// An objective is a choice of --loss.
type objective struct {
	loss    comparison
	correct comparison // nil for a regression
}

const (
	crossEntropy       = "cross-entropy"
	binaryCrossEntropy = "binary-cross-entropy"
)

var objectives = map[string]*objective{
	crossEntropy: {classLoss, func(s *ops.Scope, logits, targets ops.Handle) ops.Handle {
		return train.Correct(s, logits, classesOf(s, targets))
	}},
	binaryCrossEntropy: {nn.BinaryCrossEntropy, func(s *ops.Scope, logits, targets ops.Handle) ops.Handle {
		return ops.Equal(s, ops.Greater(s, logits, ops.Scalar(s, logits, 0)), isPositive(s, targets))
	}},
	"squared-error": {nn.SquaredError, nil},
}

// classesOf takes labels, or a probability for each class.
func classesOf(s *ops.Scope, targets ops.Handle) ops.Handle {
	if targets.DType().IsInteger() {
		return targets
	}
	return ops.ArgMax(s, targets, -1)
}

func isPositive(s *ops.Scope, targets ops.Handle) ops.Handle {
	return ops.Greater(s, targets, ops.Scalar(s, targets, 0.5))
}

// classLoss takes labels, or a probability for each class.
func classLoss(s *ops.Scope, logits, targets ops.Handle) ops.Handle {
	if targets.DType().IsInteger() {
		return ops.CrossEntropy(s, logits, targets)
	}
	return nn.WeightedCrossEntropy(s, logits, targets).Terms()
}

// setLoss gives a job the loss, which also reports the metrics. It has weights if some labels are ignored.
func (t *trainer) setLoss(job *train.Job, ignores bool) {
	predict := func(s *ops.Scope, fields []ops.Handle) (predictions, targets ops.Handle) {
		inputs := slices.Clone(fields[:len(fields)-1])
		if dtype := t.network.inputs[0].DType; dtype.IsFloat() && inputs[0].DType() == tensor.Uint8 { // only IDX files leave that to the replicas
			inputs[0] = ops.Cast(s, scalePixels(s, inputs[0]), dtype)
		}
		return t.align(s, t.network.forward(s, inputs)[0], fields[len(fields)-1])
	}
	loss := objectives[t.loss].loss
	if !ignores {
		job.Loss = func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			predictions, targets := predict(s, fields)
			t.report(s, predictions, targets, func(compare comparison) nn.Weighted {
				return nn.Weigh(s, compare(s, predictions, targets), ops.Const(s, 1))
			})
			return loss(s, predictions, targets)
		}
		return
	}
	job.WeightedLoss = func(s *ops.Scope, fields []ops.Handle) nn.Weighted {
		predictions, targets := predict(s, fields)
		mean := func(compare comparison) nn.Weighted {
			return nn.Masked(s, compare, predictions, targets, ops.NotEqual(s, targets, ops.Scalar(s, targets, nn.IgnoredLabel)))
		}
		t.report(s, predictions, targets, mean)
		return mean(loss)
	}
}

// align returns the predictions and the targets in the types and shapes that the loss needs. Axes of length 1 do not count.
func (t *trainer) align(s *ops.Scope, predictions, targets ops.Handle) (_, _ ops.Handle) {
	have, _ := targets.Shape()
	want, _ := predictions.Shape()
	if s.Err() != nil {
		return predictions, targets
	}
	fits := func(shape tensor.Shape) bool {
		isOne := func(length int) bool { return length == 1 }
		return len(shape) > 0 && shape[0] == have[0] && slices.Equal(slices.DeleteFunc(slices.Clone(have[1:]), isOne), slices.DeleteFunc(slices.Clone(shape[1:]), isOne))
	}
	rank := len(want)
	switch isForClasses := t.loss == crossEntropy; {
	case isForClasses && (rank < 2 || want[rank-1] == 1):
		return predictions, s.Fail("--loss", misfitError{fmt.Errorf("the model gives %v, which is one class; choose binary-cross-entropy or squared-error as --loss", predictions.Type())})
	case isForClasses && fits(want[:rank-1]):
		return predictions, t.asLabels(s, ops.Reshape(s, targets, append([]int{-1}, want[1:rank-1]...)...), want[rank-1])
	case isForClasses && rank > 2 && fits(slices.Concat(want[:1], want[2:])): // PyTorch's layout, with the classes before the positions
		order := []int{0}
		for axis := 2; axis < rank; axis++ {
			order = append(order, axis)
		}
		return t.align(s, ops.Transpose(s, predictions, append(order, 1)...), targets)
	case fits(want):
		targets = ops.Cast(s, ops.ReshapeLike(s, targets, predictions), predictions.DType())
		if isForClasses {
			assertProbabilities(s, targets)
		}
		return predictions, targets
	}
	return predictions, s.Fail("--loss", misfitError{fmt.Errorf("--loss %s: for each example, the model's first output has the shape %v and the targets %v; cross-entropy takes a label "+
		"for each row along the output's last axis, and the other losses a target for each element", t.loss, want[min(rank, 1):], have[1:])})
}

func assertProbabilities(s *ops.Scope, targets ops.Handle) {
	const slack = 0.02 // for probabilities that were rounded
	sums := ops.Sum(s, targets, -1)
	isOne := ops.Less(s, ops.Abs(s, ops.Sub(s, sums, ops.Scalar(s, sums, 1))), ops.Scalar(s, sums, slack))
	ops.Assert(s, ops.And(s, isOne, ops.GreaterEqual(s, ops.Min(s, targets, -1), ops.Scalar(s, sums, 0))),
		"targets with the output's shape are probabilities that add up to 1 along its last axis; give labels instead, or choose another --loss")
}

// asLabels checks the test's labels too, so that training is not spent before a bad one is found.
func (t *trainer) asLabels(s *ops.Scope, targets ops.Handle, classes int) ops.Handle {
	for _, e := range []examples{t.training, t.test} {
		if err := e.labels.checkClasses(classes); err != nil {
			return s.Fail("--loss", misfitError{err})
		}
	}
	if targets.DType().IsInteger() {
		return targets
	}
	labels := ops.Cast(s, targets, tensor.Int64)
	ops.Assert(s, ops.Equal(s, ops.Cast(s, labels, targets.DType()), targets), "labels are whole numbers; for other targets, choose --loss squared-error")
	return labels
}
