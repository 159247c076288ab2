package variable

import (
	"context"
	"io"
	"maps"
	"slices"
	"strconv"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/internal/atomicfile"
	"github.com/lockstep/lockstep/internal/facts"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// WriteWeights writes one snapshot of the variables as safetensors, under their names, for PyTorch or any other
// reader. The same values always give the same bytes. A per-device variable gives a tensor for each replica, such as
// name@0 and name@1.
func WriteWeights(ctx context.Context, w io.Writer, variables []*Variable) error {
	return write(ctx, w, variables, nil)
}

// SaveWeights is [WriteWeights] to a file. Whatever happens, the path holds all of the old file or all of the new. If
// the new one is written but cannot take the old one's place, it is kept under a name that the error gives.
// On a device that spans processes, all call it and the first writes.
func SaveWeights(ctx context.Context, path string, variables []*Variable) error {
	return publishOnce(ctx, variables, func(w io.Writer) error { return WriteWeights(ctx, w, variables) },
		func(write func(io.Writer) error) error { return atomicfile.Write(path, write) })
}

// write makes a checkpoint if there is metadata.
func write(ctx context.Context, w io.Writer, variables []*Variable, metadata map[string]string) error {
	variables, err := distinct(variables)
	if w == nil {
		err = invalid.Argument("the writer is nil")
	}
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
	return ops.Run(sharing(ctx, variables), nil, func(s *ops.Scope) error {
		parts := map[*Variable][]ops.Handle{}
		for _, v := range variables {
			if parts[v] = []ops.Handle{v.Read(s)}; v.typ.Kind == customdevice.PerDevice {
				parts[v] = everyReplica(s, parts[v][0])
			}
		}
		if err := s.Err(); err != nil {
			return err
		}
		return tensorfile.WriteSafetensors(w, header, metadata != nil, func(e tensorfile.Entry) (*tensor.Tensor, error) {
			return parts[places[e.Name].variable][places[e.Name].replica].Read(ctx)
		})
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

// sharing saves a copy of every large variable, if only our own devices would see that.
func sharing(ctx context.Context, variables []*Variable) context.Context {
	if ctx == nil || slices.ContainsFunc(variables, func(v *Variable) bool { return isWrapped(v.device) }) {
		return ctx
	}
	return memory.WithSharing(ctx)
}

func isWrapped(device customdevice.Device) bool {
	switch d := device.(type) {
	case *cpu.Device:
		return false
	case *parallel.Device, facts.Spread:
		return slices.ContainsFunc(d.(customdevice.Topology).Components(), isWrapped)
	}
	return true
}
