package customdevice

import (
	"context"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

func matMulOps() []OpDef {
	return []OpDef{{
		Name: "MatMul", Operands: 2, Attrs: attrKinds{"transpose_a": AttrBool, "transpose_b": AttrBool},
		Doc:   "The products of the matrices in the last two axes of a and b, each transposed first if asked. The other axes broadcast.",
		Shape: single(productShape),
		Kernel: func(ctx context.Context, _ Site, attrs Attrs, in, out []*tensor.Tensor) error {
			return kernel.MatMul(ctx, out[0], in[0], in[1], attrs.Bool("transpose_a"), attrs.Bool("transpose_b"), kernel.Epilogue{})
		},
	}}
}

func productShape(attrs Attrs, in []Type) (Type, error) {
	if err := sameDType(in); err != nil {
		return Type{}, err
	}
	a, b := in[0].Shape(), in[1].Shape()
	if len(a) < 2 || len(b) < 2 {
		return Type{}, invalid.Argument("shapes %v and %v must both have at least two axes; reshape a vector to a row or a column", a, b)
	}
	rows, depthA := lastTwo(a, attrs.Bool("transpose_a"))
	depthB, columns := lastTwo(b, attrs.Bool("transpose_b"))
	if depthA != depthB {
		return Type{}, invalid.Argument("cannot multiply shapes %v and %v: the left side has %d columns, and the right side %d rows", a, b, depthA, depthB)
	}
	batch, ok := broadcastShapes(a[:len(a)-2], b[:len(b)-2])
	if !ok {
		return Type{}, invalid.Argument("the leading axes of shapes %v and %v do not broadcast", a, b)
	}
	return NewType(in[0].DType, append(batch, rows, columns)), supports(kernel.Mul, in[0].DType)
}

func lastTwo(shape tensor.Shape, swapped bool) (int, int) {
	if swapped {
		return shape[len(shape)-1], shape[len(shape)-2]
	}
	return shape[len(shape)-2], shape[len(shape)-1]
}
