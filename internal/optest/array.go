package optest

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// An Array holds each element widened to 64 bits: a float64's bits, an int64 or uint64, or 0 and 1 for a bool.
type Array struct {
	DType    tensor.DType
	Shape    tensor.Shape
	Elements []uint64
}

func isSigned(dtype tensor.DType) bool { return tensor.Int8 <= dtype && dtype <= tensor.Int64 }

// Build makes an array from a function of each element's index along every axis, which it visits in order.
func Build(dtype tensor.DType, shape tensor.Shape, element func(index []int) uint64) Array {
	a := Array{dtype, shape, make([]uint64, shape.Len())}
	index := make([]int, len(shape))
	for i := range a.Elements {
		rest := i
		for axis, length := range slices.Backward(shape) {
			index[axis], rest = rest%length, rest/length
		}
		a.Elements[i] = element(index)
	}
	return a
}

// buildFloats is Build for an array of like's type and shape, computed in float64.
func buildFloats(like Array, element func(index []int) float64) Array {
	return Build(like.DType, like.Shape, func(index []int) uint64 { return FromFloat(like.DType, element(index)) })
}

// at broadcasts: it aligns the index at the last axis, and ignores it on axes of length 1.
func (a Array) at(index ...int) uint64 { return a.Elements[a.offset(index)] }

func (a Array) offset(index []int) int {
	offset := 0
	for axis, length := range a.Shape {
		offset = offset*length + index[len(index)-len(a.Shape)+axis]%length
	}
	return offset
}

func (a Array) floatAt(index ...int) float64 { return a.Float(a.offset(index)) }

// Float returns an element as the nearest float64.
func (a Array) Float(i int) float64 { return toFloat(a.DType, a.Elements[i]) }

// Value returns an element for printing.
func (a Array) Value(i int) any {
	switch e := a.Elements[i]; {
	case a.DType == tensor.Float64:
		return a.Float(i)
	case a.DType.IsFloat():
		return float32(a.Float(i))
	case a.DType == tensor.Bool:
		return e != 0
	case isSigned(a.DType):
		return int64(e)
	default:
		return e
	}
}

func toFloat(dtype tensor.DType, e uint64) float64 {
	switch {
	case dtype.IsFloat():
		return math.Float64frombits(e)
	case isSigned(dtype):
		return float64(int64(e))
	}
	return float64(e)
}

func fromBool(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

// FromFloat converts as Cast does.
func FromFloat(dtype tensor.DType, x float64) uint64 {
	switch dtype {
	case tensor.Bool:
		return fromBool(x != 0)
	case tensor.Float16:
		return math.Float64bits(round(x, 11, 16))
	case tensor.BFloat16:
		return math.Float64bits(round(x, 8, 128))
	case tensor.Float32:
		return math.Float64bits(round(x, 24, 128))
	case tensor.Float64:
		return math.Float64bits(x)
	}
	lowest, highest := uint64(0), uint64(math.MaxUint64)>>(64-8*dtype.Size())
	if isSigned(dtype) {
		lowest, highest = ^(highest >> 1), highest>>1
	}
	switch {
	case math.IsNaN(x):
		return 0
	case x <= toFloat(dtype, lowest):
		return lowest
	case x >= toFloat(dtype, highest):
		return highest
	case x < 0:
		return uint64(int64(x))
	}
	return uint64(x)
}

// round gives the nearest number of a binary format that has the given digits, and overflows at 2^maxExponent.
func round(x float64, digits, maxExponent int) float64 {
	_, exponent := math.Frexp(x)
	unit := math.Ldexp(1, max(exponent, 3-maxExponent)-digits)
	x = math.RoundToEven(x/unit) * unit
	if math.Abs(x) >= math.Ldexp(1, maxExponent) {
		return math.Copysign(math.Inf(1), x)
	}
	return x
}

// Wrap keeps the low bits of an integer that the type holds.
func Wrap(dtype tensor.DType, e uint64) uint64 {
	spare := 64 - 8*dtype.Size()
	if isSigned(dtype) {
		return uint64(int64(e<<spare) >> spare)
	}
	return e << spare >> spare
}

// From widens a tensor.
func From(t *tensor.Tensor) Array {
	a := Array{t.DType(), t.Shape(), make([]uint64, 0, t.Len())}
	for stored := range slices.Chunk(t.Bytes(), t.DType().Size()) {
		var e uint64
		switch len(stored) {
		case 1:
			e = uint64(stored[0])
		case 2:
			e = uint64(binary.NativeEndian.Uint16(stored))
		case 4:
			e = uint64(binary.NativeEndian.Uint32(stored))
		default:
			e = binary.NativeEndian.Uint64(stored)
		}
		switch a.DType {
		case tensor.Float16:
			e = math.Float64bits(float64(tensor.F16(e).Float32()))
		case tensor.BFloat16:
			e = math.Float64bits(float64(tensor.BF16(e).Float32()))
		case tensor.Float32:
			e = math.Float64bits(float64(math.Float32frombits(uint32(e))))
		default:
			e = Wrap(a.DType, e)
		}
		a.Elements = append(a.Elements, e)
	}
	return a
}

// Tensor is the reverse of [From].
func (a Array) Tensor() *tensor.Tensor {
	t, _ := tensor.Zeros(a.DType, a.Shape...) // the array is larger
	for i, e := range a.Elements {
		switch x := float32(a.Float(i)); a.DType {
		case tensor.Float16:
			e = uint64(tensor.NewF16(x))
		case tensor.BFloat16:
			e = uint64(tensor.NewBF16(x))
		case tensor.Float32:
			e = uint64(math.Float32bits(x))
		}
		switch stored := t.Bytes()[i*a.DType.Size():]; a.DType.Size() {
		case 1:
			stored[0] = byte(e)
		case 2:
			binary.NativeEndian.PutUint16(stored, uint16(e))
		case 4:
			binary.NativeEndian.PutUint32(stored, uint32(e))
		default:
			binary.NativeEndian.PutUint64(stored, e)
		}
	}
	return t
}

// with returns a copy of an index or a shape that has the given entries in place of one axis.
func with(index []int, axis int, entries ...int) []int {
	return slices.Concat(index[:axis], entries, index[axis+1:])
}

func fromEnd(position, length int) int {
	if position < 0 {
		return position + length
	}
	return min(position, length)
}
