package ops

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// Const copies a value to the scope's device, where it is mirrored: a *tensor.Tensor, or whatever [tensor.From]
// takes. As usual in Go, an untyped 1.5 is a float64, and an untyped 1 an int.
func Const(s *Scope, value any) Handle { return Copy(s, host(s, value)) }

// host returns a handle to a value, as [Const] takes it, that is on no device yet. It is the operand of ops that
// distribute data, such as Shard. Any other op uploads it.
func host(s *Scope, data any) Handle {
	t, err := tensor.From(data)
	if err != nil {
		return s.Fail("Const", err)
	}
	v := &value{buffer: customdevice.Host{Tensor: t}, typ: customdevice.TypeOf(t)}
	v.references.Store(1)
	return Handle{v}
}

// Copy returns x as a new handle of the scope's device. Between a wrapper and the device that it wraps, the value
// is shared and may be per-device. Otherwise it must be readable as one tensor, and arrives mirrored.
func Copy(s *Scope, x Handle) Handle {
	from, to := x.Device(), s.Device()
	switch {
	case x.Err() != nil || to == nil && from != nil || to == from && to != nil || !s.valid():
		return apply(s, customdevice.OpAlias, nil, x)
	case from == nil:
		t := x.value.buffer.(customdevice.Host).Tensor
		h := s.upload(t)
		if h.Err() == nil {
			s.step.notify(customdevice.OpConst, attrs{"value": t}, nil, []Handle{h})
		}
		return h
	case x.parts() > 1 && x.parts() != customdevice.Replicas(to):
		return s.Fail(customdevice.OpTransfer, x.errPerDevice())
	}
	return apply(s, customdevice.OpTransfer, attrs{"mirror": x.parts() == 1}, x)
}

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
