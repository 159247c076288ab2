package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/dataset/tabular"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/tensor"
)

// A planner chooses the columns of a table for each input of a model, and their encodings.
type planner struct {
	*tableFlags
	files *tabular.Files

	// These have the columns' names as the table spells them.
	ignored, categorical map[string]bool
	hashed               map[string]int

	hasOneHot bool // among the columns so far
}

func (f *tableFlags) newPlanner(files *tabular.Files) (*planner, error) {
	p := &planner{tableFlags: f, files: files, ignored: map[string]bool{}, categorical: map[string]bool{}, hashed: map[string]int{}}
	each := func(flag string, names []string, note func(typed, column string)) error {
		for _, name := range names {
			column, err := files.Column(name)
			if err != nil {
				return fmt.Errorf("%s: %w", flag, err)
			}
			note(name, column.Name)
		}
		return nil
	}
	return p, cmp.Or(
		each("--ignore", f.ignore, func(_, column string) { p.ignored[column] = true }),
		each("--categories", f.categories, func(_, column string) { p.categorical[column] = true }),
		each("--hash", slices.Sorted(maps.Keys(f.hash)), func(typed, column string) { p.hashed[column] = f.hash[typed] }),
	)
}

// savedName is in lower case unless that is another column's, so that how a header is typed changes no byte of what is saved.
func (p *planner) savedName(c tabular.Column) string {
	lower := strings.ToLower(c.Name)
	if found, err := p.files.Column(lower); err == nil && found.Name == c.Name {
		return lower
	}
	return c.Name
}

func (p *planner) isCategory(c tabular.Column) bool {
	return c.Kind == tabular.Text || p.categorical[c.Name]
}

// labels returns the field of the targets. A float one has the type of the model's inputs, if that is wider.
func (p *planner) labels(c tabular.Column, loss string, inputs []onnx.Value) tabular.Field {
	switch {
	case objectives[loss].correct != nil && p.isCategory(c):
		return tabular.Classes(p.savedName(c))
	case loss == crossEntropy && !c.List:
		return tabular.Number(p.savedName(c)).As(tensor.Int64)
	case slices.ContainsFunc(inputs, func(input onnx.Value) bool { return input.DType == tensor.Float64 }):
		return tabular.Number(p.savedName(c)).As(tensor.Float64)
	}
	return tabular.Number(p.savedName(c))
}

// inputs returns a field for each.
func (p *planner) inputs(inputs []onnx.Value, label string) ([]tabular.Field, error) {
	fields := make([]tabular.Field, len(inputs))
	for i, input := range inputs {
		columns, err := p.columnsFor(input, len(inputs) == 1, label)
		if err != nil {
			return nil, err
		}
		parts := make([]tabular.Field, len(columns))
		for j, c := range columns {
			parts[j], err = p.encode(c, input, len(columns) == 1)
			if err != nil {
				return nil, err
			}
		}
		fields[i] = parts[0]
		if len(parts) > 1 {
			fields[i] = tabular.Concat(parts...)
		}
	}
	return fields, nil
}

// columnsFor returns the column of an input's name. A model's only input takes all the columns, unless that one fills it alone: x
// may also be the first of x, y and z.
func (p *planner) columnsFor(input onnx.Value, isOnly bool, label string) ([]tabular.Column, error) {
	named, err := p.files.Column(input.Name)
	if err == nil && named.Name == label {
		err = fmt.Errorf("column %q has the targets; choose another --label, or rename one of the two", label)
	}
	if err != nil && !isOnly {
		return nil, fmt.Errorf("the model's input %q needs a column of its name: %w", input.Name, err)
	}
	if !isOnly || err == nil && !p.ignored[named.Name] && (named.List || p.splits(named, input) || widthOf(input) == 1) {
		return []tabular.Column{named}, nil
	}
	columns := slices.DeleteFunc(p.files.Columns(), func(c tabular.Column) bool { return c.Name == label || p.ignored[c.Name] })
	if len(columns) == 0 {
		return nil, fmt.Errorf("no column is left for the model's input %q; give the table one besides the targets", input.Name)
	}
	return columns, nil
}

// widthOf returns the elements of one example, or -1 if the model leaves that open.
func widthOf(input onnx.Value) int {
	if len(input.Shape) == 0 || slices.Contains(input.Shape[1:], -1) {
		return -1
	}
	return input.Shape[1:].Len()
}

// splits reports whether a column's cells are lists by --list-separator.
func (p *planner) splits(c tabular.Column, input onnx.Value) bool {
	return p.listSeparator != "" && !c.List && input.DType.IsInteger() && len(input.Shape) > 1 && widthOf(input) != 1
}

// encode returns the field of one column of an input, which it may have to itself.
func (p *planner) encode(c tabular.Column, input onnx.Value, isAlone bool) (field tabular.Field, _ error) {
	dtype, rows := cmp.Or(input.DType, tensor.Float32), p.hashed[c.Name]
	splits := isAlone && p.splits(c, input)
	switch {
	case rows > 0 && dtype.IsFloat():
		return field, fmt.Errorf("--hash makes ids of column %q, but the model's input %q is %v; ids need an input of integers", c.Name, input.Name, input)
	case dtype.IsFloat() && p.isCategory(c):
		p.hasOneHot = true
		return tabular.OneHot(p.savedName(c)).As(dtype), nil
	case rows > 0:
		field = tabular.Hashed(p.savedName(c), rows)
	case p.isCategory(c):
		field = tabular.Categories(p.savedName(c))
	case !dtype.IsFloat() && (c.List || splits):
		field = tabular.IDs(p.savedName(c), 0)
	default:
		return p.number(c, dtype), nil
	}
	if splits {
		field = field.Split(p.listSeparator)
	}
	if width := widthOf(input); isAlone && width > 0 && (c.List || splits) {
		field = field.Length(width)
	}
	return field.As(dtype), nil
}

func (p *planner) number(c tabular.Column, dtype tensor.DType) tabular.Field {
	field := tabular.Number(p.savedName(c)).As(dtype)
	if fill, err := strconv.ParseFloat(p.missing, 64); err == nil {
		field = field.Fill(fill)
	}
	if dtype.IsFloat() && p.missing == "mean" {
		field = field.FillMean()
	}
	if dtype.IsFloat() && p.standardize {
		field = field.Standardize()
	}
	return field
}
