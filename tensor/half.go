package tensor

import (
	"fmt"
	"math"

	"github.com/x448/float16"
)

// F16 holds the bits of an IEEE 754 half-precision number, the element of a [Float16] tensor.
type F16 uint16

// BF16 holds the upper 16 bits of a float32, the element of a [BFloat16] tensor.
type BF16 uint16

// NewF16 rounds x to the nearest F16, ties to even.
func NewF16(x float32) F16 { return F16(float16.Fromfloat32(x).Bits()) }

// NewBF16 rounds x to the nearest BF16, ties to even.
func NewBF16(x float32) BF16 {
	bits := math.Float32bits(x)
	if math.IsNaN(float64(x)) {
		const quiet = 0x40 // without it, cutting the payload could leave an infinity
		return BF16(bits>>16 | quiet)
	}
	return BF16((bits + 0x7fff + bits>>16&1) >> 16)
}

// Float32 returns x exactly.
func (x F16) Float32() float32 { return float16.Frombits(uint16(x)).Float32() }

// Float32 returns x exactly.
func (x BF16) Float32() float32 { return math.Float32frombits(uint32(x) << 16) }

// String formats the number, not its bits.
func (x F16) String() string { return fmt.Sprint(x.Float32()) }

// String formats the number, not its bits.
func (x BF16) String() string { return fmt.Sprint(x.Float32()) }
