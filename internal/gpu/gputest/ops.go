package gputest

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/optest"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// OpCases returns the conformance cases of an op for one replica, on the given types. An elementwise op also gets many
// numbers from all over its range.
func OpCases(op *optest.Op, dtypes ...tensor.DType) (cases []Case) {
	for number, c := range op.Cases(1) {
		for _, dtype := range dtypes {
			if op.Takes(c.Attrs, dtype) {
				cases = append(cases, opCase(fmt.Sprint(op.Name, " ", number, " ", dtype), op, c, dtype))
			}
		}
	}
	if op.Elementwise {
		cases = append(cases, sweeps(op)...)
	}
	return cases
}

func opCase(name string, op *optest.Op, c optest.Case, dtype tensor.DType) Case {
	attrs := c.Attrs.Clone()
	if attrs["dtype"] != nil && attrs.DType("dtype") == 0 {
		attrs["dtype"] = dtype
	}
	operands := make([]optest.Operand, len(c.Operands))
	for i, o := range c.Operands {
		operands[i], operands[i].DType = o, cmp.Or(o.DType, dtype)
	}
	return Case{name, operands, func(s scope, in handles) handles {
		types := make([]customdevice.Type, len(in))
		for i, o := range operands {
			if o.Sharded {
				in[i] = ops.Apply(s, "Vary", nil, in[i])
			}
			types[i] = in[i].Type()
		}
		def, err := customdevice.LookupOp(catalog.Own(op.Name))
		if err == nil {
			types, err = def.Infer(attrs, types, 1)
		}
		if err != nil {
			return handles{s.Fail(op.Name, err)}
		}
		return ops.ApplyN(s, len(types), def.Name, attrs, in...)
	}}
}

// sweeps takes the operands and attributes of the op's first case, and for a cast those of each.
func sweeps(op *optest.Op) (cases []Case) {
	all := op.Cases(1)
	if op.Name != "Cast" {
		all = all[:1]
	}
	for number, c := range all {
		operands := make([]optest.Operand, len(c.Operands))
		for i, o := range c.Operands {
			operands[i] = optest.Operand{Shape: tensor.Shape{20000}, DType: o.DType, Values: anywhere}
		}
		for _, dtype := range []tensor.DType{tensor.Int64, tensor.Uint64, tensor.Float16, f32, f64} {
			if op.Takes(c.Attrs, dtype) && (dtype.IsFloat() || op.Name == "Cast") {
				cases = append(cases, opCase(fmt.Sprint(op.Name, " sweep ", number, " ", dtype), op, optest.Case{Attrs: c.Attrs, Operands: operands}, dtype))
			}
		}
	}
	return cases
}

// anywhere draws any bits, a number of a modest size, or a whole one.
func anywhere(random *rand.Rand, dtype tensor.DType) uint64 {
	switch kind := random.IntN(4); {
	case dtype == tensor.Bool:
		return random.Uint64N(2)
	case kind == 0 || !dtype.IsFloat():
		return random.Uint64() >> (64 - 8*dtype.Size())
	case kind == 1:
		return optest.FromFloat(dtype, math.Round(5*random.NormFloat64()))
	}
	return optest.FromFloat(dtype, random.NormFloat64()*math.Exp2(float64(random.IntN(40)-25)))
}
