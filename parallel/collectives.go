package parallel

import (
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
)

// AllReduce combines the replicas' parts of x, element by element, into a mirrored value. They must have one shape.
func AllReduce(s *ops.Scope, x ops.Handle, reduction collective.Reduction) ops.Handle {
	return ops.Apply(s, "AllReduce", customdevice.Attrs{"reduction": reduction.String()}, x)
}

// Broadcast returns the root replica's part of x as a mirrored value. The parts must have one shape.
func Broadcast(s *ops.Scope, x ops.Handle, root int) ops.Handle {
	return ops.Apply(s, "Broadcast", customdevice.Attrs{"root": root}, x)
}

// AllGather joins the replicas' parts of x along axis 0 into a mirrored value, and so undoes [Shard].
// Scalars join into a vector.
func AllGather(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Apply(s, "AllGather", nil, x) }

// Sum adds up all elements of all replicas' parts of x, into a mirrored scalar.
func Sum(s *ops.Scope, x ops.Handle) ops.Handle { return AllReduce(s, ops.Sum(s, x), collective.Sum) }

// Mean is [Sum] over the number of elements. So it weighs examples and not replicas, however a batch was sharded.
func Mean(s *ops.Scope, x ops.Handle) ops.Handle {
	if x.DType().IsInteger() {
		return s.Fail("Mean", invalid("the mean of %v values would be rounded; cast them to a float type", x.DType()))
	}
	sum := Sum(s, x)
	return ops.Div(s, sum, ops.Scalar(s, sum, float64(x.Len())))
}
