package customdevice

import (
	"cmp"
	"context"
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

func softmaxOps() []OpDef {
	return []OpDef{
		fused(softmax("Softmax", false, "The exponentials of a, scaled to sum to 1 along the last axis."), func(b *Builder, in []Buffer) Buffer {
			exponentials := b.Apply("Exp", nil, b.shifted(in[0]))
			return b.Apply("Div", nil, exponentials, b.alongRows("Sum", exponentials))
		}),
		fused(softmax("LogSoftmax", true, "The logarithm of Softmax."), func(b *Builder, in []Buffer) Buffer {
			shifted := b.shifted(in[0])
			return b.Apply("Sub", nil, shifted, b.Apply("Log", nil, b.alongRows("Sum", b.Apply("Exp", nil, shifted))))
		}),
		fused(OpDef{
			Name: "CrossEntropy", Operands: 2,
			Doc:   "For each row of logits a, minus its LogSoftmax at the integer label in b. A label out of range fails.",
			Shape: single(func(_ Attrs, in []Type) (Type, error) { return lossShape(in[0], in[1]) }),
			Kernel: func(ctx context.Context, _ Site, _ Attrs, in, out []*tensor.Tensor) error {
				return kernel.CrossEntropy(ctx, out[0], in[0], in[1])
			},
		}, func(b *Builder, in []Buffer) Buffer {
			picked := b.Apply("Where", nil, b.oneHot(in[0], in[1]), b.Apply("LogSoftmax", nil, b.atLimit(in[0])), b.zero(in[0]))
			return b.Apply("Neg", nil, b.Apply("Sum", lastAxis, picked))
		}),
		fused(OpDef{
			Name: "CrossEntropyGradient", Operands: 3,
			Doc:   "The gradient of logits b, given the gradient a of their CrossEntropy with labels c.",
			Shape: single(lossGradientShape),
			Kernel: func(ctx context.Context, _ Site, _ Attrs, in, out []*tensor.Tensor) error {
				return kernel.CrossEntropyGradient(ctx, out[0], in[0], in[1], in[2])
			},
		}, func(b *Builder, in []Buffer) Buffer {
			target := b.Apply("Cast", Attrs{"dtype": in[1].Type().DType}, b.oneHot(in[1], in[2]))
			return b.Apply("Mul", nil, b.Apply("Sub", nil, b.Apply("Softmax", nil, b.atLimit(in[1])), target), b.Apply("ExpandDims", lastAxis, in[0]))
		}),
	}
}

var lastAxis = Attrs{"axes": []int{-1}}

func softmax(name string, logarithm bool, doc string) OpDef {
	return OpDef{
		Name: name, Doc: doc, Operands: 1,
		Shape: single(func(_ Attrs, in []Type) (Type, error) { return in[0], checkLogits(in[0]) }),
		Kernel: func(ctx context.Context, _ Site, _ Attrs, in, out []*tensor.Tensor) error {
			return kernel.Softmax(ctx, out[0], in[0], logarithm)
		},
	}
}

func checkLogits(t Type) error {
	if len(t.Shape()) == 0 {
		return invalid.Argument("the logits are a scalar; they need a last axis of classes")
	}
	return supports(kernel.Exp, t.DType)
}

func lossShape(logits, labels Type) (Type, error) {
	if err := checkLogits(logits); err != nil {
		return Type{}, err
	}
	if rows := logits.Shape()[:len(logits.Shape())-1]; !labels.DType.IsInteger() || !labels.Shape().Equal(rows) {
		return Type{}, invalid.Argument("the labels are %v, but logits of shape %v need integer class numbers of shape %v", labels, logits.Shape(), rows)
	}
	return labels.withDType(logits.DType), nil
}

func lossGradientShape(_ Attrs, in []Type) (Type, error) {
	loss, err := lossShape(in[1], in[2])
	return in[1], cmp.Or(err, checkGradient(in[0], loss))
}

func (b *Builder) alongRows(reduction string, x Buffer) Buffer {
	return b.Apply("ExpandDims", lastAxis, b.Apply(reduction, lastAxis, x))
}

// shifted subtracts each row's maximum, after which no exponential overflows.
func (b *Builder) shifted(x Buffer) Buffer { return b.Apply("Sub", nil, x, b.alongRows("Max", x)) }

// atLimit turns a row with one logit of +∞ into the 0 and -∞s whose softmax is its limit.
func (b *Builder) atLimit(logits Buffer) Buffer {
	scalar := NewType(logits.Type().DType, nil)
	infinity := b.fill(scalar, math.Inf(1))
	infinite := b.Apply("Equal", nil, logits, infinity)
	certain := b.Apply("Equal", nil, b.alongRows("Sum", b.Apply("Cast", Attrs{"dtype": scalar.DType}, infinite)), b.fill(scalar, 1))
	limit := b.Apply("Where", nil, infinite, b.zero(logits), b.Apply("Sub", nil, logits, infinity))
	return b.Apply("Where", nil, certain, limit, logits)
}

func (b *Builder) oneHot(logits, labels Buffer) Buffer {
	shape := logits.Type().Shape()
	classes := b.Apply("Iota", Attrs{"length": shape[len(shape)-1]})
	checked := b.Apply("Gather", Attrs{"axis": 0}, classes, labels) // fails on a label out of range
	return b.Apply("Equal", nil, classes, b.Apply("ExpandDims", lastAxis, checked))
}
