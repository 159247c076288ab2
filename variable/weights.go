package variable

import (
	"context"
	"io"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/atomicfile"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// WriteWeights writes one snapshot of the variables as safetensors, under their names, for PyTorch or any other
// reader. The same values always give the same bytes. A per-device variable gives a tensor for each replica, such as
// name@0 and name@1.
func WriteWeights(ctx context.Context, w io.Writer, variables []*Variable) error {
	if w == nil {
		return invalid.Argument("the writer is nil")
	}
	return save(ctx, variables, nil, func(write func(io.Writer) error) error { return write(w) })
}

// SaveWeights is [WriteWeights] to a file. Whatever happens, the path holds all of the old file or all of the new. If
// the new one is written but cannot take the old one's place, it is kept under a name that the error gives.
// On a device that spans processes, all call it and the first writes.
func SaveWeights(ctx context.Context, path string, variables []*Variable) error {
	return save(ctx, variables, nil, inFirst(ctx, variables, func(write func(io.Writer) error) error { return atomicfile.Write(path, write) }))
}

// save makes a checkpoint if there is metadata. Its step is over before it publishes, so what the processes do together
// does not depend on what a store does with write.
func save(ctx context.Context, variables []*Variable, metadata map[string]string, publish publisher) error {
	variables, err := distinct(variables)
	if err != nil {
		return err
	}
	type place struct {
		variable *Variable
		replica  int
	}
	// Version 4 of transformers refuses a file that does not say that it has PyTorch's layouts.
	header, places := tensorfile.Header{Metadata: map[string]string{"format": "pt"}}, map[string]place{}
	maps.Copy(header.Metadata, metadata)
	for _, v := range variables {
		for replica, e := range v.entries() {
			header.Entries, places[e.Name] = append(header.Entries, e), place{v, replica}
		}
	}
	parts, err := snapshot(ctx, variables)
	if err != nil {
		return err
	}
	defer func() {
		for _, h := range slices.Concat(slices.Collect(maps.Values(parts))...) {
			h.Release()
		}
	}()
	reader := newReader(header)
	read := func(e tensorfile.Entry) (*tensor.Tensor, error) {
		at := places[e.Name]
		return reader.read(ctx, parts[at.variable][at.replica])
	}
	return publish(func(w io.Writer) error { return tensorfile.WriteSafetensors(w, header, metadata != nil, read) })
}

// A reader gives the values of a save, one at a time, and in place where the device allows. Other devices give copies,
// which it has collected as it goes: beside a model on Go's heap they would pile up to its size.
type reader struct {
	limit   int64
	garbage atomic.Int64 // a store may call write on any goroutine
}

func newReader(h tensorfile.Header) *reader {
	const least, share = 16 << 20, 16
	size := 0
	for _, e := range h.Entries {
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
	return h.Read(ctx)
}

// snapshot returns a kept handle for each of the variables' entries.
func snapshot(ctx context.Context, variables []*Variable) (map[*Variable][]ops.Handle, error) {
	parts := map[*Variable][]ops.Handle{}
	return parts, ops.Run(ctx, nil, func(s *ops.Scope) error {
		for _, v := range variables {
			handles := []ops.Handle{v.Read(s)}
			if v.typ.Kind == customdevice.PerDevice {
				handles = everyReplica(s, handles[0])
			}
			for _, h := range handles {
				parts[v] = append(parts[v], s.Keep(h))
			}
		}
		return nil
	})
}

// entries returns the tensors that stand for the variable in a file.
func (v *Variable) entries() (entries []tensorfile.Entry) {
	if v.typ.Kind == customdevice.Mirrored {
		return []tensorfile.Entry{{Name: v.name, DType: v.typ.DType, Shape: v.typ.Shape()}}
	}
	for replica := range customdevice.Replicas(v.device) {
		entries = append(entries, tensorfile.Entry{Name: v.replicaName(replica), DType: v.typ.DType, Shape: v.typ.ShapeOn(replica)})
	}
	return entries
}

func (v *Variable) replicaName(replica int) string { return v.name + "@" + strconv.Itoa(replica) }

// distinct drops repeats, and checks that each variable has a name of its own.
func distinct(variables []*Variable) (unique []*Variable, err error) {
	seen := map[string]*Variable{}
	for _, v := range variables {
		if v == nil || v.device == nil {
			return nil, errNoVariable
		}
		if other := seen[v.name]; other == nil {
			seen[v.name], unique = v, append(unique, v)
		} else if other != v {
			return nil, tensor.Errorf(tensor.AlreadyExists, "two variables are named %q; a file needs a name for each", v.name)
		}
	}
	return unique, nil
}
