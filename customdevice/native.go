package customdevice

import "context"

// NativeCollectives is the optional interface of a device that runs collectives through a library of its own, such as
// NCCL. The device must call [Site.AgreeOnNative] before each such collective.
type NativeCollectives interface {
	// CollectiveLibrary names the library, with whatever else must match between replicas, as in "nccl 2.21". The name
	// must never change. An empty name means that the device has no such library.
	CollectiveLibrary() string
}

// AgreeOnNative reports whether every replica is about to run the collective op through its library. If so, the device
// must run the op, and otherwise it must decline it. A device that would decline the op anyway need not ask.
//
// If the devices of all replicas name the same library in [NativeCollectives], the replicas vote, and the call waits
// for them as a collective does. A replica whose device or wrapper declines the op votes no. In any other case, or if
// there is only one replica or any is on a remote worker, the answer is false at once. To ask about a node of a graph,
// first set Line to that node's line.
func (s Site) AgreeOnNative(ctx context.Context, op Op) (bool, error) {
	return s.ir().VoteNative(ctx, op.Name+" "+op.Attrs.String())
}
