package nn

import (
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// IgnoredLabel is the label that [WeightedCrossEntropy] ignores unless it is told another, as PyTorch does.
const IgnoredLabel = -100

// A CrossEntropyOption adjusts [WeightedCrossEntropy].
type CrossEntropyOption func(*crossEntropy)

type crossEntropy struct {
	ignored                      int
	smoothing                    float64
	classWeights, exampleWeights *ops.Handle // nil if not given, since a zero Handle is a mistake
}

// WithIgnoredLabel sets the label whose positions have no weight, in place of [IgnoredLabel]. It need not be a class.
func WithIgnoredLabel(label int) CrossEntropyOption {
	return func(c *crossEntropy) { c.ignored = label }
}

// WithClassWeights gives each class a weight, from a vector of one for each.
func WithClassWeights(weights ops.Handle) CrossEntropyOption {
	return func(c *crossEntropy) { c.classWeights = &weights }
}

// WithExampleWeights multiplies each position's term and weight by weights that [Weigh] would take, such as a mask.
func WithExampleWeights(weights ops.Handle) CrossEntropyOption {
	return func(c *crossEntropy) { c.exampleWeights = &weights }
}

// WithLabelSmoothing spreads a share of each target, from 0 to 1, evenly over all classes.
func WithLabelSmoothing(share float64) CrossEntropyOption {
	return func(c *crossEntropy) { c.smoothing = share }
}

// WeightedCrossEntropy is PyTorch's cross_entropy, for logits of shape [..., classes]. The targets are integer labels of
// shape [...], or probabilities of the logits' shape.
//
// As in PyTorch, a label's weight is that of its class, or 0 if it is ignored, and a row of probabilities has a weight
// of 1 whatever the classes' are. The logits and targets of a position that is ignored, or whose example weight is 0, may be anything.
func WeightedCrossEntropy(s *ops.Scope, logits, targets ops.Handle, options ...CrossEntropyOption) Weighted {
	c := newCrossEntropy(options)
	logits = widened(s, logits)
	if err := c.check(s, logits, targets); err != nil {
		return failedWeighted(s, "WeightedCrossEntropy", err)
	}
	if targets.DType().IsFloat() {
		return c.ofProbabilities(s, logits, ops.Cast(s, targets, logits.DType()))
	}
	return c.ofLabels(s, logits, targets)
}

func newCrossEntropy(options []CrossEntropyOption) *crossEntropy {
	c := &crossEntropy{ignored: IgnoredLabel}
	option.Apply(c, options)
	return c
}

func (c *crossEntropy) check(s *ops.Scope, logits, targets ops.Handle) error {
	if s.Err() != nil {
		return s.Err()
	}
	if targets.Err() != nil {
		return targets.Err()
	}
	shape, soft := logits.Type().Shape(), targets.DType().IsFloat()
	if len(shape) == 0 {
		return invalid.Argument("the logits are a scalar; they need a last axis of classes")
	}
	rows, classes := shape[:len(shape)-1], shape[len(shape)-1]
	switch {
	case soft && !targets.Type().Shape().Equal(shape) || !soft && (!targets.DType().IsInteger() || !targets.Type().Shape().Equal(rows)):
		return invalid.Argument("the targets are %v, but logits %v need integer labels of shape %v, or probabilities of their own shape", targets.Type(), logits.Type(), rows)
	case soft && c.ignored != IgnoredLabel:
		return invalid.Argument("the targets are probabilities, so none is the ignored label %d; give a mask to nn.WithExampleWeights", c.ignored)
	}
	return c.checkOptions(classes)
}

func (c *crossEntropy) checkOptions(classes int) error {
	switch {
	case !(c.smoothing >= 0 && c.smoothing <= 1):
		return invalid.Argument("the label smoothing is %v; it must be from 0 to 1", c.smoothing)
	case c.classWeights != nil && c.classWeights.Err() == nil && !c.classWeights.Type().Shape().Equal(tensor.Shape{classes}):
		return invalid.Argument("the class weights are %v; give one for each of the %d classes", c.classWeights.Type(), classes)
	}
	return nil
}

// ofLabels takes the loss as a mixture of the label's and a uniform target's. Only the first is weighed by the label's class.
func (c *crossEntropy) ofLabels(s *ops.Scope, logits, labels ops.Handle) Weighted {
	wide := ops.Cast(s, labels, tensor.Int64) // which can hold the ignored label
	counted := ops.Cast(s, ops.NotEqual(s, wide, ops.Const(s, int64(c.ignored))), logits.DType())
	if c.exampleWeights != nil {
		counted = ops.Mul(s, counted, weightsFor(s, counted, *c.exampleWeights))
	}
	labels = masked(s, wide, counted)
	weights, classWeights := counted, c.weightsOfClasses(s, logits)
	if c.classWeights != nil {
		weights = ops.Mul(s, counted, ops.Gather(s, classWeights, 0, labels))
	}
	if c.smoothing == 0 {
		return Weighted{weighed(s, ops.CrossEntropy(s, masked(s, logits, weights), labels), weights), weights}
	}
	logits = masked(s, logits, counted)
	own := weighed(s, ops.CrossEntropy(s, logits, labels), ops.Scale(s, weights, 1-c.smoothing))
	even := surprise(s, logits, ops.Scale(s, classWeights, c.evenShare(logits)))
	return Weighted{ops.Add(s, own, weighed(s, even, counted)), weights}
}

func (c *crossEntropy) ofProbabilities(s *ops.Scope, logits, targets ops.Handle) Weighted {
	loss := func(s *ops.Scope, logits, targets ops.Handle) ops.Handle {
		if c.smoothing > 0 {
			targets = ops.MulAdd(s, targets, ops.Scalar(s, targets, 1-c.smoothing), ops.Scalar(s, targets, c.evenShare(logits)))
		}
		if c.classWeights != nil {
			targets = ops.Mul(s, targets, c.weightsOfClasses(s, logits))
		}
		return surprise(s, logits, targets)
	}
	if c.exampleWeights != nil {
		return Masked(s, loss, logits, targets, *c.exampleWeights)
	}
	terms := loss(s, logits, targets)
	return Weighted{terms, ops.FillLike(s, terms, 1)}
}

// evenShare returns the probability that smoothing gives each class.
func (c *crossEntropy) evenShare(logits ops.Handle) float64 {
	shape := logits.Type().Shape()
	if len(shape) == 0 { // the step has failed
		return 0
	}
	return c.smoothing / float64(shape[len(shape)-1])
}

// weightsOfClasses returns a vector of the type of like, or a scalar 1 if none was given.
func (c *crossEntropy) weightsOfClasses(s *ops.Scope, like ops.Handle) ops.Handle {
	if c.classWeights == nil {
		return ops.Scalar(s, like, 1)
	}
	return checkedWeights(s, *c.classWeights, like.DType())
}

// surprise returns minus the sum of each row's log-probabilities times their factors. A class with a factor of 0 may have a
// logit of -∞. No finite one is replaced, which the factors' gradient needs.
func surprise(s *ops.Scope, logits, factors ops.Handle) ops.Handle {
	logs := ops.LogSoftmax(s, logits)
	defined := ops.Or(s, isNotZero(s, factors), ops.NotEqual(s, logs, ops.Scalar(s, logs, math.Inf(-1))))
	return ops.Neg(s, ops.Sum(s, ops.Mul(s, factors, ops.Where(s, defined, logs, ops.Scalar(s, logs, 0))), -1))
}
