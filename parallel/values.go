package parallel

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
)

// handleOf takes a handle as it is, and anything else as host data.
func handleOf(s *ops.Scope, value any) ops.Handle {
	if h, ok := value.(ops.Handle); ok {
		return h
	}
	return ops.Handle((*step.Scope)(s).Host(value))
}

// Replicate copies one value to every replica of the scope's device, where it is mirrored. The value is a handle of
// any device, or whatever [ops.Const] takes.
func Replicate(s *ops.Scope, value any) ops.Handle { return ops.Copy(s, handleOf(s, value)) }

// Shard splits host data along axis 0 among the replicas: in order, as evenly as possible, larger parts first.
// So 5 rows on 3 replicas are 2, 2 and 1, and some parts may be empty. The data is whatever [ops.Const] takes.
func Shard(s *ops.Scope, data any) ops.Handle {
	h := handleOf(s, data)
	switch {
	case h.Device() != nil && h.Err() == nil:
		return s.Fail(customdevice.OpShard, invalid.Argument("the data is on %v; shard it from the host, or split a value on the device with parallel.Scatter", h.Device().Name()))
	case (*step.Scope)(s).Traced():
		return s.Fail(customdevice.OpShard, step.ErrTracedMove)
	case driver.Widths(s.Device()) == nil && len(h.Type().Shape()) > 0:
		span.NoteShard((*step.Scope)(s))
		return Vary(s, h)
	}
	checkWhole(s, data)
	return ops.Apply(s, customdevice.OpShard, nil, h)
}

// Pack makes a per-device value from one part for each component of the scope's device. A part is a handle, or
// whatever [ops.Const] takes. One that is on its component already is shared, and any other is copied. The parts
// have one element type, and any shapes.
func Pack[T any](s *ops.Scope, parts ...T) ops.Handle { return pack(s, parts, customdevice.Type{}) }

// pack takes the type of the result, or the zero Type if the processes have yet to tell each other their shapes.
func pack[T any](s *ops.Scope, parts []T, whole customdevice.Type) ops.Handle {
	widths := driver.Widths(s.Device())
	if (*step.Scope)(s).Traced() {
		return s.Fail(customdevice.OpPack, step.ErrTracedMove)
	}
	if widths == nil {
		return s.Fail(customdevice.OpPack, invalid.Argument("the scope's device is not a parallel one; make one with parallel.New"))
	}
	handles := make([]ops.Handle, len(parts))
	for i, part := range parts {
		handles[i] = handleOf(s, part)
	}
	if whole.DType == 0 {
		whole = packedType(s, handles, widths)
	}
	return ops.Apply(s, customdevice.OpPack, driver.PackAttrs(s.Device(), whole), handles...)
}

// Unpack waits for x, and returns its part on each component, as handles of those devices. The parts share x's
// memory, and outlive it. A part on a component with several replicas is per-device. If x is not on a parallel
// device, the result is one failed handle for each component of the scope's device.
func Unpack(s *ops.Scope, x ops.Handle) []ops.Handle {
	if widths := driver.Widths(x.Device()); widths != nil {
		return ops.ApplyN(s.On(x.Device()), len(widths), customdevice.OpUnpack, driver.PackAttrs(x.Device(), customdevice.Type{}), x)
	}
	err := x.Err()
	if err == nil {
		err = invalid.Argument("the handle is not on a parallel device, so it has no parts; read it as it is")
	}
	parts := make([]ops.Handle, max(1, len(driver.Widths(s.Device()))))
	for i := range parts {
		parts[i] = s.Fail(customdevice.OpUnpack, err)
	}
	return parts
}

// DeviceIndex returns each replica's index, as a per-device int32 scalar.
func DeviceIndex(s *ops.Scope) ops.Handle { return ops.Apply(s, "DeviceIndex", nil) }

// Vary returns x as a per-device value, at no cost. Use it to reduce a mirrored value on purpose, or to get each
// replica's own gradient of one.
func Vary(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Apply(s, "Vary", nil, x) }

// UnpackReplicas is [Unpack] all the way down: it returns x on each replica. On a plain device that is x itself.
func UnpackReplicas(s *ops.Scope, x ops.Handle) (parts []ops.Handle) {
	if driver.Widths(x.Device()) == nil {
		return []ops.Handle{x}
	}
	for _, part := range Unpack(s, x) {
		if part.Err() != nil {
			return slices.Repeat([]ops.Handle{part}, len(customdevice.Leaves(x.Device())))
		}
		parts = append(parts, UnpackReplicas(s, part)...)
	}
	return parts
}

// PackReplicas is [Pack] with one part for each replica, however the scope's device is nested, or plain.
func PackReplicas[T any](s *ops.Scope, parts ...T) ops.Handle {
	return packReplicas(s, parts, customdevice.Type{})
}

func packReplicas[T any](s *ops.Scope, parts []T, whole customdevice.Type) ops.Handle {
	if replicas := len(customdevice.Leaves(s.Device())); len(parts) != replicas {
		return s.Fail(customdevice.OpPack, invalid.Argument("there are %d parts for %d replicas; give one for each", len(parts), replicas))
	}
	topology, ok := customdevice.Find[customdevice.Topology](s.Device())
	if !ok {
		return Vary(s, Replicate(s, parts[0]))
	}
	var packed []ops.Handle
	for _, component := range topology.Components() {
		width := customdevice.Replicas(component)
		if driver.Widths(component) == nil {
			packed = append(packed, handleOf(s, parts[0]))
		} else {
			packed = append(packed, PackReplicas(s.On(component), parts[:width]...))
		}
		parts = parts[width:]
	}
	return pack(s, packed, whole)
}
