// Package sharded moves the rows of sharded values to and from the replicas that hold them.
package sharded

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/shard"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// OwnRows returns those of a sharded value that this process holds.
func OwnRows(d customdevice.Device, shape tensor.Shape) (start, stop int) {
	first, last := customdevice.Span(d)
	replicas := customdevice.Replicas(d)
	return shard.Start(shape, replicas, first), shard.Start(shape, replicas, last)
}

// A First is the first value of a variable that its device shards, as variable.New takes it from a process that has only its
// [OwnRows].
type First struct {
	Whole customdevice.Type
	Own   *tensor.Tensor
}

// Place returns the sharded value of which this process brings [OwnRows]. If those have been donated, so are their parts.
func Place(s *ops.Scope, whole customdevice.Type, own *tensor.Tensor) ops.Handle {
	loan := memory.Borrow(own)
	defer loan.Release()
	first, last := customdevice.Span(s.Device())
	var parts []*tensor.Tensor
	start := 0
	for _, rows := range shard.Rows(whole.Shape(), customdevice.Replicas(s.Device()))[first:last] {
		part, err := own.Rows(start, start+rows)
		if err != nil {
			return s.Fail(customdevice.OpPack, err)
		}
		if loan != nil && !loan.Foreign() {
			memory.Donate(part, len(part.Bytes()))
		}
		parts, start = append(parts, part), start+rows
	}
	return ops.Handle((*step.Scope)(s).FromParts(step.Handle(parallel.PackReplicas(s, parts...)), whole))
}

// Parts returns the per-device parts of a sharded value.
func Parts(s *ops.Scope, x ops.Handle) ops.Handle {
	return ops.Handle((*step.Scope)(s).PartsOf(step.Handle(x)))
}

// FirstRows returns where each replica's rows of a sharded value begin, as a per-device int64 scalar.
func FirstRows(s *ops.Scope, shape tensor.Shape) ops.Handle {
	starts := make([]int64, customdevice.Replicas(s.Device()))
	for replica := range starts {
		starts[replica] = int64(shard.Start(shape, len(starts), replica))
	}
	return ops.Gather(s, ops.Const(s, starts), 0, parallel.DeviceIndex(s))
}
