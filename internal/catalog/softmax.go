package catalog

import (
	"cmp"
	"context"
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// softmaxOps work on rows of logits, along the last axis.
func softmaxOps() []Op {
	return []Op{
		fused(softmax(false, Op{
			Name: "Softmax", Doc: "The exponentials of a, scaled to sum to 1 along the last axis.",
			Func:     "Softmax(logits) turns logits into probabilities along the last axis.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.throughSoftmax(g, c.Results[0]) }),
		}), func(b builder, in []Value) Value {
			exponentials := b.op("Exp", b.shifted(in[0]))
			return b.op("Div", exponentials, b.alongRows("Sum", exponentials))
		}),
		fused(softmax(true, Op{
			Name: "LogSoftmax", Doc: "The logarithm of Softmax.",
			Func: "LogSoftmax(logits) returns the logarithm of [Softmax], without its underflow.",
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.op("Sub", g, b.op("Mul", b.op("Exp", c.Results[0]), b.alongRows("Sum", g)))
			}),
		}), func(b builder, in []Value) Value {
			shifted := b.shifted(in[0])
			return b.op("Sub", shifted, b.op("Log", b.alongRows("Sum", b.op("Exp", shifted))))
		}),
		fused(Op{
			Name: "CrossEntropy", Operands: 2, DTypes: takes(floats),
			Doc: "For each row of logits a, minus its LogSoftmax at the integer label in b. A label out of range fails.",
			Func: "CrossEntropy(logits, labels) returns each example's loss, from logits of shape [..., classes] and integer labels of shape [...].\n" +
				"A label out of range is an error.",
			Shape: single(func(_ Attrs, in []Type) (Type, error) { return lossShape(in[0], in[1]) }),
			Kernel: func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
				return kernel.CrossEntropy(ctx, out[0], in[0], in[1])
			},
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.op("CrossEntropyGradient", g, c.Operands[0], c.Operands[1])
			}),
			Follow: func(f Flow) (int, bool) { return f.throughAxes(-1) },
		}, func(b builder, in []Value) Value {
			picked := b.masked(b.oneHot(in[0], in[1]), b.op("LogSoftmax", b.atLimit(in[0])))
			return b.op("Neg", b.with("Sum", lastAxis, picked))
		}),
		fused(Op{
			Name: "CrossEntropyGradient", Operands: 3, DTypes: takes(floats, floats),
			Doc:   "The gradient of logits b, given the gradient a of their CrossEntropy with labels c.",
			Shape: single(lossGradientShape),
			Kernel: func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
				return kernel.CrossEntropyGradient(ctx, out[0], in[0], in[1], in[2])
			},
			Gradient: byOperand(
				func(b builder, c Backward, g Value) Value {
					unscaled := b.op("CrossEntropyGradient", b.fillLike(c.Operands[0], 1), c.Operands[1], c.Operands[2])
					return b.with("Sum", lastAxis, b.op("Mul", g, unscaled))
				},
				func(b builder, c Backward, g Value) Value {
					scaled := b.op("Mul", g, b.with("ExpandDims", lastAxis, c.Operands[0]))
					return b.throughSoftmax(scaled, b.op("Softmax", c.Operands[1]))
				}),
		}, func(b builder, in []Value) Value {
			target := b.cast(b.oneHot(in[1], in[2]), in[1].DType)
			return b.op("Mul", b.op("Sub", b.op("Softmax", b.atLimit(in[1])), target), b.with("ExpandDims", lastAxis, in[0]))
		}),
	}
}

var lastAxis = Attrs{"axes": []int{-1}}

func softmax(logarithm bool, op Op) Op {
	op.Operands, op.DTypes = 1, takes(floats)
	op.Shape = single(func(_ Attrs, in []Type) (Type, error) { return in[0], checkLogits(in[0]) })
	op.Kernel = func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
		return kernel.Softmax(ctx, out[0], in[0], logarithm)
	}
	op.Follow = withinRows
	return op
}

// withinRows is the Follow of an op that combines the elements along the last axis, and keeps that.
func withinRows(f Flow) (axis int, combines bool) {
	return f.Operands[0].Axis, f.Operands[0].Axis == -1
}

func checkLogits(t Type) error {
	if t.Rank() == 0 {
		return invalid.Argument("the logits are a scalar; they need a last axis of classes")
	}
	return nil
}

func lossShape(logits, labels Type) (Type, error) {
	if err := checkLogits(logits); err != nil {
		return Type{}, err
	}
	if rows := logits.Shape()[:logits.Rank()-1]; !labels.DType.IsInteger() || !labels.Shape().Equal(rows) {
		return Type{}, invalid.Argument("the labels are %v, but logits of shape %v need integer class numbers of shape %v", labels, logits.Shape(), rows)
	}
	return labels.WithDType(logits.DType), nil
}

func lossGradientShape(_ Attrs, in []Type) (Type, error) {
	loss, err := lossShape(in[1], in[2])
	return in[1], cmp.Or(err, checkGradient(in[0], loss))
}

func (b builder) alongRows(reduction string, x Value) Value {
	return b.with("ExpandDims", lastAxis, b.with(reduction, lastAxis, x))
}

// shifted subtracts each row's maximum, after which no exponential overflows.
func (b builder) shifted(x Value) Value { return b.op("Sub", x, b.alongRows("Max", x)) }

func (b builder) throughSoftmax(g, probabilities Value) Value {
	return b.op("Mul", probabilities, b.op("Sub", g, b.alongRows("Sum", b.op("Mul", g, probabilities))))
}

// atLimit turns a row with one logit of +∞ into the 0 and -∞s whose softmax is its limit.
func (b builder) atLimit(logits Value) Value {
	infinity := b.scalar(logits, math.Inf(1))
	infinite := b.op("Equal", logits, infinity)
	certain := b.op("Equal", b.alongRows("Sum", b.cast(infinite, logits.DType)), b.scalar(logits, 1))
	limit := b.op("Where", infinite, b.scalar(logits, 0), b.op("Sub", logits, infinity))
	return b.op("Where", certain, limit, logits)
}

func (b builder) oneHot(logits, labels Value) Value {
	classes := b.with("Iota", Attrs{"length": logits.Dim(-1)})
	checked := b.with("Gather", Attrs{"axis": 0}, classes, labels) // fails on a label out of range
	return b.op("Equal", classes, b.with("ExpandDims", lastAxis, checked))
}
