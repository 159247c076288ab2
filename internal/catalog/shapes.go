package catalog

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/tensor"
)

// What the records' shape rules and kernels share.

// single adapts a shape rule with one result.
//
//go:noinline
func single(rule func(attrs Attrs, in []Type) (Type, error)) func(Attrs, []Type) ([]Type, error) {
	return func(attrs Attrs, in []Type) ([]Type, error) {
		result, err := rule(attrs, in)
		if err != nil {
			return nil, err
		}
		return []Type{result}, nil
	}
}

func likeFirst(_ Attrs, in []Type) ([]Type, error) { return []Type{in[0]}, nil }

func noResults(Attrs, []Type) ([]Type, error) { return nil, nil }

// total adapts a kernel with one result that cannot fail.
//
//go:noinline
func total(compute func(attrs Attrs, out *tensor.Tensor, in []*tensor.Tensor)) Kernel {
	return func(_ context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
		compute(attrs, out[0], in)
		return nil
	}
}

var copyFirst = total(func(_ Attrs, out *tensor.Tensor, in []*tensor.Tensor) { copy(out.Bytes(), in[0].Bytes()) })

// view completes the record of an op that only shows its first operand anew.
func view(op Op) Op {
	op.View, op.Kernel = true, copyFirst
	op.Decompose = func(b builder, c Call) []Value {
		if shape := c.Results[0].Shape(); !shape.Equal(c.Operands[0].Shape()) {
			return []Value{b.reshape(c.Operands[0], shape...)}
		}
		return c.Operands[:1]
	}
	return op
}

// uniform is the Alone of an op whose operands have the same shapes on all replicas.
func uniform(attrs Attrs, site ir.Site) (Attrs, ir.Site, error) { return attrs, site, nil }

// broadcastShapes follows NumPy: shapes align at their last axes, and a length of 1 stretches.
func broadcastShapes(a, b tensor.Shape) (tensor.Shape, bool) {
	if len(a) < len(b) {
		a, b = b, a
	}
	result, offset := slices.Clone(a), len(a)-len(b)
	for i, length := range b {
		if result[offset+i] == 1 {
			result[offset+i] = length
		} else if length != 1 && length != result[offset+i] {
			return nil, false
		}
	}
	return result, true
}

func broadcastTypes(dtype tensor.DType, in []Type) (Type, error) {
	result := in[0].WithDType(dtype)
	for _, t := range in[1:] {
		if t.Layout == result.Layout || t.Rank() == 0 || t.Shape().Equal(result.Shape()) {
			continue
		}
		shape, ok := broadcastShapes(result.Shape(), t.Shape())
		if !ok {
			return Type{}, invalid.Argument("shapes %v and %v do not broadcast; counting from the last axis, lengths must be equal or 1", result.Shape(), t.Shape())
		}
		result = ir.NewType(dtype, shape)
	}
	return result, nil
}

func checkBroadcasts(from, to tensor.Shape) error {
	if shape, ok := broadcastShapes(from, to); !ok || !shape.Equal(to) {
		return invalid.Argument("shape %v does not broadcast to %v; counting from the last axis, its lengths must be the same or 1", from, to)
	}
	return nil
}

// resolveAxis counts a negative axis from the end.
func resolveAxis(axis, rank int) (int, error) {
	if axis < -rank || axis >= rank {
		return 0, invalid.Argument("axis %d is out of range for a value with %d axes", axis, rank)
	}
	return (axis + rank) % rank, nil
}

// checkedAxis returns the "axis" attribute of an op that its shape rule has accepted.
func checkedAxis(attrs Attrs, t *tensor.Tensor) int {
	rank := len(t.Shape())
	return (attrs.Int("axis") + rank) % rank
}

func markAxes(axes []int, rank int) ([]bool, error) {
	marked := make([]bool, rank)
	for _, axis := range axes {
		index, err := resolveAxis(axis, rank)
		if err != nil {
			return nil, err
		}
		if marked[index] {
			return nil, invalid.Argument("axes %v name axis %d twice", axes, index)
		}
		marked[index] = true
	}
	return marked, nil
}

// replaceAxis returns t with the given lengths in place of one axis.
func replaceAxis(t Type, axis int, lengths ...int) Type {
	return ir.NewType(t.DType, slices.Concat(t.Shape()[:axis], lengths, t.Shape()[axis+1:]))
}
