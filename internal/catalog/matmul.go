package catalog

import (
	"cmp"
	"context"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

func matMulOps() []Op {
	return []Op{product(matMul, Op{
		Name: "MatMul", Operands: 2, Attrs: attrKinds{"transpose_a": ir.Bool, "transpose_b": ir.Bool}, DTypes: takes(numbers),
		Doc:   "The products of the matrices in the last two axes of a and b, each transposed first if asked. The other axes broadcast.",
		Shape: single(productShape), Gradient: byOperand(leftFactor, rightFactor), Follow: followProduct, Transposes: transposes,
	})}
}

// product completes the record of an op whose kernel can take an epilogue.
func product(compute Product, op Op) Op {
	op.Product = compute
	op.Kernel = func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
		return compute(ctx, attrs, out[0], in[0], in[1], kernel.Epilogue{})
	}
	return op
}

func matMul(ctx context.Context, attrs Attrs, out, a, b *tensor.Tensor, epilogue kernel.Epilogue) error {
	left, right := transposes(attrs)
	return kernel.MatMul(ctx, out, kernel.FactorOf(kernel.ViewOf(a), left), kernel.FactorOf(kernel.ViewOf(b), right), epilogue)
}

func transposes(attrs Attrs) (left, right bool) {
	return attrs.Bool("transpose_a"), attrs.Bool("transpose_b")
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
	return ir.NewType(in[0].DType, append(batch, rows, columns)), nil
}

func lastTwo(shape tensor.Shape, swapped bool) (int, int) {
	if swapped {
		return shape[len(shape)-1], shape[len(shape)-2]
	}
	return shape[len(shape)-2], shape[len(shape)-1]
}

//go:noinline
func (b builder) matMul(x Value, transposeX bool, y Value, transposeY bool) Value { // inlined into every rule, it would make each program larger
	return b.with("MatMul", Attrs{"transpose_a": transposeX, "transpose_b": transposeY}, x, y)
}

func leftFactor(b builder, c Backward, g Value) Value {
	right, transposed := c.Operands[1], c.Attrs.Bool("transpose_b")
	if c.Attrs.Bool("transpose_a") {
		return b.matMul(right, transposed, g, true)
	}
	return b.matMul(g, false, right, !transposed)
}

func rightFactor(b builder, c Backward, g Value) Value {
	left, right, transposed := c.Operands[0], c.Operands[1], c.Attrs.Bool("transpose_a")
	// One matrix that multiplied many gets one tall product, in place of a sum of many.
	if !transposed && right.Rank() == 2 && left.Rank() > 2 && !right.Ragged() && right.Shape().Len() > 0 {
		left, g = b.reshape(left, -1, left.Dim(-1)), b.reshape(g, -1, g.Dim(-1))
	}
	if c.Attrs.Bool("transpose_b") {
		return b.matMul(g, true, left, transposed)
	}
	return b.matMul(left, !transposed, g, false)
}

func followProduct(f Flow) (axis int, combines bool) {
	swapped := func(axis int, transposed bool) int {
		if transposed && (axis == -1 || axis == -2) {
			return -3 - axis
		}
		return axis
	}
	a := swapped(f.Operands[0].Axis, f.Attrs.Bool("transpose_a"))
	b := swapped(f.Operands[1].Axis, f.Attrs.Bool("transpose_b"))
	return cmp.Or(a, b), a == -1 || b == -2 || a != 0 && b != 0 && a != b
}
