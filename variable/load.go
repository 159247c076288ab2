package variable

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/internal/sharded"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A LoadOption adjusts [LoadWeights], [OpenWeights] and [Checkpoints.Restore].
type LoadOption func(*loader)

// WithOthersIgnored lets the file hold more than the given variables. So a checkpoint can give only its weights, or a
// chosen part of them. Those are the weights that [LoadWeights] would give.
func WithOthersIgnored() LoadOption { return func(l *loader) { l.ignoreOthers = true } }

// WithRenaming gives each of the file's tensors the name that rename returns, which is the one that a variable must have
// to take it. A tensor whose new name is "" is skipped. Of several renamings, each gets the names that the one before leaves.
func WithRenaming(rename func(stored string) string) LoadOption {
	return func(l *loader) {
		if rename != nil {
			l.renamings = append(l.renamings, rename)
		}
	}
}

// WithMissingAllowed lets the file lack the variables for whose names allow returns true. They stay as they are. In each
// reading of a file, allow is called once for each variable that it lacks and for no other, so it also learns which those are.
func WithMissingAllowed(allow func(name string) bool) LoadOption {
	return func(l *loader) { l.allowMissing = allow }
}

// WithCheck has check look at a checkpoint before any variable changes. An error from it refuses the file.
func WithCheck(check func(Checkpoint) error) LoadOption { return func(l *loader) { l.check = check } }

// LoadWeights assigns the variables from a safetensors file, which may be a checkpoint: all of them or, on any error,
// none. The path may also be the .json index of weights in several files, or a folder as transformers saves one.
//
// The file must hold exactly the variables' names and shapes, with the exceptions that PyTorch makes:
//   - Any type is converted to a float. An integer or a bool takes any type whose values it can hold exactly.
//   - A scalar takes a vector of one.
//   - A variable named num_batches_tracked stays as it is if the file lacks it.
//   - Tied weights may be there under another of their names, if the metadata says which, as safetensors' save_model
//     does. They may also be there under several: a copy of what a variable takes is passed over.
//
// In a checkpoint, an optimizer's state for the variables, such as w.velocity for w, is passed over. If its job
// keeps its best weights or an average, the variables get those.
//
// The new values lie beside the old until all have been read. nn.Load makes a model that has no old ones.
func LoadWeights(ctx context.Context, path string, variables []*Variable, options ...LoadOption) error {
	l, err := newLoader(variables, options)
	if err != nil {
		return err
	}
	_, err = l.load(ctx, path, func() (*intake, error) {
		in := l.newIntake(path, false)
		return in, in.readPath(path)
	})
	return err
}

type loader struct {
	variables    []*Variable
	ignoreOthers bool
	renamings    []func(stored string) string
	allowMissing func(name string) bool // or nil
	check        func(Checkpoint) error // or nil
}

func newLoader(variables []*Variable, options []LoadOption) (l *loader, err error) {
	l = &loader{}
	option.Apply(l, options)
	l.variables, err = distinct(variables)
	return l, err
}

// load has each process read by itself, and assigns the variables if all could.
func (l *loader) load(ctx context.Context, name string, read func() (*intake, error)) (Checkpoint, error) {
	if ctx == nil {
		return Checkpoint{}, invalid.Argument("loading needs a context")
	}
	in, err := read()
	if err == nil {
		err = in.finish()
	}
	if err != nil {
		err = fmt.Errorf("%q: %w", name, err)
	}
	if err := agreeOnCode(ctx, processesOf(l.variables), err); err != nil {
		return Checkpoint{}, err
	}
	if slices.ContainsFunc(l.variables, (*Variable).Sharded) { // the vote cannot compare rows of which there is one copy
		if err := job.Agree(ctx, processesOf(l.variables), job.SameFile, in.identity(), nil); err != nil {
			return Checkpoint{}, err
		}
	}
	for _, t := range in.values {
		memory.Donate(t, len(t.Bytes()))
	}
	return in.checkpoint, ops.Run(ctx, nil, func(s *ops.Scope) error {
		for _, v := range l.variables {
			v.assignFrom(s.On(v.device), in.values)
		}
		return nil
	})
}

// agreeOnCode gives all processes errors of one code, since Restore's next move depends on it. Any other failure outranks
// damage, which would have them go on.
func agreeOnCode(ctx context.Context, processes *collective.Comm, own error) error {
	codes, err := job.Gather(ctx, processes, job.LoadCodes, tensor.CodeOf(own), nil)
	if err != nil {
		return cmp.Or(own, err)
	}
	first := slices.IndexFunc(codes, func(code tensor.Code) bool { return code != 0 && code != tensor.DataLoss })
	if first >= 0 && tensor.CodeOf(own) != codes[first] {
		own = nil
	}
	return job.Agree(ctx, processes, job.Loaded, "", own)
}

func (v *Variable) assignFrom(s *ops.Scope, values map[string]*tensor.Tensor) {
	var parts []*tensor.Tensor
	for _, e := range v.entries() {
		if values[e.Name] == nil { // the file may lack it
			return
		}
		parts = append(parts, values[e.Name])
		delete(values, e.Name)
	}
	switch {
	case v.Sharded():
		v.Assign(s, sharded.Place(s, v.typ, parts[0]))
	case v.typ.Kind == customdevice.Mirrored:
		v.Assign(s, ops.Const(s, parts[0]))
	default:
		start, stop := customdevice.Span(v.device)
		v.Assign(s, parallel.PackReplicas(s, parts[start:stop]...))
	}
}
