package optest

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// A typeSet says whether an op with the given attributes takes a type.
type typeSet func(attrs, tensor.DType) bool

func bools(_ attrs, dtype tensor.DType) bool { return dtype == tensor.Bool }

// floats leaves out the half types, which devices only store, move and cast.
func floats(_ attrs, dtype tensor.DType) bool {
	return dtype == tensor.Float32 || dtype == tensor.Float64
}

func numbers(a attrs, dtype tensor.DType) bool         { return dtype.IsInteger() || floats(a, dtype) }
func numbersAndBools(a attrs, dtype tensor.DType) bool { return numbers(a, dtype) || bools(a, dtype) }

// Takes reports whether the op must work on values of a type: those that are not its indices, conditions or keys.
func (op *Op) Takes(attributes customdevice.Attrs, dtype tensor.DType) bool {
	return op.types == nil || op.types(attributes, dtype)
}
