package span

import (
	"cmp"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/step"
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
	record   *catalog.Op
	attrs    customdevice.Attrs
	operands []step.Handle
	from     []origin
	drawing  bool // it is part of a random draw, whose key follows the micro-batch on purpose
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

// flow returns the call as the catalog takes it.
func (c call) flow(result step.Handle) catalog.Flow {
	f := catalog.Flow{Attrs: ir.Attrs(c.attrs), Result: driver.IR(result.Type())}
	for i, from := range c.from {
		f.Operands = append(f.Operands, catalog.FlowOperand{Type: driver.IR(c.operands[i].Type()), Examples: from.examples, Axis: from.axis})
	}
	return f
}

// isLinearIn reports whether the op is linear in an operand, with factors that depend on no example.
func (c call) isLinearIn(operand int) bool {
	return c.def.View || c.record.IsLinear(c.flow(step.Handle{}), operand)
}

func rankOf(h step.Handle) int { return len(h.Type().Shape()) }

// follow returns the axis of a result along which the examples lie, and whether the op combines several of them on a
// replica.
func (c call) follow(result step.Handle) (axis int, combines bool) {
	last := len(c.operands) - 1
	if c.record.Follow == nil && !c.def.Reads(last) && result.Type().Shape().Equal(c.operands[last].Type().Shape()) {
		return c.from[last].axis, false // it is shaped like that operand
	}
	return c.record.FollowExamples(c.flow(result))
}
