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
		if !targets.DType().IsInteger() {
			targets = ops.ArgMax(s, targets, -1)
		}
		return train.Correct(s, logits, targets)
	}},
	binaryCrossEntropy: {nn.BinaryCrossEntropy, func(s *ops.Scope, logits, targets ops.Handle) ops.Handle {
		return ops.Equal(s, ops.Greater(s, logits, ops.Scalar(s, logits, 0)), ops.Greater(s, targets, ops.Scalar(s, targets, 0.5)))
	}},
	"squared-error": {nn.SquaredError, nil},
}

// classLoss takes labels, or a probability for each class.
func classLoss(s *ops.Scope, logits, targets ops.Handle) ops.Handle {
	if targets.DType().IsInteger() {
		return ops.CrossEntropy(s, logits, targets)
	}
	return nn.WeightedCrossEntropy(s, logits, targets).Terms()
}

// measure returns a comparison of the model's predictions with the targets: in the weighted form if some are ignored,
// and else in the plain one. The other is nil.
func (t *trainer) measure(data examples, compare comparison) (train.Measure, train.WeightedMeasure) {
	predict := func(s *ops.Scope, fields []ops.Handle) (predictions, targets ops.Handle) {
		inputs := slices.Clone(fields[:len(fields)-1])
		if dtype := t.network.inputs[0].DType; data.pixels && dtype.IsFloat() {
			inputs[0] = ops.Cast(s, scalePixels(s, inputs[0]), dtype)
		}
		predictions = t.network.forward(s, inputs)[0]
		return predictions, t.targetsFor(s, predictions, fields[len(fields)-1])
	}
	if !data.ignores {
		return func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			predictions, targets := predict(s, fields)
			return compare(s, predictions, targets)
		}, nil
	}
	return nil, func(s *ops.Scope, fields []ops.Handle) nn.Weighted {
		predictions, targets := predict(s, fields)
		return nn.Masked(s, compare, predictions, targets, ops.NotEqual(s, targets, ops.Scalar(s, targets, nn.IgnoredLabel)))
	}
}

// targetsFor gives the targets the type and shape that the loss needs, where they differ only by axes of length 1.
func (t *trainer) targetsFor(s *ops.Scope, predictions, targets ops.Handle) ops.Handle {
	have, _ := targets.Shape() // after a failure, the ops below fail too
	want, _ := predictions.Shape()
	if s.Err() != nil {
		return targets
	}
	fits := func(shape tensor.Shape) bool {
		isOne := func(length int) bool { return length == 1 }
		return len(shape) > 0 && shape[0] == have[0] && slices.Equal(slices.DeleteFunc(slices.Clone(have[1:]), isOne), slices.DeleteFunc(slices.Clone(shape[1:]), isOne))
	}
	switch isForClasses := t.loss == crossEntropy; {
	case isForClasses && len(want) > 0 && want[len(want)-1] == 1:
		return s.Fail("--loss", fmt.Errorf("the model gives %v, which is one class; choose binary-cross-entropy or squared-error", predictions.Type()))
	case isForClasses && len(want) > 1 && fits(want[:len(want)-1]):
		return asLabels(s, ops.Reshape(s, targets, append([]int{-1}, want[1:len(want)-1]...)...))
	case fits(want):
		return ops.Cast(s, ops.ReshapeLike(s, targets, predictions), predictions.DType())
	}
	return s.Fail("--loss", fmt.Errorf("the model's first output is %v and the targets are %v on each replica; cross-entropy takes a label for each row along "+
		"the output's last axis, and the other losses a target for each element", predictions.Type(), targets.Type()))
}

func asLabels(s *ops.Scope, targets ops.Handle) ops.Handle {
	if targets.DType().IsInteger() {
		return targets
	}
	labels := ops.Cast(s, targets, tensor.Int64)
	ops.Assert(s, ops.Equal(s, ops.Cast(s, labels, targets.DType()), targets), "labels are whole numbers; for other targets, choose --loss squared-error")
	return labels
}
