package span

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
)

// An origin says what a value has been computed from.
type origin struct {
	examples bool
	axis     int    // along which they lie, counted from the end as -1 and so on; 0 if that is not known
	spans    string // the first op that combined several of them, and its line

	// linear says that all it has of such ops is means, added with factors that depend on no example. The parts are
	// weighed by their sizes, so their means then add up to the whole batch's.
	linear bool
}

// alters reports whether a result of this origin would be another for the whole batch.
func (o origin) alters() bool { return o.spans != "" && !o.linear }

// A call is an op that has been issued, and the origins of its operands.
type call struct {
	def      *customdevice.OpDef
	attrs    customdevice.Attrs
	operands []ops.Handle
	from     []origin
}

// inherited returns what the results take over from the operands.
func (c call) inherited() (o origin) {
	o.linear = true
	for i, from := range c.from {
		o.examples = o.examples || from.examples
		if c.def.Reads(i) && from.spans != "" {
			o.spans = cmp.Or(o.spans, from.spans)
			o.linear = o.linear && from.linear && c.isLinearIn(i)
		}
	}
	return o
}

// isLinearIn reports whether the op is linear in an operand, with factors that depend on no example.
func (c call) isLinearIn(operand int) bool {
	switch c.def.Name {
	case "Add", "Sub", "Neg", "Sum", "Transpose", "BroadcastLike", "BroadcastTo":
		return true
	case "Cast":
		return c.attrs.DType("dtype").IsFloat()
	case "Mul", "MulAdd":
		return operand == 2 || !c.from[1-operand].examples
	case "Div":
		return operand == 0 && !c.from[1].examples
	}
	return c.def.View
}

func rankOf(h ops.Handle) int { return len(h.Type().Shape()) }

// lengthOf takes an axis that counts from the end.
func lengthOf(h ops.Handle, axis int) int { return h.Type().ShapeOn(0)[rankOf(h)+axis] }

// fromEnd returns axes of x as they are counted from the end.
func fromEnd(x ops.Handle, axes ...int) (counted []int) {
	for _, axis := range axes {
		if axis >= 0 {
			axis -= rankOf(x)
		}
		counted = append(counted, axis)
	}
	return counted
}

// follow returns the axis of a result along which the examples lie, and whether the op combines several of them on a
// replica. Where it is not sure it gives neither, since an honest loss must not be refused.
func (c call) follow(result ops.Handle) (axis int, combines bool) {
	if len(c.operands) == 0 {
		return 0, false
	}
	x, axis, last := c.operands[0], c.from[0].axis, len(c.operands)-1
	switch c.def.Name {
	case "Sum", "Max", "Min":
		return reduced(axis, fromEnd(x, c.attrs.Ints("axes")...))
	case "ArgMax":
		return reduced(axis, fromEnd(x, c.attrs.Int("axis")))
	case "CrossEntropy":
		return reduced(axis, []int{-1})
	case "Softmax", "LogSoftmax":
		return axis, axis == -1
	case "SumLike":
		return c.from[1].axis, axis != 0 && !c.from[1].examples
	case "MatMul":
		return c.multiplied()
	case "Transpose":
		if place := slices.Index(fromEnd(x, c.attrs.Ints("order")...), axis); place >= 0 {
			return place - rankOf(x), false
		}
		return 0, false
	case "ExpandDims":
		if axis == 0 {
			return 0, false
		}
		for _, added := range slices.Backward(slices.Sorted(slices.Values(fromEnd(result, c.attrs.Ints("axes")...)))) {
			if added >= axis {
				axis--
			}
		}
		return axis, false
	case "Reshape": // a first length of 1 may be a new axis, and a loss that is written for one example may drop its axis
		shape := c.attrs.Ints("shape")
		if axis != 0 && axis == -rankOf(x) && len(shape) > 0 && (shape[0] == -1 || shape[0] > 1 && lengthOf(x, axis) > 1) {
			return -len(shape), false
		}
		return 0, false
	case "Slice", "Concat", "Pad":
		if fromEnd(x, c.attrs.Int("axis"))[0] == axis {
			return 0, false
		}
		return axis, false
	case "Gather":
		if axis == 0 && c.from[1].axis != 0 {
			return c.from[1].axis + fromEnd(x, c.attrs.Int("axis"))[0] + 1, false
		}
		return 0, false
	case "ScatterAdd":
		return axis, false
	}
	if !c.def.Reads(last) && result.Type().Shape().Equal(c.operands[last].Type().Shape()) {
		return c.from[last].axis, false
	}
	return c.aligned(result), false
}

// reduced follows an axis through a reduction. No axes means all.
func reduced(axis int, axes []int) (_ int, combines bool) {
	if axis == 0 {
		return 0, false
	}
	if len(axes) == 0 || slices.Contains(axes, axis) {
		return 0, true
	}
	later := slices.DeleteFunc(axes, func(other int) bool { return other < axis })
	return axis + len(later), false
}

func (c call) multiplied() (axis int, combines bool) {
	swapped := func(axis int, transposed bool) int {
		if transposed && (axis == -1 || axis == -2) {
			return -3 - axis
		}
		return axis
	}
	a, b := swapped(c.from[0].axis, c.attrs.Bool("transpose_a")), swapped(c.from[1].axis, c.attrs.Bool("transpose_b"))
	return cmp.Or(a, b), a == -1 || b == -2 || a != 0 && b != 0 && a != b
}

// aligned follows the examples through an op that leaves their axis where it is, as elementwise ones do.
func (c call) aligned(result ops.Handle) int {
	for i, from := range c.from {
		if from.axis != 0 && rankOf(c.operands[i]) == rankOf(result) && lengthOf(c.operands[i], from.axis) == lengthOf(result, from.axis) {
			return from.axis
		}
	}
	return 0
}
