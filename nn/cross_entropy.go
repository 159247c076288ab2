package nn

import (
	"cmp"
	"fmt"
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// IgnoredLabel is the label that [WeightedCrossEntropy] ignores by default. It is PyTorch's default ignore_index.
const IgnoredLabel = -100

// A CrossEntropyOption adjusts [WeightedCrossEntropy] and [WeightedLinearCrossEntropy].
type CrossEntropyOption func(*crossEntropy)

type crossEntropy struct {
	classes, ignored             int
	smoothing                    float64
	classWeights, exampleWeights *ops.Handle // nil if not given, since a zero Handle is a mistake
}

// WithIgnoredLabel sets the label whose positions have no weight, in place of [IgnoredLabel]. It need not be a class.
func WithIgnoredLabel(label int) CrossEntropyOption {
	return func(c *crossEntropy) { c.ignored = label }
}

// WithClassWeights takes a vector with a weight for each class, like PyTorch's weight argument.
func WithClassWeights(weights ops.Handle) CrossEntropyOption {
	return func(c *crossEntropy) { c.classWeights = &weights }
}

// WithExampleWeights weighs each example or position, for instance by a mask. The weights are shaped as for [Weigh].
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
	const name = "WeightedCrossEntropy"
	logits = widened(s, logits)
	if err := cmp.Or(s.Err(), targets.Err()); err != nil {
		return failedWeighted(s, name, err)
	}
	shape := logits.Type().Shape()
	if len(shape) == 0 {
		return failedWeighted(s, name, invalid.Argument("the logits are a scalar; they need a last axis of classes"))
	}
	c, err := newCrossEntropy(shape[len(shape)-1], options)
	switch soft := targets.DType().IsFloat() && targets.Type().Shape().Equal(shape); {
	case err != nil:
	case areLabelsOf(logits, targets):
		return c.ofLabels(s, logits, targets, givenLogits{})
	case !soft:
		err = invalid.Argument("the targets are %v, but logits %v need integer labels of shape %v, or probabilities of their own shape",
			targets.Type(), logits.Type(), shape[:len(shape)-1])
	case c.ignored != IgnoredLabel:
		err = invalid.Argument("the targets are probabilities, so none is the ignored label %d; give a mask to nn.WithExampleWeights", c.ignored)
	default:
		return c.ofProbabilities(s, logits, ops.Cast(s, targets, logits.DType()))
	}
	return failedWeighted(s, name, err)
}

// WeightedLinearCrossEntropy is [WeightedCrossEntropy] for integer labels and the logits x·weightᵀ. Like
// [ops.LinearCrossEntropy], it never holds them all.
func WeightedLinearCrossEntropy(s *ops.Scope, x, weight, labels ops.Handle, options ...CrossEntropyOption) Weighted {
	const name = "WeightedLinearCrossEntropy"
	x, weight = widened(s, x), widened(s, weight)
	if err := cmp.Or(s.Err(), labels.Err()); err != nil {
		return failedWeighted(s, name, err)
	}
	if len(weight.Type().Shape()) != 2 || !areLabelsOf(x, labels) {
		return failedWeighted(s, name, invalid.Argument("the input is %v, the weight %v and the labels %v; they must be [..., features], [classes, features] and integers of shape [...]",
			x.Type(), weight.Type(), labels.Type()))
	}
	c, err := newCrossEntropy(weight.Type().Shape()[0], options)
	if err != nil {
		return failedWeighted(s, name, err)
	}
	return c.ofLabels(s, x, labels, linearLogits{weight})
}

func areLabelsOf(x, labels ops.Handle) bool {
	shape := x.Type().Shape()
	return len(shape) > 0 && labels.DType().IsInteger() && labels.Type().Shape().Equal(shape[:len(shape)-1])
}

func newCrossEntropy(classes int, options []CrossEntropyOption) (*crossEntropy, error) {
	c := &crossEntropy{classes: classes, ignored: IgnoredLabel}
	option.Apply(c, options)
	switch {
	case !(c.smoothing >= 0 && c.smoothing <= 1):
		return nil, invalid.Argument("the label smoothing is %v; it must be from 0 to 1", c.smoothing)
	case c.classWeights != nil && c.classWeights.Err() == nil && !c.classWeights.Type().Shape().Equal(tensor.Shape{classes}):
		return nil, invalid.Argument("the class weights are %v; give one for each of the %d classes", c.classWeights.Type(), classes)
	}
	return c, nil
}

