package ops

import (
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// Const copies a value to the scope's device, where it is mirrored: a *tensor.Tensor, or whatever [tensor.From]
// takes. As usual in Go, an untyped 1.5 is a float64, and an untyped 1 an int.
func Const(s *Scope, value any) Handle { return Copy(s, Handle(s.engine().Host(value))) }

// Copy returns x as a new handle of the scope's device. Between a wrapper and the device that it wraps, the value
// is shared and may be per-device. Otherwise it must be readable as one tensor, and arrives mirrored.
func Copy(s *Scope, x Handle) Handle { return Handle(s.engine().Copy(x.engine())) }

// Fill returns a mirrored value with one number in every element. An integer type must hold the number exactly.
func Fill(s *Scope, dtype tensor.DType, value float64, shape ...int) Handle {
	return apply(s, "Fill", attrs{"dtype": dtype, "shape": slices.Clone(shape), "value": value})
}

// FillLike is [Fill] with the type, shape and kind of like.
func FillLike(s *Scope, like Handle, value float64) Handle {
	return apply(s, "FillLike", attrs{"value": value}, like)
}

// Iota returns the int64 vector 0, 1, ..., length-1.
func Iota(s *Scope, length int) Handle { return apply(s, "Iota", attrs{"length": length}) }
