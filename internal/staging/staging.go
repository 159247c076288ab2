// Package staging holds what packages function, ops and parallel share to trace a step.
package staging

import (
	"fmt"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// A Recorder takes the calls of a traced step in place of its device.
type Recorder interface {
	customdevice.Device
	// Import returns the buffer that stands for something which each call supplies. One key always gives one buffer.
	Import(key any, t customdevice.Type) customdevice.Buffer
}

// A Setting is what a trace depends on of the scope that calls it.
type Setting struct {
	Device   customdevice.Device
	Mode     uint8 // an ops.Mode
	Examples int   // of its part, or 0
}

// Besides ops, the observers of a step are told of these, which have no results.
const (
	Download = "(download)" // of its operand, as the attribute "value"
	Mean     = "(mean)"     // its second operand is the mean of its first
)

// RandomKey is the key under which the key of a call's first random draw is imported.
type RandomKey struct{}

// ErrUntraceable marks what a step can do only eagerly.
var ErrUntraceable = tensor.Errorf(tensor.FailedPrecondition, "the function cannot be traced")

// Untraceable returns an ErrUntraceable with its reason.
func Untraceable(reason string) error { return fmt.Errorf("%w: %s", ErrUntraceable, reason) }

// ErrShard says why data cannot be placed in a trace.
var ErrShard = Untraceable("it moves data onto or off its device, and a trace would keep the first call's for good; do that outside, and pass the handle as an argument")
