package catalog

import (
	"context"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// linearLossOps join a model's last product with its loss, so that the logits are never whole.
func linearLossOps() []Op {
	return []Op{
		fused(Op{
			Name: "LinearCrossEntropy", Operands: 3, DTypes: takes(floats),
			Doc: "The CrossEntropy, with labels c, of the logits that are a times the transpose of the matrix b.",
			Func: "LinearCrossEntropy(x, weight, labels) returns the [CrossEntropy] of the logits x·weightᵀ, for x of shape [..., features] and a weight\n" +
				"of shape [classes, features]. Neither it nor its gradient holds the logits of more than a few hundred rows at a time.",
			Shape: single(func(_ Attrs, in []Type) (Type, error) { return linearLossShape(in) }),
			Kernel: func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
				l := kernel.LinearLoss{X: in[0], Weight: in[1], Labels: in[2]}
				return l.Run(ctx, out[0])
			},
			Gradient: func(b builder, c Backward) []Value {
				results := 2
				if c.Wanted[1] {
					results++
				}
				x, weight, labels := c.Operands[0], c.Operands[1], c.Operands[2]
				return b.Emit(results, "LinearCrossEntropyGradient", Attrs{"weight": c.Wanted[1]}, x, weight, labels, c.Gradients[0])[1:]
			},
			Follow: func(f Flow) (int, bool) {
				axis, combines := f.throughAxes(-1)
				return axis, combines || f.Operands[1].Axis != 0
			},
		}, func(b builder, in []Value) Value {
			return b.op("ReshapeLike", b.op("CrossEntropy", b.logits(in), b.reshape(in[2], -1)), in[2])
		}),
		{
			Name: "LinearCrossEntropyGradient", Operands: 4, Attrs: attrKinds{"weight": ir.Bool}, DTypes: takes(floats),
			Doc: "LinearCrossEntropy of the first three operands, the gradient of a, and if weight is set that of b. " +
				"The fourth operand is the gradient of the losses.",
			Shape: linearLossGradientShapes,
			Kernel: func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
				l := kernel.LinearLoss{X: in[0], Weight: in[1], Labels: in[2], Outer: in[3], OfX: out[1]}
				if len(out) > 2 {
					l.OfWeight = out[2]
				}
				return l.Run(ctx, out[0])
			},
			Decompose: decomposeLinearLossGradient,
			Subsumes:  "LinearCrossEntropy",
		},
	}
}

func linearLossShape(in []Type) (Type, error) {
	x, weight := in[0], in[1]
	if err := sameDType(in[:2]); err != nil {
		return Type{}, err
	}
	if x.Rank() == 0 || weight.Rank() != 2 || weight.Dim(1) != x.Dim(-1) || weight.Shape().Len() == 0 {
		return Type{}, invalid.Argument("the input is %v and the weight %v; they must be [..., features] and [classes, features], with some of both", x, weight)
	}
	return lossShape(replaceAxis(x, x.Rank()-1, weight.Dim(0)), in[2])
}

func linearLossGradientShapes(attrs Attrs, in []Type) ([]Type, error) {
	losses, err := linearLossShape(in)
	if err != nil {
		return nil, err
	}
	results := []Type{losses, in[0]}
	if attrs.Bool("weight") {
		results = append(results, in[1])
	}
	return results, checkGradient(in[3], losses)
}

// logits returns those of a linear loss's operands, as a matrix.
func (b builder) logits(in []Value) Value {
	return b.matMul(b.reshape(in[0], -1, in[0].Dim(-1)), false, in[1], true)
}

func decomposeLinearLossGradient(b builder, c Call) []Value {
	x, weight, logits, labels := c.Operands[0], c.Operands[1], b.logits(c.Operands), b.reshape(c.Operands[2], -1)
	ofLogits := b.op("CrossEntropyGradient", b.reshape(c.Operands[3], -1), logits, labels)
	results := []Value{
		b.op("ReshapeLike", b.op("CrossEntropy", logits, labels), c.Operands[2]),
		b.op("ReshapeLike", b.matMul(ofLogits, false, weight, false), x),
	}
	if c.Attrs.Bool("weight") {
		results = append(results, b.matMul(ofLogits, true, b.reshape(x, -1, x.Dim(-1)), false))
	}
	return results
}