// ofLabels takes the loss as a mixture of the label's and an even target's. Only the first is weighed by the label's class.
func (c *crossEntropy) ofLabels(s *ops.Scope, x, labels ops.Handle, logits logitsOf) Weighted {
	wide := ops.Cast(s, labels, tensor.Int64) // which can hold the ignored label
	counted := ops.Cast(s, ops.NotEqual(s, wide, ops.Const(s, int64(c.ignored))), x.DType())
	if c.exampleWeights != nil {
		counted = ops.Mul(s, counted, weightsFor(s, counted, *c.exampleWeights))
	}
	labels = masked(s, wide, counted)
	assertBelow(s, labels, c.classes, fmt.Sprintf("each label is a class from 0 to %d, or the ignored %d; check the labels, or ignore another with nn.WithIgnoredLabel",
		c.classes-1, c.ignored))
	weights, classWeights := counted, c.weightsOfClasses(s, x)
	if c.classWeights != nil {
		weights = ops.Mul(s, counted, ops.Gather(s, classWeights, 0, labels))
	}
	if c.smoothing == 0 {
		return Weighted{weighed(s, logits.loss(s, masked(s, x, weights), labels), weights), weights}
	}
	x = masked(s, x, counted)
	own := logits.loss(s, x, labels)
	even := logits.surprise(s, x, labels, own, ops.Scale(s, classWeights, c.evenShare()))
	return Weighted{ops.Add(s, weighed(s, own, ops.Scale(s, weights, 1-c.smoothing)), weighed(s, even, counted)), weights}
}

func (c *crossEntropy) ofProbabilities(s *ops.Scope, logits, targets ops.Handle) Weighted {
	loss := func(s *ops.Scope, logits, targets ops.Handle) ops.Handle {
		if c.smoothing > 0 {
			targets = ops.MulAdd(s, targets, ops.Scalar(s, targets, 1-c.smoothing), ops.Scalar(s, targets, c.evenShare()))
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
func (c *crossEntropy) evenShare() float64 { return c.smoothing / float64(c.classes) }

// weightsOfClasses returns a vector of the type of like.
func (c *crossEntropy) weightsOfClasses(s *ops.Scope, like ops.Handle) ops.Handle {
	if c.classWeights == nil {
		return ops.Fill(s, like.DType(), 1, c.classes)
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

// logitsOf is a way to get logits from an input x.
type logitsOf interface {
	// loss returns the cross-entropy with labels that are all classes.
	loss(s *ops.Scope, x, labels ops.Handle) ops.Handle
	// surprise is the function of that name, for a factor for each class. It is given what loss returned.
	surprise(s *ops.Scope, x, labels, loss, factors ops.Handle) ops.Handle
}

// givenLogits are x itself.
type givenLogits struct{}

func (givenLogits) loss(s *ops.Scope, x, labels ops.Handle) ops.Handle {
	return ops.CrossEntropy(s, x, labels)
}

func (givenLogits) surprise(s *ops.Scope, x, _, _, factors ops.Handle) ops.Handle {
	return surprise(s, x, factors)
}

// linearLogits are x·weightᵀ.
type linearLogits struct{ weight ops.Handle }

func (l linearLogits) loss(s *ops.Scope, x, labels ops.Handle) ops.Handle {
	return ops.LinearCrossEntropy(s, x, l.weight, labels)
}

// surprise needs no logits. Minus a class's log-probability is the label's loss, plus the label's logit less its own, and
// the sum of those differences is one product with x.
func (l linearLogits) surprise(s *ops.Scope, x, labels, loss, factors ops.Handle) ops.Handle {
	total := ops.Sum(s, factors)
	mixed := ops.Reshape(s, ops.MatMul(s, ops.Reshape(s, factors, 1, -1), l.weight), -1)
	difference := ops.Sub(s, ops.Mul(s, total, ops.Gather(s, l.weight, 0, labels)), mixed)
	return ops.MulAdd(s, total, loss, ops.Sum(s, ops.Mul(s, x, difference), -1))
}
