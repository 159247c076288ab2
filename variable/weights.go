package variable

import (
	"context"
	"io"
	"maps"
	"strconv"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/atomicfile"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// WriteWeights writes one snapshot of the variables as safetensors, under their names, for PyTorch or any other
// reader. The same values always give the same bytes, sharded or not. A per-device variable gives a tensor for each replica, such
// as name@0 and name@1. On a device that spans processes, all call it and each writes.
func WriteWeights(ctx context.Context, w io.Writer, variables []*Variable) error {
	return WriteWeightsWith(ctx, w, variables, nil)
}

// WriteWeightsWith is [WriteWeights] with metadata, such as a vocabulary, for [ReadMetadata].
func WriteWeightsWith(ctx context.Context, w io.Writer, variables []*Variable, metadata map[string]string) error {
	if w == nil {
		return invalid.Argument("the writer is nil")
	}
	snap, err := takeSnapshot(ctx, variables)
	if err != nil {
		return err
	}
	defer snap.release()
	publish := func(write func(io.Writer) error) error { return write(w) }
	if snap.isSpread() {
		return snap.relay(ctx, prefixed(metadata), publish)
	}
	return publish(snap.writer(ctx, prefixed(metadata)))
}

// SaveWeights is [WriteWeights] to a file. Whatever happens, the path holds all of the old file or all of the new. If
// the new one is written but cannot take the old one's place, it is kept under a name that the error gives.
// On a device that spans processes, all call it and the first writes. Sharded variables pass through that in small pieces.
func SaveWeights(ctx context.Context, path string, variables []*Variable) error {
	return SaveWeightsWith(ctx, path, variables, nil)
}

// SaveWeightsWith is [SaveWeights] with metadata, such as a vocabulary, for [ReadMetadata].
func SaveWeightsWith(ctx context.Context, path string, variables []*Variable, metadata map[string]string) error {
	snap, err := takeSnapshot(ctx, variables)
	if err != nil {
		return err
	}
	defer snap.release()
	publish := func(write func(io.Writer) error) error {
		if job.IsFirst(snap.processes) {
			return atomicfile.Write(path, write)
		}
		return write(io.Discard)
	}
	if snap.isSpread() {
		return snap.relay(ctx, prefixed(metadata), publish)
	}
	return inFirst(ctx, snap.processes, func() error { return publish(snap.writer(ctx, prefixed(metadata))) })
}

func newHeader(metadata map[string]string) tensorfile.Header {
	// Version 4 of transformers refuses a file that does not say that it has PyTorch's layouts.
	h := tensorfile.Header{Metadata: map[string]string{"format": "pt"}}
	maps.Copy(h.Metadata, metadata)
	return h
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
