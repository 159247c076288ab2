package driver

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// Shortcuts are what one of our devices can do for less than the contract allows.
type Shortcuts struct {
	// Execute is the device's own, for an op that crosses no devices. Its results need no check. It neither keeps nor
	// changes what site and op point to. The caller frees each result once, and then forgets it: the device may use the
	// same buffer again. It may decline, and leave the op to the long way.
	Execute func(ctx context.Context, site *customdevice.Site, op *Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error)
	// View returns the memory of a complete buffer in place of a copy, or nil if it cannot.
	View func(customdevice.Buffer) *tensor.Tensor
	// Memory is the same for the devices that can be in one union.
	Memory any

	// Unite returns the union of devices that have one Memory. Each is the given replica of the graphs to come.
	Unite func(devices []customdevice.Device, replicas []int) Union

	// ShardsFrom is the least size of a variable that a parallel device shards, or 0 if it shards none.
	ShardsFrom int

	// TimesCalls says that a device which queues its work does that of a call at once, if the call's site has a timer.
	TimesCalls bool
}

// TimesCalls returns that of the device's shortcuts.
func TimesCalls(d customdevice.Device) bool { return shortcutsOf(d).TimesCalls }

// A Native is embedded in a device that has shortcuts. It adds nothing to the device's public methods.
type Native struct {
	device    customdevice.Device
	shortcuts Shortcuts
}

// NewNative returns what d is to embed.
func NewNative(d customdevice.Device, shortcuts Shortcuts) Native { return Native{d, shortcuts} }

func (n *Native) embedded() *Native { return n }

// shortcutsOf returns those of d. A wrapper has none, even if it embeds our device, since it must see every call.
func shortcutsOf(d customdevice.Device) (none Shortcuts) {
	defer func() { _ = recover() }() // what a wrapper embeds may be nil
	if native, ok := d.(interface{ embedded() *Native }); ok && native.embedded().device == d {
		return native.embedded().shortcuts
	}
	return none
}

// View returns the memory of a complete buffer, if d can show it. It is valid while the buffer is, and must not be
// changed.
func View(d customdevice.Device, b customdevice.Buffer) *tensor.Tensor {
	if view := shortcutsOf(d).View; view != nil {
		return view(b)
	}
	return nil
}
