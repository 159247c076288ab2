package catalog

import (
	"slices"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/tensor"
)

// A builder adds shorthands to the emitter of a decomposition or a gradient. They have hundreds of callers, and are not inlined so
// that programs stay small.
type builder struct{ ir.Emitter }

// Emit applies a built-in op. Copying the operands lets its callers keep theirs on the stack, which takes far less code.
func (b builder) Emit(results int, name string, attrs Attrs, operands ...Value) []Value {
	return b.Emitter.Emit(results, Own(name), attrs, slices.Clone(operands)...)
}

// op applies an op that has no attributes, and one result.
//
//go:noinline
func (b builder) op(name string, operands ...Value) Value { return b.with(name, nil, operands...) }

// with applies an op that has one result.
//
//go:noinline
func (b builder) with(name string, attrs Attrs, operands ...Value) Value {
	return b.Emit(1, name, attrs, operands...)[0]
}

//go:noinline
func (b builder) fill(dtype tensor.DType, shape tensor.Shape, value float64) Value {
	return b.with("Fill", Attrs{"dtype": dtype, "shape": []int(shape), "value": value})
}

// scalar returns a number that can be an operand beside like.
//
//go:noinline
func (b builder) scalar(like Value, value float64) Value { return b.fill(like.DType, nil, value) }

//go:noinline
func (b builder) scale(x Value, factor float64) Value { return b.op("Mul", x, b.scalar(x, factor)) }

//go:noinline
func (b builder) fillLike(like Value, value float64) Value {
	return b.with("FillLike", Attrs{"value": value}, like)
}

//go:noinline
func (b builder) cast(x Value, dtype tensor.DType) Value {
	return b.with("Cast", Attrs{"dtype": dtype}, x)
}

//go:noinline
func (b builder) reshape(x Value, shape ...int) Value {
	return b.with("Reshape", Attrs{"shape": shape}, x)
}

//go:noinline
func (b builder) slice(x Value, axis, start, stop int) Value {
	return b.with("Slice", Attrs{"axis": axis, "start": start, "stop": stop}, x)
}

// masked returns x where the condition holds, and 0 elsewhere.
//
//go:noinline
func (b builder) masked(condition, x Value) Value {
	return b.op("Where", condition, x, b.scalar(x, 0))
}

// A Call is an op to decompose, as one replica sees it.
type Call struct {
	Attrs    Attrs
	Operands []Value
	Results  []Type
}

// Expand writes the op's decomposition, which it must have, and returns its results.
func (op *Op) Expand(e ir.Emitter, c Call) []Value {
	c.Attrs = op.complete(c.Attrs)
	return op.Decompose(builder{e}, c)
}

// fused gives an op a decomposition that has one result and needs no attributes.
//
//go:noinline
func fused(op Op, decompose func(b builder, in []Value) Value) Op {
	op.Decompose = func(b builder, c Call) []Value { return []Value{decompose(b, c.Operands)} }
	return op
}
