package variable

import (
	"context"
	"io"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// What variables do differently on a device that spans processes.

// joinedDevice returns one of the variables' that spans processes, or nil.
func joinedDevice(variables []*Variable) customdevice.Device {
	for _, v := range variables {
		if v != nil && job.Of(v.device) != nil {
			return v.device
		}
	}
	return nil
}

// processesOf returns the group of the processes that hold the variables, or nil if this one holds them all.
func processesOf(variables []*Variable) *collective.Comm {
	return job.Processes(joinedDevice(variables))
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

// inFirst has the first of the processes save, and tells the others how that went.
func inFirst(ctx context.Context, processes *collective.Comm, save func() error) (err error) {
	if job.IsFirst(processes) {
		err = save()
	}
	return job.Agree(ctx, processes, job.Saved, "", err)
}

// relay has every process write one plain file of a snapshot that is spread, through publish, which calls write at most once.
//
// The processes agree before each replica's rows, and at the end. One that fails in between goes straight to its next agreement,
// and all stop there.
func (snap *snapshot) relay(ctx context.Context, metadata map[string]string, publish func(write func(io.Writer) error) error) error {
	const pieceSize = 4 << 20
	header, room, stopped := newHeader(metadata), make([]byte, pieceSize), false
	header.Entries = snap.entries
	holderOf := func(own bool, err error) (process int, _ error) {
		holds, err := job.Gather(ctx, snap.processes, job.Holder, own, err)
		stopped = err != nil
		return slices.Index(holds, true), err
	}
	err := publish(func(w io.Writer) error {
		return tensorfile.WriteSafetensors(w, header, false, func(e tensorfile.Entry, write func([]byte) error) error {
			v, isSharded := snap.sharded[e.Name]
			if !isSharded {
				return snap.writeOwn(ctx, e, write)
			}
			for replica := 0; v.firstRow(replica) < v.shape[0]; replica++ {
				var rows *tensor.Tensor
				var err error
				if own := replica - v.first; own >= 0 && own < len(v.parts) {
					rows, err = snap.reader.read(ctx, v.parts[own])
				}
				holder, err := holderOf(rows != nil, err)
				if err != nil {
					return err
				}
				size := (v.firstRow(replica+1) - v.firstRow(replica)) * v.shape[1:].Len() * e.DType.Size()
				if err := broadcast(ctx, snap.processes, holder, rows.Bytes(), room, size, write); err != nil {
					return err
				}
			}
			return nil
		})
	})
	if !stopped {
		_, err = holderOf(false, err)
	}
	return err
}

// broadcast has every process write the holder's bytes, through some room. One that cannot write takes part to the end.
func broadcast(ctx context.Context, processes *collective.Comm, holder int, own, room []byte, size int, write func([]byte) error) (writeErr error) {
	for start := 0; start < size; start += len(room) {
		piece := room[:min(size-start, len(room))]
		if processes.Rank() == holder {
			copy(piece, own[start:])
		}
		if err := collective.Broadcast(context.WithoutCancel(ctx), processes, piece, holder); err != nil {
			return err
		}
		if writeErr == nil {
			writeErr = write(piece)
		}
	}
	return writeErr
}
