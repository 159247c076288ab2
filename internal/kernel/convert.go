package kernel

import (
	"math"
	"unsafe"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// Convert casts the elements of src into dst. Floats round to nearest. A float becomes an integer by truncation,
// saturating at the type's limits, with NaN as 0. Integers wrap. Anything but zero is true.
func Convert(to tensor.DType, dst []byte, from tensor.DType, src []byte) {
	switch {
	case to == from:
		copy(dst, src)
	case to == tensor.Float32 && (from == tensor.Uint8 || from == tensor.Bool):
		r := run{loop: active.uint8ToFloat32, data: [4][]byte{dst, src}, sizes: offsets{4, 1}}
		r.apply(offsets{}, len(src))
	case to == tensor.Float32 && from == tensor.BFloat16:
		r := run{loop: active.bfloat16ToFloat32, data: [4][]byte{dst, src}, sizes: offsets{4, 2}}
		r.apply(offsets{}, len(src)/2)
	default:
		convertAny(to, dst, from, src)
	}
}

func widenBFloat16(dst, a, _, _ *byte, n, _ int) {
	wide := sliceAt[uint32](dst, n)
	for i, bits := range sliceAt[uint16](a, n) {
		wide[i] = uint32(bits) << 16
	}
}

// Element returns value as one element of the given type.
func Element(dtype tensor.DType, value float64) []byte {
	element := memory.New(dtype.Size())
	convertFrom(dtype, element, []float64{value})
	return element
}

// convertAny has loops from only the widest types, which hold all values of the others.
func convertAny(to tensor.DType, dst []byte, from tensor.DType, src []byte) {
	switch from {
	case tensor.Int64:
		convertFrom(to, dst, cast[int64](src))
	case tensor.Uint64:
		convertFrom(to, dst, cast[uint64](src))
	case tensor.Float32:
		convertFrom(to, dst, cast[float32](src))
	case tensor.Float64:
		convertFrom(to, dst, cast[float64](src))
	case tensor.Float16:
		convertFromHalf(to, dst, cast[tensor.F16](src))
	case tensor.BFloat16:
		convertFromHalf(to, dst, cast[tensor.BF16](src))
	default:
		convertFromNarrow(to, dst, from, src)
	}
}

// convertedAtOnce is the number of elements that are widened on the stack.
const convertedAtOnce = 256

func convertFromHalf[H interface{ Float32() float32 }](to tensor.DType, dst []byte, src []H) {
	var widened [convertedAtOnce]float32
	for len(src) > 0 {
		n := min(len(src), len(widened))
		for i, x := range src[:n] {
			widened[i] = x.Float32()
		}
		convertFrom(to, dst, widened[:n])
		dst, src = dst[n*to.Size():], src[n:]
	}
}

func convertFromNarrow(to tensor.DType, dst []byte, from tensor.DType, src []byte) {
	if to == tensor.Int64 {
		widenIntegers(cast[int64](dst), from, src)
		return
	}
	var widened [convertedAtOnce]int64
	for len(src) > 0 {
		n := min(len(src)/from.Size(), len(widened))
		widenIntegers(widened[:], from, src[:n*from.Size()])
		convertFrom(to, dst, widened[:n])
		dst, src = dst[n*to.Size():], src[n*from.Size():]
	}
}

// widenIntegers takes bools, or integers of up to 32 bits.
func widenIntegers(dst []int64, from tensor.DType, src []byte) {
	switch from {
	case tensor.Int8:
		convertPlainly(dst, cast[int8](src))
	case tensor.Int16:
		convertPlainly(dst, cast[int16](src))
	case tensor.Int32:
		convertPlainly(dst, cast[int32](src))
	case tensor.Uint16:
		convertPlainly(dst, cast[uint16](src))
	case tensor.Uint32:
		convertPlainly(dst, cast[uint32](src))
	default:
		convertPlainly(dst, src)
	}
}

func convertFrom[From number](to tensor.DType, dst []byte, src []From) {
	switch to {
	case tensor.Bool:
		out := cast[bool](dst)
		for i, x := range src {
			out[i] = x != 0
		}
	case tensor.Uint8:
		toInteger(dst, src)
	case tensor.Uint16:
		toInteger(cast[uint16](dst), src)
	case tensor.Uint32:
		toInteger(cast[uint32](dst), src)
	case tensor.Uint64:
		toInteger(cast[uint64](dst), src)
	case tensor.Int8:
		toInteger(cast[int8](dst), src)
	case tensor.Int16:
		toInteger(cast[int16](dst), src)
	case tensor.Int32:
		toInteger(cast[int32](dst), src)
	case tensor.Int64:
		toInteger(cast[int64](dst), src)
	case tensor.Float16:
		toHalf(cast[tensor.F16](dst), src, tensor.NewF16)
	case tensor.BFloat16:
		toHalf(cast[tensor.BF16](dst), src, tensor.NewBF16)
	case tensor.Float32:
		convertPlainly(cast[float32](dst), src)
	case tensor.Float64:
		convertPlainly(cast[float64](dst), src)
	}
}

func convertPlainly[To, From number](dst []To, src []From) {
	for i, x := range src {
		dst[i] = To(x)
	}
}

// toInteger defines what Go leaves to the architecture: the conversion of a float that is out of range.
func toInteger[To integer, From number](dst []To, src []From) {
	if From(1)/2 == 0 { // an integer, as the compiler sees
		convertPlainly(dst, src)
		return
	}
	lowest, highest := To(0), ^To(0)
	if highest < 0 {
		lowest = highest << (8*unsafe.Sizeof(lowest) - 1)
		highest = ^lowest
	}
	for i, x := range src {
		switch wide := float64(x); {
		case math.IsNaN(wide):
			dst[i] = 0
		case wide <= float64(lowest):
			dst[i] = lowest
		case wide >= float64(highest):
			dst[i] = highest
		default:
			dst[i] = To(x)
		}
	}
}

// toHalf goes through a float32 that is rounded to odd, so that rounding twice gives the result of rounding once.
func toHalf[H any, From number](dst []H, src []From, round func(float32) H) {
	for i, x := range src {
		wide := float64(x)
		narrow := float32(wide)
		if bits := math.Float32bits(narrow); float64(narrow) != wide && bits&1 == 0 && !math.IsNaN(wide) {
			if math.Abs(float64(narrow)) > math.Abs(wide) {
				bits -= 2
			}
			narrow = math.Float32frombits(bits + 1)
		}
		dst[i] = round(narrow)
	}
}
