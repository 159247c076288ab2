package driver

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/ccl"
)

// A Rendezvous is the optional interface of a device whose collectives run in another process.
type Rendezvous interface {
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

// GroupOf gathers some members of one group, which may have others elsewhere.
func GroupOf(members []*collective.Comm) *collective.Group {
	converted := make([]*ccl.Comm, len(members))
	for i, c := range members {
		converted[i] = (*ccl.Comm)(c)
	}
	return (*collective.Group)(ccl.GroupOf(converted...))
}

// IsNetworked reports whether some of a device's replicas are in other processes.
func IsNetworked(d customdevice.Device) bool {
	start, stop := customdevice.Span(d)
	return stop-start < customdevice.Replicas(d) || slices.ContainsFunc(customdevice.Leaves(d), func(leaf customdevice.Device) bool {
		_, onWorker := customdevice.Find[Rendezvous](leaf)
		return onWorker
	})
}
