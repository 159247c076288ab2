package parallel

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/even"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// AllReduce combines the replicas' parts of x, element by element, into a mirrored value. They must have one shape.
func AllReduce(s *ops.Scope, x ops.Handle, reduction collective.Reduction) ops.Handle {
	return ops.Apply(s, "AllReduce", customdevice.Attrs{"reduction": reduction.String()}, x)
}

// AllReduceAll is [AllReduce] for several values, of any types and shapes, at the cost of one collective.
func AllReduceAll(s *ops.Scope, values []ops.Handle, reduction collective.Reduction) []ops.Handle {
	if len(values) == 0 {
		return nil
	}
	return ops.ApplyN(s, len(values), "AllReduce", customdevice.Attrs{"reduction": reduction.String()}, values...)
}

// Reduce is [AllReduce] with a per-device result, which is zeros on every replica but the root.
func Reduce(s *ops.Scope, x ops.Handle, reduction collective.Reduction, root int) ops.Handle {
	return ops.Apply(s, "Reduce", customdevice.Attrs{"reduction": reduction.String(), "root": root}, x)
}

// ReduceScatter is [AllReduce] with the result's rows split among the replicas, as [Shard] splits them.
func ReduceScatter(s *ops.Scope, x ops.Handle, reduction collective.Reduction) ops.Handle {
	return ops.Apply(s, "ReduceScatter", customdevice.Attrs{"reduction": reduction.String()}, x)
}

// Broadcast returns the root replica's part of x as a mirrored value. The parts must have one shape.
func Broadcast(s *ops.Scope, x ops.Handle, root int) ops.Handle {
	return ops.Apply(s, "Broadcast", customdevice.Attrs{"root": root}, x)
}

// AllGather joins the replicas' parts of x along axis 0 into a mirrored value, and so undoes [Shard].
// Scalars join into a vector.
func AllGather(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Apply(s, "AllGather", nil, x) }

// Gather is [AllGather] with a per-device result, which has no rows on every replica but the root.
func Gather(s *ops.Scope, x ops.Handle, root int) ops.Handle {
	return ops.Apply(s, "GatherToRoot", customdevice.Attrs{"root": root}, x)
}

// Scatter splits the rows of the root replica's part of x among the replicas, as [Shard] splits them. The other
// parts are ignored: they have the root's shape or, as after [Gather], no rows.
func Scatter(s *ops.Scope, x ops.Handle, root int) ops.Handle {
	return ops.Apply(s, "ScatterFromRoot", customdevice.Attrs{"root": root, "rows": evenRows(x, root)}, x)
}

// AllToAll splits each replica's rows of x as [Shard] would, and gives every replica its part from each, in order.
func AllToAll(s *ops.Scope, x ops.Handle) ops.Handle {
	var rows []int
	for replica := range customdevice.Replicas(x.Device()) {
		rows = append(rows, evenRows(x, replica)...)
	}
	return ops.Apply(s, "AllToAll", customdevice.Attrs{"rows": rows}, x)
}

func evenRows(x ops.Handle, replica int) []int {
	if shape := x.Type().ShapeOn(replica); len(shape) > 0 {
		return even.Parts(shape[0], customdevice.Replicas(x.Device()))
	}
	return nil // the op will say what is wrong
}

// Permute moves each replica i's part of x to replica destinations[i]. [collective.Shift] gives those of a ring.
func Permute(s *ops.Scope, x ops.Handle, destinations []int) ops.Handle {
	return ops.Apply(s, "Permute", customdevice.Attrs{"destinations": destinations}, x)
}

// Barrier keeps every replica from its later ops until all have finished their earlier ones. It does not hold up
// the caller.
func Barrier(s *ops.Scope) { ops.ApplyN(s, 0, "Barrier", nil) }

// Sum adds up x over all replicas and the given axes, into a mirrored value. No axes means all, and otherwise they must
// include axis 0, along which the replicas' parts make the whole.
func Sum(s *ops.Scope, x ops.Handle, axes ...int) ops.Handle {
	return AllReduce(s, ownSum(s, "Sum", x, axes), collective.Sum)
}

// ownSum returns each replica's part of a sum over all of them.
func ownSum(s *ops.Scope, name string, x ops.Handle, axes []int) ops.Handle {
	switch t := x.Type(); {
	case x.Err() != nil:
	case t.Kind == customdevice.Mirrored:
		return s.Fail(name, invalid.Argument("the value is mirrored, so it has no parts to combine; shard the data with parallel.Shard, use ops.%s, or pass parallel.Vary of it", name))
	case len(axes) > 0 && !slices.Contains(axes, 0) && !slices.Contains(axes, -len(t.Shape())):
		return s.Fail(name, invalid.Argument("axes %v leave out axis 0, so each replica has its own results; use ops.%s", axes, name))
	}
	return ops.Sum(s, x, axes...)
}

// Mean is [Sum] over the number of elements summed. So it weighs examples and not replicas, however a batch was sharded.
func Mean(s *ops.Scope, x ops.Handle, axes ...int) ops.Handle {
	if x.DType().IsInteger() {
		return s.Fail("Mean", invalid.Argument("the mean of %v values would be rounded; cast them to a float type", x.DType()))
	}
	if catalog.IsHalf(x.DType()) { // which cannot hold the count
		return ops.Cast(s, Mean(s, ops.Cast(s, x, tensor.Float32), axes...), x.DType())
	}
	// Where the sum overflows, that of the terms scaled down by a power of two stands in. One collective carries both.
	const shrink = 0x1p-40
	sums := []ops.Handle{ownSum(s, "Mean", x, axes), ops.Sum(s, ops.Scale(s, ops.StopGradient(s, x), shrink), axes...)}
	totals := AllReduceAll(s, sums, collective.Sum)
	total, count := totals[0], float64(x.Len()/max(totals[0].Len(), 1))
	plain, shrunk := ops.Div(s, total, ops.Scalar(s, total, count)), ops.Div(s, totals[1], ops.Scalar(s, total, count*shrink))
	finite := ops.Less(s, ops.Abs(s, total), ops.Scalar(s, total, math.Inf(1)))
	// The gradient is the same either way. If it waited for the choice, a trace could not take a fused loss from its gradient's op.
	mean := ops.Handle((*step.Scope)(s).StraightThrough(step.Handle(plain), step.Handle(ops.Where(s, finite, plain, shrunk))))
	span.NoteMean(step.Handle(x), step.Handle(mean))
	return mean
}

// Rows returns the length of axis 0 of x: on all replicas together, if it is per-device. That is the size of a sharded
// batch. It is 0 for a scalar, or if the op failed.
func Rows(x ops.Handle) (rows int) {
	span.NoteRows(step.Handle(x))
	return step.Handle(x).Rows()
}
