package customdevice

import (
	"context"

	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// variableOps let devices see what happens to variables. Devices hold no variable state: each op takes the
// variable's value as an operand or gives it as a new buffer, and the step commits that when it succeeds.
func variableOps() []OpDef {
	named := attrKinds{"name": AttrString}
	identity := func(name, doc string) OpDef {
		return view(OpDef{Name: name, Doc: doc, Operands: 1, Attrs: named, Shape: likeFirst})
	}
	update := func(name, plain string, op kernel.Op) OpDef {
		def := arithmetic(name, 2, op, plain+" of the variable's value a and b, as its next value.")
		def.Attrs = named
		return fused(def, func(b *Builder, in []Buffer) Buffer { return b.Apply(plain, nil, in...) })
	}
	return []OpDef{
		identity("CreateVariable", "a, as the first value of a variable."),
		identity("ReadVariable", "A new reference to the variable's value a."),
		identity("AssignVariable", "a, as the next value of a variable."),
		update("AssignAddVariable", "Add", kernel.Add),
		update("AssignSubVariable", "Sub", kernel.Sub),
		{
			Name: "DestroyVariable", Doc: "Notice that a is the variable's last value. It has no result.", Operands: 1, Attrs: named,
			Shape:     func(Attrs, []Type) ([]Type, error) { return nil, nil },
			Kernel:    func(context.Context, Site, Attrs, []*tensor.Tensor, []*tensor.Tensor) error { return nil },
			Decompose: func(*Builder, Op, []Buffer) []Buffer { return nil },
		},
	}
}
