package catalog

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// wideningOps read a weight that is stored in a half type. Neither they nor their gradients leave a wide copy of it.
func wideningOps() []Op {
	widened := func(b builder, weight Value) Value { return b.cast(weight, tensor.Float32) }
	return []Op{{
		Name: "WideningMatMul", Operands: 2, Attrs: attrKinds{"transpose_b": ir.Bool},
		Doc:   "MatMul of a, which is float32, and the float16 or bfloat16 matrix b, cast to float32 and transposed first if asked.",
		Shape: single(wideningProductShape),
		Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
			return kernel.WideningMatMul(ctx, out[0], in[0], in[1], attrs.Bool("transpose_b"))
		},
		Decompose: func(b builder, c Call) []Value {
			return []Value{b.matMul(c.Operands[0], false, widened(b, c.Operands[1]), c.Attrs.Bool("transpose_b"))}
		},
		Gradient: byOperand(
			func(b builder, c Backward, g Value) Value {
				return b.with("WideningMatMul", Attrs{"transpose_b": !c.Attrs.Bool("transpose_b")}, g, c.Operands[1])
			},
			func(b builder, c Backward, g Value) Value {
				return b.cast(rightFactor(b, c, g), c.Operands[1].DType)
			}),
		Follow: followProduct,
	}}
}

func wideningProductShape(attrs Attrs, in []Type) (Type, error) {
	if in[0].DType != tensor.Float32 || !IsHalf(in[1].DType) || in[1].Rank() != 2 {
		return Type{}, invalid.Argument("the operands are %v and %v; they must be float32 values and a float16 or bfloat16 matrix", in[0], in[1])
	}
	return productShape(attrs, []Type{in[0], in[1].WithDType(tensor.Float32)})
}

// IsHalf reports whether a type is float16 or bfloat16.
func IsHalf(dtype tensor.DType) bool { return dtype == tensor.Float16 || dtype == tensor.BFloat16 }

// TakesDTypes reports whether the op's list of element types admits the operands.
func (op *Op) TakesDTypes(in []Type) bool { return op.checkDTypes(in) == nil }

// InferAnyDType runs the shape rule without the list of element types. If shards are uneven, it may give only the
// results of the first replica.
func (op *Op) InferAnyDType(attrs Attrs, in []Type, replicas int) ([]Type, error) {
	if op.Types != nil {
		return op.Types(op.complete(attrs), in, replicas)
	}
	in = slices.Clone(in)
	for i, t := range in {
		in[i] = t.Part(0, 1)
	}
	return op.Shape(op.complete(attrs), in)
}
