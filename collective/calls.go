package collective

import (
	"context"

	"github.com/lockstep/lockstep/internal/invalid"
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

// AllReduce combines every member's src, element by element, and gives each member the result in dst, which has the
// length of src.
func AllReduce[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, reduction Reduction, options ...CallOption) error {
	_, err := c.do(ctx, &call{kind: allReduce, reduction: reduction}, options, bufferOf(dst, src))
	return err
}

// AllReduceTensors is [AllReduce] for several tensors at once, at the cost of one call. It overwrites the tensors
// of dst, which have the types and shapes of those in src. Members must agree on the shapes too.
func AllReduceTensors(ctx context.Context, c *Comm, dst, src []*tensor.Tensor, reduction Reduction, options ...CallOption) error {
	asked := call{kind: allReduce, reduction: reduction}
	if len(dst) != len(src) {
		asked.refusal, src = invalid.Argument("there are %d outputs for %d inputs; give one for each", len(dst), len(src)), nil
	}
	buffers := make([]buffer, len(src))
	for i, t := range src {
		buffers[i] = buffer{dtype: t.DType(), shape: append(tensor.Shape{}, t.Shape()...), dst: dst[i].Bytes(), src: t.Bytes()}
		if dst[i].DType() != t.DType() || !dst[i].Shape().Equal(buffers[i].shape) {
			asked.refusal = invalid.Argument("output %d is %v%v, but its input is %v; they must be alike", i, dst[i].DType(), dst[i].Shape(), buffers[i])
		}
	}
	_, err := c.do(ctx, &asked, options, buffers...)
	return err
}

// Reduce is [AllReduce] with a result for the root alone. The others' dst is ignored.
func Reduce[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, reduction Reduction, root int, options ...CallOption) error {
	_, err := c.do(ctx, &call{kind: reduce, reduction: reduction, root: root}, options, bufferOf(dst, src))
	return err
}

// ReduceScatter splits the result of [AllReduce] into one part for each member, and returns this member's.
func ReduceScatter[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, reduction Reduction, options ...CallOption) ([]T, error) {
	return typed[T](c.do(ctx, &call{kind: reduceScatter, reduction: reduction}, options, bufferOf(dst, src)))
}

// Broadcast copies the root's values into those of every other member, which are as many.
func Broadcast[T tensor.Element](ctx context.Context, c *Comm, values []T, root int, options ...CallOption) error {
	_, err := c.do(ctx, &call{kind: broadcast, root: root}, options, bufferOf(values, values))
	return err
}

// AllGather returns every member's src, one after another in order of rank. They may differ in length.
func AllGather[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, options ...CallOption) ([]T, error) {
	return typed[T](c.do(ctx, &call{kind: allGather}, options, bufferOf(dst, src)))
}

// Gather is [AllGather] with a result for the root alone. The others' is empty.
func Gather[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, root int, options ...CallOption) ([]T, error) {
	return typed[T](c.do(ctx, &call{kind: gather, root: root}, options, bufferOf(dst, src)))
}

// Scatter splits the root's src into one part for each member, and returns this member's. The others' src is ignored.
func Scatter[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, root int, options ...CallOption) ([]T, error) {
	return typed[T](c.do(ctx, &call{kind: scatter, root: root}, options, bufferOf(dst, src)))
}

// AllToAll splits every member's src into one part for each member, and returns the parts that are for this one, in
// order of their senders' ranks. Members may differ in the length of src, and in their [WithCounts].
func AllToAll[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, options ...CallOption) ([]T, error) {
	return typed[T](c.do(ctx, &call{kind: allToAll}, options, bufferOf(dst, src)))
}

// Permute sends the src of each member i to member destinations[i], and returns what this member is sent.
// All pass the same destinations, which name each rank once. The lengths of src may differ.
func Permute[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, destinations []int, options ...CallOption) ([]T, error) {
	return typed[T](c.do(ctx, &call{kind: permute, table: destinations}, options, bufferOf(dst, src)))
}

// Shift returns the destinations by which [Permute] moves data around a ring, from rank i to rank i+by.
func Shift(size, by int) []int {
	destinations := make([]int, min(max(size, 0), maxGroupSize))
	for rank := range destinations {
		destinations[rank] = (rank + by%size + size) % size
	}
	return destinations
}

// Barrier returns once every member has called it.
func Barrier(ctx context.Context, c *Comm, options ...CallOption) error {
	_, err := c.do(ctx, &call{kind: barrier}, options)
	return err
}

// Send gives values to the member that calls [Receive] with as many of the same type. It is never buffered: it
// returns only once that call has been made. The nth send from one member to another meets the nth receive, and
// both fail if either is cancelled. To send and receive at once, use [Permute] or [Start].
func Send[T tensor.Element](ctx context.Context, c *Comm, values []T, to int, options ...CallOption) error {
	_, err := c.do(ctx, &call{kind: send, peer: to}, options, bufferOf(values, values))
	return err
}

// Receive fills values from a [Send].
func Receive[T tensor.Element](ctx context.Context, c *Comm, values []T, from int, options ...CallOption) error {
	_, err := c.do(ctx, &call{kind: receive, peer: from}, options, bufferOf(values, values))
	return err
}
