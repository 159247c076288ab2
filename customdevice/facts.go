package customdevice

import (
	"context"

	"github.com/lockstep/lockstep/collective"
)

// Topology is the optional interface of a device that runs each op on several others.
type Topology interface {
	// Components returns the devices in this process, in order. The caller must not change the slice.
	Components() []Device
}

// Queueing is the optional interface of a device whose Execute may return before the op has run.
type Queueing interface {
	// Queues reports whether it does.
	Queues() bool
}

// Spread is the optional interface of a parallel device whose replicas are in several processes, all of which run
// the same steps on it.
type Spread interface {
	// Span says which of all the replicas are in this process.
	Span() (start, stop, replicas int)
	// Processes returns this process's member of a group of them all: the running step's own, if there is one.
	Processes() *collective.Comm
	// Begin starts a step. Once the devices have finished, end gets a description of the step and its error. It
	// returns an error unless every process has succeeded in the same step.
	Begin(*Step) (end func(ctx context.Context, what string, err error) error, err error)
}

// A MeetingPlace is the optional interface of a device whose collectives run in another process.
type MeetingPlace interface {
	// NewGroup makes the group of the given leaves, of which this device is one, for use until ctx ends. It has the
	// members of the leaves that are in this process.
	NewGroup(ctx context.Context, leaves []Device, options ...collective.Option) (*collective.Group, error)
}

// A Recoverer is the optional interface of a device that can move when the machine beneath it is lost. The values
// that it held are then DataLoss to read or compute with, but can still be aliased and freed.
type Recoverer interface {
	// Recover moves the device if it has to, and then says what it did. Otherwise it returns "".
	Recover(ctx context.Context) (string, error)
}

// Unwrap returns the device that d wraps, if d has a method Unwrap() Device, and nil otherwise.
func Unwrap(d Device) Device {
	if wrapper, ok := d.(interface{ Unwrap() Device }); ok {
		return wrapper.Unwrap()
	}
	return nil
}

// Find returns the first device that is a T, among d and those beneath it by [Unwrap].
func Find[T any](d Device) (found T, ok bool) {
	for ; d != nil && !ok; d = Unwrap(d) {
		found, ok = d.(T)
	}
	return found, ok
}

// Replicas returns how many leaf devices run each of d's ops, in all processes. A plain device is one replica.
func Replicas(d Device) int {
	if spread, ok := Find[Spread](d); ok {
		_, _, replicas := spread.Span()
		return replicas
	}
	total := 0
	for _, width := range Widths(d) {
		total += width
	}
	return max(total, 1)
}

// Span returns those of d's replicas that this process holds: all, unless d is a [Spread].
func Span(d Device) (start, stop int) {
	if spread, ok := Find[Spread](d); ok {
		start, stop, _ = spread.Span()
		return start, stop
	}
	return 0, Replicas(d)
}

// Leaves returns the device of each replica that this process holds.
func Leaves(d Device) (leaves []Device) {
	topology, ok := Find[Topology](d)
	if !ok {
		return []Device{d}
	}
	for _, component := range topology.Components() {
		leaves = append(leaves, Leaves(component)...)
	}
	return leaves
}

// Widths returns the number of replicas in each of d's components, or nil for a plain device.
func Widths(d Device) []int {
	topology, ok := Find[Topology](d)
	if !ok {
		return nil
	}
	components := topology.Components()
	widths := make([]int, len(components))
	for i, component := range components {
		widths[i] = Replicas(component)
	}
	return widths
}
