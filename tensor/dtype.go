package tensor

import (
	"fmt"
	"slices"
)

// A DType is the type of a tensor's elements. The zero DType is invalid.
type DType uint8

// The element types.
const (
	Bool DType = iota + 1
	Int8
	Int16
	Int32
	Int64
	Uint8
	Uint16
	Uint32
	Uint64
	Float16
	BFloat16
	Float32
	Float64
)

// Element is the set of Go types that a tensor can hold, one for each [DType].
type Element interface {
	bool | int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64 | F16 | BF16 | float32 | float64
}

var (
	dtypeNames = [...]string{
		"invalid", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
		"float16", "bfloat16", "float32", "float64",
	}
	dtypeSizes = [...]int{0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8}
)

// DTypeOf returns the DType whose elements are of Go type T.
func DTypeOf[T Element]() DType {
	var zero T
	return dtypeOfValue(zero)
}

// dtypeOfValue is not inlined, since each instance of a generic caller would get the whole switch.
//
//go:noinline
func dtypeOfValue(value any) DType {
	switch value.(type) {
	case bool:
		return Bool
	case int8:
		return Int8
	case int16:
		return Int16
	case int32:
		return Int32
	case int64:
		return Int64
	case uint8:
		return Uint8
	case uint16:
		return Uint16
	case uint32:
		return Uint32
	case uint64:
		return Uint64
	case F16:
		return Float16
	case BF16:
		return BFloat16
	case float32:
		return Float32
	case float64:
		return Float64
	}
	return 0
}

// Size returns the bytes that one element takes, or 0 if d is invalid.
func (d DType) Size() int {
	if d > Float64 {
		return 0
	}
	return dtypeSizes[d]
}

// IsInteger reports whether d is a signed or unsigned integer type.
func (d DType) IsInteger() bool { return Int8 <= d && d <= Uint64 }

// IsFloat reports whether d is a floating-point type, of any width.
func (d DType) IsFloat() bool { return Float16 <= d && d <= Float64 }

// String returns the type's name, such as "float32".
func (d DType) String() string {
	if d > Float64 {
		return fmt.Sprintf("DType(%d)", uint8(d))
	}
	return dtypeNames[d]
}

// MarshalText returns the type's name.
func (d DType) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText reads a type's name.
func (d *DType) UnmarshalText(text []byte) error {
	index := slices.Index(dtypeNames[:], string(text))
	if index <= 0 {
		return Errorf(InvalidArgument, "unknown element type %q; the types are %v", text, dtypeNames[1:])
	}
	*d = DType(index)
	return nil
}
