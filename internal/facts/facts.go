// Package facts holds what our own packages ask of devices, beyond the contract in customdevice.
package facts

import (
	"context"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// Spread is the optional interface of a parallel device whose replicas are in several processes, all of which run
// the same steps on it.
type Spread interface {
	// Span says which of all the replicas are in this process.
	Span() (start, stop, replicas int)
	// Processes returns this process's member of a group of them all: the running step's own, if there is one.
	Processes() *collective.Comm
	// Begin starts a step.
	Begin(*customdevice.Step) (JointStep, error)
}

// A JointStep is one process's part in a step on a [Spread]. It takes one Vote, and then one End.
type JointStep interface {
	// Number tells the step from the device's others, and is the same in every process.
	Number() uint64
	// Vote gets a description of the step, its writes and its error, once nothing else in this process can fail it.
	// It returns an error unless every process has succeeded in the same step, with the same writes.
	Vote(ctx context.Context, what string, writes []Write, err error) error
	// End says what this process has made of the step, and lets the next begin.
	End(committed bool)
}

// A Write is a value that a step would give to a mirrored variable.
type Write struct {
	Variable string
	Lineage  uint64 // where two processes have the same, they have the same value
	Read     func() (*tensor.Tensor, error)
}

// A MeetingPlace is the optional interface of a device whose collectives run in another process.
type MeetingPlace interface {
	// NewGroup makes the group of the given leaves, of which this device is one, for use until ctx ends. It has the
	// members of the leaves that are in this process.
	NewGroup(ctx context.Context, leaves []customdevice.Device, options ...collective.Option) (*collective.Group, error)
}

// A Recoverer is the optional interface of a device that can move when the machine beneath it is lost. The values
// that it held are then DataLoss to read or compute with, but can still be aliased and freed.
type Recoverer interface {
	// Recover moves the device if it has to, and then says what it did. Otherwise it returns "".
	Recover(ctx context.Context) (string, error)
}
