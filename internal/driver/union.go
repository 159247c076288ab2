package driver

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// A Union is devices that share a memory, and so can store and compute a mirrored value once. Its methods stand for the same
// call to each member, and return each member's results. It is safe for concurrent use.
type Union interface {
	// OnHost reports whether the memory is the host's, where members that do not meet exchange their values.
	OnHost() bool
	// Upload makes a mirrored value.
	Upload(ctx context.Context, t *tensor.Tensor) ([][]customdevice.Buffer, error)
	// Adopt makes a mirrored value from a buffer of the first member, which stays the caller's.
	Adopt(ctx context.Context, b customdevice.Buffer) ([][]customdevice.Buffer, error)
	// Execute runs a graph, or a built-in op whose results are mirrored. If the union is complete, no other replica takes
	// part in collectives and nobody watches those: only then can the op be an all-reduce. It may decline.
	Execute(ctx context.Context, op *Op, calls []Call, complete bool) ([][]customdevice.Buffer, error)
}

// A Call is one member's part in a union's op. Its site has no timer.
type Call struct {
	Site     *customdevice.Site
	Operands []customdevice.Buffer
}

// A MemberError is a union's failure that is due to one member.
type MemberError struct {
	Member int
	Err    error
}

func (e *MemberError) Error() string { return e.Err.Error() }

func (e *MemberError) Unwrap() error { return e.Err }

// MemoryOf returns what d has in common with those that it can be in a union with, or nil. A wrapper can be in none, since
// it must see every call.
func MemoryOf(d customdevice.Device) any { return shortcutsOf(d).Memory }

// Unite returns the union of devices that can be in one. Each is the given replica of the graphs to come.
func Unite(devices []customdevice.Device, replicas []int) Union {
	return shortcutsOf(devices[0]).Unite(devices, replicas)
}
