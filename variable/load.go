package variable

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/consensus"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A LoadOption adjusts [LoadWeights] and [Checkpoints.Restore].
type LoadOption func(*loader)

// WithOthersIgnored lets the file hold more than the given variables. So a checkpoint can give only its weights, or a
// chosen part of them.
func WithOthersIgnored() LoadOption { return func(l *loader) { l.ignoreOthers = true } }

// WithCheck has check look at a checkpoint before any variable changes. An error from it refuses the file.
func WithCheck(check func(Checkpoint) error) LoadOption { return func(l *loader) { l.check = check } }

// LoadWeights assigns the variables from a safetensors file, which may be a checkpoint: all of them or, on any error,
// none. The file must hold exactly their names and shapes. Floats of another width are converted. In a checkpoint,
// an optimizer's state for them, such as w.velocity for w, is passed over.
func LoadWeights(ctx context.Context, path string, variables []*Variable, options ...LoadOption) error {
	l, err := newLoader(variables, options)
	if err != nil {
		return err
	}
	_, err = l.load(ctx, path, false, func() (io.ReadCloser, error) {
		if info, err := os.Stat(path); err == nil && info.IsDir() {
			return nil, invalid.Argument("it is a folder; name a file in it, or get its newest checkpoint with Checkpoints.Restore")
		}
		file, err := os.Open(path)
		if errors.Is(err, fs.ErrNotExist) {
			return nil, tensor.Errorf(tensor.NotFound, "%w; check the path", fs.ErrNotExist)
		}
		return file, err
	})
	return err
}

type loader struct {
	variables    []*Variable
	ignoreOthers bool
	check        func(Checkpoint) error
}

func newLoader(variables []*Variable, options []LoadOption) (l *loader, err error) {
	l = &loader{}
	option.Apply(l, options)
	l.variables, err = distinct(variables)
	return l, err
}

func (l *loader) load(ctx context.Context, name string, mustBeCheckpoint bool, open func() (io.ReadCloser, error)) (Checkpoint, error) {
	if ctx == nil {
		return Checkpoint{}, invalid.Argument("loading needs a context")
	}
	c, values, err := l.read(name, mustBeCheckpoint, open)
	if err != nil {
		err = fmt.Errorf("%q: %w", name, err)
	}
	if err := consensus.Agree(ctx, processesOf(l.variables), "loading", "", err); err != nil {
		return Checkpoint{}, err
	}
	return c, ops.Run(sharing(ctx, l.variables), nil, func(s *ops.Scope) error {
		for _, v := range l.variables {
			v.assignFrom(s.On(v.device), values)
		}
		return nil
	})
}

func (l *loader) read(name string, mustBeCheckpoint bool, open func() (io.ReadCloser, error)) (c Checkpoint, values map[string]*tensor.Tensor, err error) {
	r, err := open()
	if err != nil {
		return c, nil, err
	}
	defer r.Close() //nolint:errcheck // it was only read
	var refusal error
	values, err = tensorfile.ReadChosen(r, mustBeCheckpoint, formatKey, func(h tensorfile.Header) (chosen map[string]bool, err error) {
		_, isCheckpoint := h.Metadata[formatKey]
		if isCheckpoint || mustBeCheckpoint {
			if c, err = checkpointOf(name, h.Metadata); err != nil {
				return nil, err
			}
			if l.check != nil {
				refusal = l.check(c)
			}
		}
		if refusal != nil {
			return nil, nil // the checksum has the last word
		}
		return l.choose(h, isCheckpoint && !mustBeCheckpoint)
	})
	return c, values, cmp.Or(err, refusal)
}

func (v *Variable) assignFrom(s *ops.Scope, values map[string]*tensor.Tensor) {
	var parts []*tensor.Tensor
	for _, e := range v.entries() {
		t := values[e.Name]
		if delete(values, e.Name); t.DType() != e.DType {
			converted, err := tensor.Zeros(e.DType, e.Shape...)
			if err != nil {
				s.Fail("AssignVariable", err)
				return
			}
			kernel.Convert(e.DType, converted.Bytes(), t.DType(), t.Bytes())
			t = converted
		}
		parts = append(parts, t)
	}
	if v.typ.Kind == customdevice.Mirrored {
		x := ops.Const(s, parts[0])
		v.checkSame(s, x)
		v.Assign(s, x)
	} else {
		start, stop := customdevice.Span(v.device)
		v.Assign(s, parallel.PackReplicas(s, parts[start:stop]...))
	}
}

// choose returns the names of the variables' tensors, or every way in which the file does not fit them.
func (l *loader) choose(h tensorfile.Header, skipState bool) (map[string]bool, error) {
	stored, chosen := map[string]tensorfile.Entry{}, map[string]bool{}
	for _, e := range h.Entries {
		stored[e.Name] = e
	}
	var problems, missing []string
	for _, v := range l.variables {
		if problem := v.replicaProblem(stored); problem != "" {
			problems = append(problems, problem)
			continue
		}
		for _, want := range v.entries() {
			switch e, found := stored[want.Name]; {
			case !found:
				missing = append(missing, want.Name)
			case !e.Shape.Equal(want.Shape), e.DType != want.DType && (!e.DType.IsFloat() || !want.DType.IsFloat()):
				problems = append(problems, fmt.Sprintf("%q is %v%v in the file, and must be %v%v", e.Name, e.DType, e.Shape, want.DType, want.Shape))
			}
			chosen[want.Name] = true
			delete(stored, want.Name)
		}
	}
	if missing != nil {
		problems = append(problems, fmt.Sprintf("it lacks %q", missing))
	}
	maps.DeleteFunc(stored, func(name string, _ tensorfile.Entry) bool {
		parameter := name[:max(strings.LastIndexByte(name, '.'), 0)]
		return skipState && (chosen[parameter] || chosen[parameter+"@0"])
	})
	if len(stored) > 0 && !l.ignoreOthers {
		problems = append(problems, fmt.Sprintf("no variable takes %q, as if it were of another model or optimizer; variable.WithOthersIgnored would skip those", slices.Sorted(maps.Keys(stored))))
	}
	if problems != nil {
		return nil, invalid.Argument("the file does not fit the variables: %s", strings.Join(problems, "; "))
	}
	return chosen, nil
}

// replicaProblem explains a per-device variable that was saved by another number of replicas, and strikes it from stored.
func (v *Variable) replicaProblem(stored map[string]tensorfile.Entry) string {
	saved, replicas := 0, customdevice.Replicas(v.device)
	for v.typ.Kind == customdevice.PerDevice && stored[v.replicaName(saved)].DType != 0 {
		saved++
	}
	if saved == 0 || saved == replicas {
		return ""
	}
	for replica := range saved {
		delete(stored, v.replicaName(replica))
	}
	return fmt.Sprintf("%q is per-device, with a value for each of %d replicas, and there is no rule to spread those over %d, so restore it on %[2]d",
		v.name, saved, replicas)
}
