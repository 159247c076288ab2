package variable

import (
	"context"
	"io"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

// What variables do differently on a device that spans processes.

// processesOf returns the group of the processes that hold the variables, or nil if this one holds them all.
func processesOf(variables []*Variable) *collective.Comm {
	for _, v := range variables {
		if v == nil {
			continue
		}
		if processes := job.Processes(v.device); processes != nil {
			return processes
		}
	}
	return nil
}

// everyReplica returns a per-device value on each replica, wherever that is.
func everyReplica(s *ops.Scope, x ops.Handle) (parts []ops.Handle) {
	if job.Processes(x.Device()) == nil {
		return parallel.UnpackReplicas(s, x)
	}
	s = s.On(x.Device())
	all := parallel.AllGather(s, ops.Reshape(s, x, -1))
	for replica, offset := range driver.IR(x.Type()).Offsets(customdevice.Replicas(x.Device())) {
		shape := x.Type().ShapeOn(replica)
		parts = append(parts, ops.Reshape(s, ops.Slice(s, all, 0, offset, offset+shape.Len()), shape...))
	}
	return parts
}

// A publisher puts what write writes in its place. It may call write any number of times, or not at all.
type publisher func(write func(io.Writer) error) error

// inFirst has the first of the processes that hold the variables publish, and tells the others how that went.
func inFirst(ctx context.Context, variables []*Variable, publish publisher) publisher {
	return func(write func(io.Writer) error) (err error) {
		processes := processesOf(variables)
		if job.IsFirst(processes) {
			err = publish(write)
		}
		return job.Agree(ctx, processes, job.Saved, "", err)
	}
}
