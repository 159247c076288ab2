package variable

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/atomicfile"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// WriteWeights writes one snapshot of mirrored variables as safetensors, under their names, for PyTorch or any
// other reader. The same values always give the same bytes.
func WriteWeights(ctx context.Context, w io.Writer, variables []*Variable) error {
	if err := checkNames(variables); err != nil {
		return err
	}
	values := map[string]*tensor.Tensor{}
	err := ops.Run(ctx, nil, func(s *ops.Scope) (err error) {
		for _, v := range variables {
			if values[v.name], err = v.Read(s).Read(ctx); err != nil {
				return fmt.Errorf("variable %q: %w", v.name, err)
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return tensorfile.WriteSafetensors(w, values)
}

// SaveWeights is [WriteWeights] to a file. Whatever happens, the path holds all of the old file or all of the new.
func SaveWeights(ctx context.Context, path string, variables []*Variable) error {
	return atomicfile.Write(path, func(w io.Writer) error { return WriteWeights(ctx, w, variables) })
}

// LoadWeights assigns the variables from a safetensors file: all of them or, on any error, none. The file must
// hold exactly their names and shapes. Floats of another width are converted.
func LoadWeights(ctx context.Context, path string, variables []*Variable) error {
	if err := checkNames(variables); err != nil {
		return err
	}
	values, err := tensorfile.FromFile(path, tensorfile.ReadSafetensors)
	if err != nil {
		return err
	}
	if problems := mismatches(variables, values); problems != nil {
		return tensor.Errorf(tensor.InvalidArgument, "%q does not fit the variables: %s", path, strings.Join(problems, "; "))
	}
	return ops.Run(ctx, nil, func(s *ops.Scope) error {
		for _, v := range variables {
			s := s.On(v.device)
			x := ops.Const(s, values[v.name])
			if x.DType() != v.typ.DType {
				x = ops.Cast(s, x, v.typ.DType)
			}
			v.Assign(s, x)
		}
		return nil
	})
}

func checkNames(variables []*Variable) error {
	seen := map[string]*Variable{}
	for _, v := range variables {
		if v == nil || v.device == nil {
			return errNoVariable
		}
		if other := seen[v.name]; other != nil && other != v {
			return tensor.Errorf(tensor.AlreadyExists, "two variables are named %q; a file needs a name for each", v.name)
		}
		seen[v.name] = v
	}
	return nil
}

func mismatches(variables []*Variable, values map[string]*tensor.Tensor) (problems []string) {
	var missing []string
	extra := maps.Clone(values)
	for _, v := range variables {
		delete(extra, v.name)
		switch t := values[v.name]; {
		case t == nil:
			missing = append(missing, v.name)
		case !t.Shape().Equal(v.typ.Shape()), t.DType() != v.typ.DType && (!t.DType().IsFloat() || !v.typ.DType.IsFloat()):
			problems = append(problems, fmt.Sprintf("%q is %v%v in the file, and must be %v", v.name, t.DType(), t.Shape(), v.typ))
		}
	}
	if missing != nil {
		problems = append(problems, fmt.Sprintf("the file lacks %q", missing))
	}
	if len(extra) > 0 {
		problems = append(problems, fmt.Sprintf("no variable takes %q", slices.Sorted(maps.Keys(extra))))
	}
	return problems
}
