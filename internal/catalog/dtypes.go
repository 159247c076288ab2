package catalog

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// DTypes is a set of element types.
type DTypes uint32

// Devices only store, move and cast the 16-bit floats. A step widens them for any op that refuses them.
const (
	bools    DTypes = 1 << tensor.Bool
	floats   DTypes = 1<<tensor.Float32 | 1<<tensor.Float64
	integers DTypes = 1<<tensor.Int8 | 1<<tensor.Int16 | 1<<tensor.Int32 | 1<<tensor.Int64 |
		1<<tensor.Uint8 | 1<<tensor.Uint16 | 1<<tensor.Uint32 | 1<<tensor.Uint64
	numbers  = floats | integers
	anyDType = ^DTypes(0)
)

func takes(operands ...DTypes) []DTypes { return operands }

// Has reports whether a type is in the set.
func (set DTypes) Has(dtype tensor.DType) bool { return set&(1<<dtype) != 0 }

func (op *Op) checkDTypes(in []Type) error {
	for i, t := range in {
		if op.Operands == Variadic {
			i = 0
		}
		if i >= len(op.DTypes) || op.DTypes[i].Has(t.DType) {
			continue
		}
		remedy := tensor.Float32
		if !op.DTypes[i].Has(remedy) {
			remedy = tensor.Bool
		}
		return invalid.Argument("the op does not take %v values; cast them to a type such as %v", t.DType, remedy)
	}
	return nil
}

func sameDType(in []Type) error {
	for _, t := range in[1:] {
		if t.DType != in[0].DType {
			return invalid.Argument("the operands are %v and %v; cast one to the other's type with ops.Cast, or make a number with ops.Scalar", in[0].DType, t.DType)
		}
	}
	return nil
}
