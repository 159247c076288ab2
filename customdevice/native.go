package customdevice

import "context"

// NativeCollectives is the optional interface of a device that can run collectives in a way of its own, as through NCCL.
// It must call [Site.AgreeOnNative] before each.
type NativeCollectives interface {
	// CollectiveLibrary names the way, with whatever must match between replicas, as in "nccl 2.21". It never changes.
	// An empty name means none.
	CollectiveLibrary() string
}

// AgreeOnNative reports whether every replica is about to run a collective natively. If so the device must run it, and
// otherwise it must decline it. A device that would decline it anyway need not ask.
//
// It waits for the other replicas, as a collective does, if all of their devices name the same library in
// [NativeCollectives]. One whose op is declined, even by a wrapper, then votes no from the op's kernel. In any other case,
// and with one replica or a remote one, it is false at once. For a node of a graph, first set Line to the node's.
func (s Site) AgreeOnNative(ctx context.Context, op Op) (bool, error) {
	return s.ir().VoteNative(ctx, op.Name+" "+op.Attrs.String())
}
