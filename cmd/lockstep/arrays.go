package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/tensor"
)

// arrays are the contents of a data set, before they are matched with a model. The zero value is no data.
type arrays struct {
	path   string
	byName map[string]*tensor.Tensor
	pixels bool // they are the images and labels of IDX files

	// unreadable says why the other arrays cannot be read. They count when one is chosen, so that none stands in for them.
	unreadable map[string]error
}

func (a arrays) bytes() (total int) {
	for _, t := range a.byName {
		total += len(t.Bytes())
	}
	return total
}

// readArrays reads a file. The array of an .npy file has the name that numpy.savez would give it.
func readArrays(flag, path string) (_ arrays, err error) {
	a := arrays{path: path}
	switch extensionOf(path) {
	case ".npz":
		a.unreadable = map[string]error{}
		a.byName, err = dataset.ReadFile(path, dataset.ReadNPZ, dataset.WithSkipping(func(name string, why error) { a.unreadable[name] = why }))
	case ".safetensors":
		a.byName, err = dataset.ReadFile(path, dataset.ReadSafetensors)
	case ".npy":
		a.byName = map[string]*tensor.Tensor{}
		a.byName["arr_0"], err = dataset.ReadFile(path, dataset.ReadNPY)
	default:
		return a, fmt.Errorf("%s %q is not a folder that can be read, and no .npz, .npy, .safetensors, .csv, .tsv or .parquet file; name one of those", flag, path)
	}
	if err != nil {
		return a, fmt.Errorf("%s %w", flag, err)
	}
	return a, nil
}

func (a arrays) names() []string {
	names := slices.AppendSeq(slices.Collect(maps.Keys(a.byName)), maps.Keys(a.unreadable))
	slices.Sort(names)
	return names
}

// get returns the array of a name that the data have, or why it cannot be read.
func (a arrays) get(name string) (*tensor.Tensor, error) {
	if err := a.unreadable[name]; err != nil {
		return nil, fmt.Errorf("array %q of %q: %w", name, a.path, err)
	}
	return a.byName[name], nil
}

// find returns the given name as the data spell it, which may be in another case, or "" if they lack it.
func (a arrays) find(name string) string {
	names := a.names()
	if slices.Contains(names, name) {
		return name
	}
	alike := slices.DeleteFunc(names, func(other string) bool { return !strings.EqualFold(name, other) })
	if len(alike) != 1 {
		return ""
	}
	return alike[0]
}

// inputs returns the array for each input of a model, in its element type, and the names of those left over besides the
// labels. A single input takes the only such array, whatever its name.
func (a arrays) inputs(wanted []onnx.Value, label string) (inputs []*tensor.Tensor, unused []string, _ error) {
	unused = slices.DeleteFunc(a.names(), func(name string) bool { return name == label })
	for _, input := range wanted {
		name := a.find(input.Name)
		if name == "" && len(wanted) == 1 && len(unused) == 1 {
			name = unused[0]
		}
		if name == "" {
			return nil, nil, fmt.Errorf("%q has the arrays %q, and none for the model's input %q; save one under that name", a.path, a.names(), input.Name)
		}
		x, err := a.get(name)
		if err != nil {
			return nil, nil, err
		}
		x, err = a.adapted(x, input)
		if err != nil {
			return nil, nil, fmt.Errorf("array %q of %q does not fit the model's input %q, which is %v: %w", name, a.path, input.Name, input, err)
		}
		inputs = append(inputs, x)
		unused = slices.DeleteFunc(unused, func(other string) bool { return other == name })
	}
	return inputs, unused, nil
}

func (a arrays) adapted(x *tensor.Tensor, input onnx.Value) (*tensor.Tensor, error) {
	shape := x.Shape()
	if a.pixels && len(input.Shape) > 1 && !slices.Contains(input.Shape[1:], -1) && input.Shape[1:].Len() == shape[1:].Len() {
		shape = append(shape[:1], input.Shape[1:]...)
	}
	fits := input.Shape == nil || len(input.Shape) == len(shape)
	for axis := 1; fits && axis < len(input.Shape); axis++ {
		fits = input.Shape[axis] < 0 || input.Shape[axis] == shape[axis]
	}
	if !fits {
		return nil, fmt.Errorf("its shape is %v; reshape or transpose it", shape)
	}
	x, err := tensor.WrapBytes(x.DType(), shape, x.Bytes())
	if err != nil || a.pixels && input.DType.IsFloat() { // the replicas scale those
		return x, err
	}
	return converted(x, cmp.Or(input.DType, x.DType()))
}

// converted rounds to a float type, and refuses to change a value for any other.
func converted(x *tensor.Tensor, dtype tensor.DType) (*tensor.Tensor, error) {
	if x.DType() == dtype {
		return x, nil
	}
	y, err := tensor.Zeros(dtype, x.Shape()...)
	if err != nil {
		return nil, err
	}
	kernel.Convert(dtype, y.Bytes(), x.DType(), x.Bytes())
	if !dtype.IsFloat() && !slices.Equal(numbers(x), numbers(y)) {
		return nil, fmt.Errorf("it has %v values that %v cannot hold; convert them first", x.DType(), dtype)
	}
	return y, nil
}

func numbers(x *tensor.Tensor) []float64 {
	values := make([]float64, x.Len())
	if wide, err := tensor.Wrap(values, len(values)); err == nil { // as it is for any slice
		kernel.Convert(tensor.Float64, wide.Bytes(), x.DType(), x.Bytes())
	}
	return values
}

// rowsOf returns the length of axis 0, which all the arrays must have in common.
func (a arrays) rowsOf(tensors []*tensor.Tensor) (int, error) {
	var shapes []tensor.Shape
	for _, t := range tensors {
		shapes = append(shapes, t.Shape())
	}
	if len(shapes) == 0 || slices.ContainsFunc(shapes, func(s tensor.Shape) bool { return len(s) == 0 || s[0] != shapes[0][0] || s[0] == 0 }) {
		return 0, fmt.Errorf("the arrays of %q have the shapes %v; each needs one or more examples along axis 0, and all as many", a.path, shapes)
	}
	return shapes[0][0], nil
}

func (a arrays) examples(wanted []onnx.Value, label, loss string) (e examples, err error) {
	if a.byName == nil {
		return e, nil
	}
	name := a.find(label)
	if name == "" && len(a.names()) == 1 {
		return e, fmt.Errorf("%q has one array, and training needs the inputs and the targets; save them in one .npz or .safetensors file", a.path)
	}
	if name == "" {
		return e, fmt.Errorf("%q has the arrays %q, and none named %q; name that of the targets with --label", a.path, a.names(), label)
	}
	labels, err := a.get(name)
	if err != nil {
		return e, err
	}
	inputs, _, err := a.inputs(wanted, name)
	if err != nil {
		return e, err
	}
	fields := append(slices.Clip(inputs), labels)
	if _, err := a.rowsOf(fields); err != nil {
		return e, err
	}
	kind := "examples"
	if a.pixels {
		kind = "images"
	}
	e = inMemory(fields, kind, loss)
	e.labels.source = fmt.Sprintf("array %q of %q", name, a.path)
	return e, e.labels.check(loss)
}
