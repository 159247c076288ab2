package catalog

import (
	"context"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// variableOps let devices see what happens to variables. Devices hold no variable state: each op takes the
// variable's value as an operand or gives it as a new buffer, and the step commits that when it succeeds.
func variableOps() []Op {
	named := attrKinds{"name": ir.String}
	identity := func(name, doc string) Op {
		return view(Op{Name: name, Doc: doc, Operands: 1, Attrs: named, Effect: Notice, FirstConstant: 1, Shape: likeFirst})
	}
	update := func(name, plain string, loop kernel.Op) Op {
		return fused(binary(loop, numbers, Op{
			Name: name, Doc: plain + " of the variable's value a and b, as its next value.",
			Attrs: named, Effect: Notice, FirstConstant: 1, Assigns: true,
		}), func(b builder, in []Value) Value { return b.op(plain, in...) })
	}
	assign := identity("AssignVariable", "a, as the next value of a variable.")
	assign.Assigns = true
	return []Op{
		identity("CreateVariable", "a, as the first value of a variable."),
		identity("ReadVariable", "A new reference to the variable's value a."),
		assign,
		update("AssignAddVariable", "Add", kernel.Add),
		update("AssignSubVariable", "Sub", kernel.Sub),
		{
			Name: "DestroyVariable", Doc: "Notice that a is the variable's last value. It has no result.",
			Operands: 1, Attrs: named, Effect: Impure, FirstConstant: 1, Shape: noResults,
			Kernel:    func(context.Context, ir.Site, Attrs, []*tensor.Tensor, []*tensor.Tensor) error { return nil },
			Decompose: func(builder, Call) []Value { return nil },
		},
	}
}
