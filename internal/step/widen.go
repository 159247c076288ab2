package step

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/tensor"
)

// An op whose definition refuses float16 and bfloat16 is issued on float32 casts of them, and its results are rounded.
// Devices and tapes see only those ops, so every device can compute with half types, and the gradients follow.

func (h Handle) isHalf() bool { return catalog.IsHalf(h.value.typ.DType) }

// narrowTypes returns the types of the results if the op is sound, but for half operands that it needs widened.
func (op *resolved) narrowTypes(attrs customdevice.Attrs, operands []Handle, replicas int) (results []ir.Type, ok bool) {
	narrow, wide := make([]ir.Type, len(operands)), make([]customdevice.Type, len(operands))
	for i, h := range operands {
		narrow[i], wide[i] = driver.IR(h.Type()), h.Type()
		if h.isHalf() {
			wide[i].DType = tensor.Float32
		}
	}
	if op.record.TakesDTypes(narrow) {
		return nil, false
	}
	if _, err := op.infer(attrs, wide, replicas); err != nil {
		return nil, false
	}
	results, err := op.record.InferAnyDType(ir.Attrs(attrs), narrow, replicas)
	return results, err == nil
}

// issueWidened returns results of the given element types. It takes over operands.
func (s *Scope) issueWidened(types []ir.Type, op *catalog.Op, attrs customdevice.Attrs, operands []Handle) []Handle {
	return s.Tidy(func(s *Scope) []Handle {
		results := make([]Handle, len(types))
		if op.Assigns { // devices must hear of the value that the variable gets, and not of a wider one
			next := op.Expand(Emitter{s}, catalog.Call{Attrs: ir.Attrs(attrs), Operands: ValuesOf(operands), Results: types})
			s.Issue(results, "AssignVariable", attrs, HandlesOf(next))
			return results
		}
		for i, h := range operands {
			if h.isHalf() {
				operands[i] = s.cast(h, tensor.Float32)
			}
		}
		s.Issue(results, op.Name, attrs, operands)
		for i, t := range types {
			if catalog.IsHalf(t.DType) {
				results[i] = s.cast(results[i], t.DType)
			}
		}
		return results
	})
}

func (s *Scope) cast(x Handle, dtype tensor.DType) Handle {
	return s.apply("Cast", customdevice.Attrs{"dtype": dtype}, x)
}

func (s *Scope) scalar(dtype tensor.DType, value float64) Handle {
	return s.apply("Fill", customdevice.Attrs{"dtype": dtype, "shape": []int(nil), "value": value})
}

// belowOne keeps uniform values of a half type from being rounded up to 1.
func (s *Scope) belowOne(x Handle) Handle {
	dtype, largest := x.Type().DType, 1-0x1p-11
	if dtype == tensor.BFloat16 {
		largest = 1 - 0x1p-8
	}
	return s.apply("Minimum", nil, x, s.scalar(dtype, largest))
}
