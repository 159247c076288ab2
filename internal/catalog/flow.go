package catalog

import "slices"

// A Flow is an op whose operands may hold the examples of a batch. Its axes count from the end, as -1 and so on, and 0
// is an axis that is not known.
type Flow struct {
	Attrs    Attrs
	Operands []FlowOperand
	Result   Type
}

// A FlowOperand says where an operand has its examples.
type FlowOperand struct {
	Type
	Examples bool // it depends on some
	Axis     int
}

// FollowExamples returns the axis of the result along which the examples lie, and whether the op combines several of
// them on a replica. Where it is not sure it gives neither, since an honest loss must not be refused.
func (op *Op) FollowExamples(f Flow) (axis int, combines bool) {
	if op.Follow != nil {
		f.Attrs = op.complete(f.Attrs)
		return op.Follow(f)
	}
	// They stay where they are, as in an elementwise op.
	for _, x := range f.Operands {
		if x.Axis != 0 && x.Rank() == f.Result.Rank() && x.Shape()[x.Rank()+x.Axis] == f.Result.Shape()[x.Rank()+x.Axis] {
			return x.Axis, false
		}
	}
	return 0, false
}

// IsLinear reports whether the op is known to be linear in an operand, with factors that depend on no example.
func (op *Op) IsLinear(f Flow, operand int) bool {
	f.Attrs = op.complete(f.Attrs)
	return op.Linear != nil && op.Linear(f, operand)
}

func linear(Flow, int) bool { return true }

// fromEnd returns axes of a type as they are counted from the end.
func fromEnd(t Type, axes ...int) (counted []int) {
	for _, axis := range axes {
		if axis >= 0 {
			axis -= t.Rank()
		}
		counted = append(counted, axis)
	}
	return counted
}

// axisAttr returns the attribute "axis" of the first operand, from the end.
func (f Flow) axisAttr() int { return fromEnd(f.Operands[0].Type, f.Attrs.Int("axis"))[0] }

// throughAxes follows the examples of the first operand through a reduction. No axes means all.
func (f Flow) throughAxes(axes ...int) (axis int, combines bool) {
	x := f.Operands[0]
	if x.Axis == 0 {
		return 0, false
	}
	axes = fromEnd(x.Type, axes...)
	if len(axes) == 0 || slices.Contains(axes, x.Axis) {
		return 0, true
	}
	later := slices.DeleteFunc(axes, func(other int) bool { return other < x.Axis })
	return x.Axis + len(later), false
}
