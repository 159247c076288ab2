package collective

import (
	"context"

	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/tensor"
)

// A CallOption adjusts one collective call.
type CallOption struct {
	label  string
	counts []int
}

// WithLabel names a call. Members must agree on it, so that two calls that look alike are never mixed up.
func WithLabel(name string) CallOption { return CallOption{label: name} }

// WithCounts gives the length of each member's part in [Scatter], [ReduceScatter] and [AllToAll]. Without it the parts
// are as even as possible, larger ones first.
func WithCounts(lengths []int) CallOption {
	if lengths == nil {
		lengths = []int{}
	}
	return CallOption{counts: lengths}
}

// merge lets the last label and the last counts win.
func merge(options []CallOption) (merged ccl.CallOptions) {
	for _, option := range options {
		if option.label != "" {
			merged.Label = option.label
		}
		if option.counts != nil {
			merged.Counts = option.counts
		}
	}
	return merged
}

// AllReduce combines every member's src, element by element, and gives each member the result in dst, which has the
// length of src.
func AllReduce[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, reduction Reduction, options ...CallOption) error {
	call := ccl.Call{Kind: ccl.AllReduce, Reduction: ccl.Reduction(reduction)}
	_, err := c.engine().Do(ctx, &call, merge(options), ccl.BufferOf(dst, src))
	return err
}

// AllReduceTensors is [AllReduce] for several tensors at once, at the cost of one call. It overwrites the tensors
// of dst, which have the types and shapes of those in src. Members must agree on the shapes too.
func AllReduceTensors(ctx context.Context, c *Comm, dst, src []*tensor.Tensor, reduction Reduction, options ...CallOption) error {
	return c.engine().AllReduceTensors(ctx, dst, src, ccl.Reduction(reduction), merge(options))
}

// Reduce is [AllReduce] with a result for the root alone. The others' dst is ignored.
func Reduce[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, reduction Reduction, root int, options ...CallOption) error {
	call := ccl.Call{Kind: ccl.Reduce, Reduction: ccl.Reduction(reduction), Root: root}
	_, err := c.engine().Do(ctx, &call, merge(options), ccl.BufferOf(dst, src))
	return err
}

// ReduceScatter splits the result of [AllReduce] into one part for each member, and returns this member's.
func ReduceScatter[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, reduction Reduction, options ...CallOption) ([]T, error) {
	call := ccl.Call{Kind: ccl.ReduceScatter, Reduction: ccl.Reduction(reduction)}
	return ccl.Typed[T](c.engine().Do(ctx, &call, merge(options), ccl.BufferOf(dst, src)))
}

// Broadcast copies the root's values into those of every other member, which are as many.
func Broadcast[T tensor.Element](ctx context.Context, c *Comm, values []T, root int, options ...CallOption) error {
	call := ccl.Call{Kind: ccl.Broadcast, Root: root}
	_, err := c.engine().Do(ctx, &call, merge(options), ccl.BufferOf(values, values))
	return err
}

// AllGather returns every member's src, one after another in order of rank. They may differ in length.
func AllGather[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, options ...CallOption) ([]T, error) {
	call := ccl.Call{Kind: ccl.AllGather}
	return ccl.Typed[T](c.engine().Do(ctx, &call, merge(options), ccl.BufferOf(dst, src)))
}

// Gather is [AllGather] with a result for the root alone. The others' is empty.
func Gather[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, root int, options ...CallOption) ([]T, error) {
	call := ccl.Call{Kind: ccl.Gather, Root: root}
	return ccl.Typed[T](c.engine().Do(ctx, &call, merge(options), ccl.BufferOf(dst, src)))
}

// Scatter splits the root's src into one part for each member, and returns this member's. The others' src is ignored.
func Scatter[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, root int, options ...CallOption) ([]T, error) {
	call := ccl.Call{Kind: ccl.Scatter, Root: root}
	return ccl.Typed[T](c.engine().Do(ctx, &call, merge(options), ccl.BufferOf(dst, src)))
}

// AllToAll splits every member's src into one part for each member, and returns the parts that are for this one, in
// order of their senders' ranks. Members may differ in the length of src, and in their [WithCounts].
func AllToAll[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, options ...CallOption) ([]T, error) {
	call := ccl.Call{Kind: ccl.AllToAll}
	return ccl.Typed[T](c.engine().Do(ctx, &call, merge(options), ccl.BufferOf(dst, src)))
}

// Permute sends the src of each member i to member destinations[i], and returns what this member is sent.
// All pass the same destinations, which name each rank once. The lengths of src may differ.
func Permute[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, destinations []int, options ...CallOption) ([]T, error) {
	call := ccl.Call{Kind: ccl.Permute, Table: destinations}
	return ccl.Typed[T](c.engine().Do(ctx, &call, merge(options), ccl.BufferOf(dst, src)))
}

// Shift returns the destinations by which [Permute] moves data around a ring, from rank i to rank i+by.
func Shift(size, by int) []int { return ccl.Shift(size, by) }

// Barrier returns once every member has called it.
func Barrier(ctx context.Context, c *Comm, options ...CallOption) error {
	call := ccl.Call{Kind: ccl.Barrier}
	_, err := c.engine().Do(ctx, &call, merge(options))
	return err
}

// Send gives values to the member that calls [Receive] with as many of the same type. It is never buffered: it
// returns only once that call has been made. The nth send from one member to another meets the nth receive, and
// both fail if either is cancelled. To send and receive at once, use [SendReceive].
func Send[T tensor.Element](ctx context.Context, c *Comm, values []T, to int, options ...CallOption) error {
	call := ccl.Call{Kind: ccl.Send, Peer: to}
	_, err := c.engine().Do(ctx, &call, merge(options), ccl.BufferOf(values, values))
	return err
}

// Receive fills values from a [Send].
func Receive[T tensor.Element](ctx context.Context, c *Comm, values []T, from int, options ...CallOption) error {
	call := ccl.Call{Kind: ccl.Receive, Peer: from}
	_, err := c.engine().Do(ctx, &call, merge(options), ccl.BufferOf(values, values))
	return err
}

// Nobody takes the place of a rank in [SendReceive], to skip the send or the receive.
const Nobody = ccl.Nobody

// SendReceive sends src to the member of rank to, and at the same time fills dst from the member of rank from, as a
// step of a ring or a tree does. No other member takes part. The sending half is matched by a SendReceive or a
// [Receive], and the receiving half by a SendReceive or a [Send]. Either rank may be [Nobody], and both may be the
// member's own. The buffers may overlap in any way, at the cost of a copy.
//
// Over a transport it takes one latency, where Send takes two. The price is that a half can succeed although the other
// end has just cancelled its call. A [Hook] sees each half as a call. Under [Start], one of the ranks must be Nobody.
func SendReceive[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, to, from int, options ...CallOption) error {
	return c.engine().SendReceive(ctx, ccl.BufferOf(dst, src), to, from, merge(options))
}
