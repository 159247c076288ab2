package variable

import (
	"context"
	"errors"
	"io"
	"runtime"
	"sync/atomic"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/shard"
	"github.com/lockstep/lockstep/internal/sharded"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A snapshot holds the values that some variables had at one moment, until it is released. Its step is over before anything is
// written, so what the processes do together does not depend on how often a store calls for the bytes.
type snapshot struct {
	processes *collective.Comm // or nil
	entries   []tensorfile.Entry
	whole     map[string]ops.Handle // by entry
	sharded   map[string]shardedValue
	reader    *reader
}

// A shardedValue is a sharded variable in a snapshot.
type shardedValue struct {
	shape    tensor.Shape
	replicas int
	first    int          // of this process's replicas
	parts    []ops.Handle // one for each of those
}

func (v shardedValue) firstRow(replica int) int { return shard.Start(v.shape, v.replicas, replica) }

func takeSnapshot(ctx context.Context, variables []*Variable) (*snapshot, error) {
	variables, err := distinct(variables)
	if err != nil {
		return nil, err
	}
	snap := &snapshot{whole: map[string]ops.Handle{}, sharded: map[string]shardedValue{}}
	err = ops.Run(ctx, nil, func(s *ops.Scope) error {
		for _, v := range variables {
			snap.add(s, v)
		}
		return nil
	})
	if err != nil {
		return nil, blameDevice(customdevice.MethodWait, err)
	}
	snap.processes, snap.reader = processesOf(variables), newReader(snap.entries)
	return snap, nil
}

func (snap *snapshot) add(s *ops.Scope, v *Variable) {
	entries, values := v.entries(), []ops.Handle{v.Read(s)}
	snap.entries = append(snap.entries, entries...)
	if v.Sharded() {
		own := shardedValue{shape: v.typ.Shape(), replicas: customdevice.Replicas(v.device)}
		own.first, _ = customdevice.Span(v.device)
		for _, part := range parallel.UnpackReplicas(s, sharded.Parts(s, values[0])) {
			own.parts = append(own.parts, s.Keep(part))
		}
		snap.sharded[v.name] = own
		return
	}
	if v.typ.Kind == customdevice.PerDevice {
		values = everyReplica(s, values[0])
	}
	for i, h := range values {
		snap.whole[entries[i].Name].Release() // a name that is taken twice, which the header will refuse
		snap.whole[entries[i].Name] = s.Keep(h)
	}
}

func (snap *snapshot) release() {
	for _, h := range snap.whole {
		h.Release()
	}
	for _, v := range snap.sharded {
		for _, h := range v.parts {
			h.Release()
		}
	}
}

// isSpread reports whether no process has all of the snapshot.
func (snap *snapshot) isSpread() bool { return snap.processes != nil && len(snap.sharded) > 0 }

// writer returns the function that writes one file of a snapshot that is not spread. A checkpoint gets a checksum.
func (snap *snapshot) writer(ctx context.Context, metadata map[string]string) func(io.Writer) error {
	header := newHeader(metadata)
	header.Entries = snap.entries
	return func(w io.Writer) error {
		return tensorfile.WriteSafetensors(w, header, metadata[formatKey] != "", func(e tensorfile.Entry, write func([]byte) error) error {
			return snap.writeOwn(ctx, e, write)
		})
	}
}

// writeOwn writes what this process has of an entry.
func (snap *snapshot) writeOwn(ctx context.Context, e tensorfile.Entry, write func([]byte) error) error {
	handles := []ops.Handle{snap.whole[e.Name]}
	if v, ok := snap.sharded[e.Name]; ok {
		handles = v.parts
	}
	for _, h := range handles {
		t, err := snap.reader.read(ctx, h)
		if err != nil {
			return err
		}
		if err := write(t.Bytes()); err != nil {
			return err
		}
	}
	return nil
}

// A reader gives the values of a save, one at a time, and in place where the device allows. Other devices give copies,
// which it has collected as it goes: beside a model on Go's heap they would pile up to its size.
type reader struct {
	limit   int64
	garbage atomic.Int64 // a store may call write on any goroutine
}

func newReader(entries []tensorfile.Entry) *reader {
	const least, share = 16 << 20, 16
	size := 0
	for _, e := range entries {
		size += e.Shape.Len() * e.DType.Size()
	}
	return &reader{limit: int64(max(least, size/share))}
}

func (r *reader) read(ctx context.Context, h ops.Handle) (*tensor.Tensor, error) {
	if t := step.Handle(h).InPlace(); t != nil {
		return t, ctx.Err()
	}
	if r.garbage.Load() > r.limit {
		r.garbage.Store(0)
		runtime.GC()
	}
	r.garbage.Add(int64(h.Len() * h.DType().Size()))
	t, err := h.Read(ctx)
	return t, blameDevice(customdevice.MethodDownload, err)
}

// blameDevice makes a CallError of a lost connection, which fails a step without naming a call. A store can be unavailable too,
// and a job recovers only from the loss of a device.
func blameDevice(call customdevice.Method, err error) error {
	_, explained := errors.AsType[*customdevice.CallError](err)
	if code := tensor.CodeOf(err); explained || code != tensor.Unavailable && code != tensor.Aborted {
		return err
	}
	return &customdevice.CallError{Call: call.String(), Err: err}
}
