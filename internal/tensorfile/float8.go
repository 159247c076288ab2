package tensorfile

import (
	"encoding/binary"
	"math"

	"github.com/lockstep/lockstep/tensor"
)

// float8s decode the 8-bit floats, which no tensor can hold. Each of their values is exactly a float32.
var float8s = map[string]func(byte) float64{
	"F8_E5M2": func(b byte) float64 { return float64(tensor.F16(uint16(b) << 8).Float32()) },
	"F8_E4M3": func(b byte) float64 { return nanIf(b&0x7f == 0x7f, signedFloat8(b, 3, 7)) },
	"F8_E8M0": func(b byte) float64 { return nanIf(b == 0xff, math.Ldexp(1, int(b)-127)) },

	"F8_E4M3FNUZ": func(b byte) float64 { return nanIf(b == 0x80, signedFloat8(b, 3, 8)) },
	"F8_E5M2FNUZ": func(b byte) float64 { return nanIf(b == 0x80, signedFloat8(b, 2, 16)) },
}

func nanIf(isNaN bool, value float64) float64 {
	if isNaN {
		return math.NaN()
	}
	return value
}

func signedFloat8(b byte, fractionBits, bias int) float64 {
	exponent, significand := int(b&0x7f)>>fractionBits, int(b)&(1<<fractionBits-1)
	if exponent > 0 {
		significand += 1 << fractionBits
	}
	magnitude := math.Ldexp(float64(significand), max(exponent, 1)-bias-fractionBits)
	return math.Copysign(magnitude, float64(int8(b)))
}

func widenFloat8(decode func(byte) float64, wide, data []byte) {
	var table [256]float32
	for b := range table {
		table[b] = float32(decode(byte(b)))
	}
	for i, b := range data {
		binary.LittleEndian.PutUint32(wide[4*i:], math.Float32bits(table[b]))
	}
}
