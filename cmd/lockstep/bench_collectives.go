package main

import (
	"context"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/tensor"
)

// benchRoot is the root of every collective that has one.
const benchRoot = 0

// A collectiveBench is all that the benchmarks know of one collective.
type collectiveBench[T tensor.Element] struct {
	name, summary string
	noData        bool // it has no sizes to run over
	timesCopy     bool // a plain copy of the input is timed beside it

	bus    func(members float64) float64 // the bus bandwidth over the algorithm's, as nccl-tests defines it
	input  func(layout) int              // the length of a member's src
	output func(layout) []segment        // the definition of a member's result
	call   func(context.Context, *operands[T]) (result []T, err error)
}

// operands are a member's arguments, made before the clock starts.
type operands[T tensor.Element] struct {
	layout
	comm     *collective.Comm
	dst, src []T
	ring     []int // each member's next
}

func collectiveBenches[T tensor.Element]() []collectiveBench[T] {
	return []collectiveBench[T]{
		{
			name: "allreduce", summary: "a sum that every member gets", timesCopy: true,
			bus: func(n float64) float64 { return 2 * allButOwnPart(n) }, input: layout.whole, output: layout.sum,
			call: func(ctx context.Context, o *operands[T]) ([]T, error) {
				return o.dst, collective.AllReduce(ctx, o.comm, o.dst, o.src, collective.Sum)
			},
		},
		{
			name: "reduce", summary: "a sum that member 0 gets",
			bus: allParts, input: layout.whole, output: onRoot(layout.sum),
			call: func(ctx context.Context, o *operands[T]) ([]T, error) {
				return o.dst, collective.Reduce(ctx, o.comm, o.dst, o.src, collective.Sum, benchRoot)
			},
		},
		{
			name: "reducescatter", summary: "a sum of which each member gets a part",
			bus: allButOwnPart, input: layout.whole,
			output: func(l layout) []segment { return []segment{l.partOf(sumOfAll)} },
			call: func(ctx context.Context, o *operands[T]) ([]T, error) {
				return collective.ReduceScatter(ctx, o.comm, o.dst, o.src, collective.Sum)
			},
		},
		{
			name: "broadcast", summary: "a copy from member 0 to the others",
			bus: allParts, input: onRoot(layout.whole), output: layout.fromRoot,
			call: func(ctx context.Context, o *operands[T]) ([]T, error) {
				if o.rank == benchRoot {
					return nil, collective.Broadcast(ctx, o.comm, o.src, benchRoot)
				}
				return o.dst, collective.Broadcast(ctx, o.comm, o.dst, benchRoot)
			},
		},
		{
			name: "allgather", summary: "joining the members' parts on every member",
			bus: allButOwnPart, input: layout.part, output: layout.joined,
			call: func(ctx context.Context, o *operands[T]) ([]T, error) {
				return collective.AllGather(ctx, o.comm, o.dst, o.src)
			},
		},
		{
			name: "gather", summary: "joining the members' parts on member 0",
			bus: allButOwnPart, input: layout.part, output: onRoot(layout.joined),
			call: func(ctx context.Context, o *operands[T]) ([]T, error) {
				return collective.Gather(ctx, o.comm, o.dst, o.src, benchRoot)
			},
		},
		{
			name: "scatter", summary: "sending a part from member 0 to each member",
			bus: allButOwnPart, input: onRoot(layout.whole),
			output: func(l layout) []segment { return []segment{l.partOf(benchRoot)} },
			call: func(ctx context.Context, o *operands[T]) ([]T, error) {
				return collective.Scatter(ctx, o.comm, o.dst, o.src, benchRoot)
			},
		},
		{
			name: "alltoall", summary: "sending a part from each member to each member",
			bus: allButOwnPart, input: layout.whole, output: layout.partOfEach,
			call: func(ctx context.Context, o *operands[T]) ([]T, error) {
				return collective.AllToAll(ctx, o.comm, o.dst, o.src)
			},
		},
		{
			name: "permute", summary: "a shift around a ring, as one collective",
			bus: allParts, input: layout.whole, output: layout.fromPrevious,
			call: func(ctx context.Context, o *operands[T]) ([]T, error) {
				return collective.Permute(ctx, o.comm, o.dst, o.src, o.ring)
			},
		},
		{
			name: "sendrecv", summary: "a shift around a ring, as a send and a receive on each member",
			bus: allParts, input: layout.whole, output: layout.fromPrevious,
			call: func(ctx context.Context, o *operands[T]) ([]T, error) {
				return o.dst, collective.SendReceive(ctx, o.comm, o.dst, o.src, o.ring[o.rank], o.previous())
			},
		},
		{
			name: "barrier", summary: "a barrier", noData: true,
			bus: allParts, input: layout.whole,
			output: func(layout) []segment { return nil },
			call: func(ctx context.Context, o *operands[T]) ([]T, error) {
				return nil, collective.Barrier(ctx, o.comm)
			},
		},
	}
}

// These give how much of the size must cross the busiest member's link, in one direction.
func allParts(float64) float64              { return 1 }
func allButOwnPart(members float64) float64 { return (members - 1) / members }

// onRoot leaves the other members with nothing.
func onRoot[R any](f func(layout) R) func(layout) R {
	return func(l layout) (nothing R) {
		if l.rank != benchRoot {
			return nothing
		}
		return f(l)
	}
}
