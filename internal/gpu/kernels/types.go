package kernels

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

var cTypes = map[tensor.DType]string{
	tensor.Int8: "signed char", tensor.Int16: "short", tensor.Int32: "int", tensor.Int64: "long",
	tensor.Uint8: "uchar", tensor.Uint16: "ushort", tensor.Uint32: "uint", tensor.Uint64: "ulong",
	tensor.Float32: "float", tensor.Float64: "double",
}

// unsigned returns the integer type that holds the bits of another.
func unsigned(dtype tensor.DType) tensor.DType {
	return map[int]tensor.DType{1: tensor.Uint8, 2: tensor.Uint16, 4: tensor.Uint32, 8: tensor.Uint64}[dtype.Size()]
}

// arithmetic returns the type as which kernels hold an element. Bools and half floats are only bits to them.
func arithmetic(dtype tensor.DType) tensor.DType {
	if cTypes[dtype] == "" {
		return unsigned(dtype)
	}
	return dtype
}

// wrapping returns a type whose sums and products have the same bits, so that signed integers need no kernels of their own.
func wrapping(dtype tensor.DType) tensor.DType {
	if dtype.IsInteger() {
		return unsigned(dtype)
	}
	return dtype
}

// opsOn returns the C that makes T a type, and OP(Name) each elementwise op on it. Those of several types can be in one source.
func opsOn(dtype tensor.DType) string {
	name, text := cTypes[dtype], ""
	for _, macro := range []string{"T", "U", "OP", "BITS", "FLOAT", "MULTIPLY_ADD", "LOWEST", "DTYPE_SIZE"} {
		text += "#undef " + macro + "\n"
	}
	text += define("T", name) + define("OP(name)", "name##_"+dtype.String()) + define("DTYPE_SIZE", dtype.Size())
	if dtype.IsInteger() {
		text += define("U", cTypes[max(unsigned(dtype), tensor.Uint32)]) + define("BITS(x)", "(x)") + define("FLOAT(bits)", "((T)(bits))")
		return text + define("MULTIPLY_ADD", "OP(MulAdd)") + read("ops_integer.h") + read("ops_number.h")
	}
	text += define("BITS", name+"_bits") + define("FLOAT", "bits_"+name) + define("MULTIPLY_ADD", "fma")
	text += define("LOWEST", map[tensor.DType]string{tensor.Float32: "-0x1.fffffep127f", tensor.Float64: "-0x1.fffffffffffffp1023"}[dtype])
	text += include("power.h")
	for _, file := range []string{fmt.Sprintf("formulas_%v.h", dtype), fmt.Sprintf("ops_%v.h", dtype), "ops_float.h", "ops_number.h"} {
		text += read(file)
	}
	return text
}

// opsOnAll is opsOn for each of some types, once.
func opsOnAll(dtypes []tensor.DType) (text string) {
	for _, dtype := range slices.Compact(slices.Sorted(slices.Values(dtypes))) {
		text += opsOn(dtype)
	}
	return text
}
