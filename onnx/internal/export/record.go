// Package export turns a function of handles into an ONNX model.
//
// Ops know their shapes as numbers, so it records the function for three batch sizes. Each length must then be a·batch + b:
// two sizes give a and b, and the third checks them.
package export

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A Recording is a function's ops for several batch sizes.
type Recording struct {
	inputs []file.Declared
	traces []*trace
}

// A trace is the ops for one size. Values are numbered, from the inputs on.
type trace struct {
	batch   int
	types   []ir.Type
	ops     []op
	outputs []int
	err     error
}

type op struct {
	name              string
	attrs             ir.Attrs
	operands, results []int
	line              string
}

// Record traces a function in inference mode, at sizes other than the given one.
func Record(ctx context.Context, device customdevice.Device, inputs []file.Declared, avoided int, body function.Body) (*Recording, error) {
	r := &Recording{inputs: inputs}
	for _, batch := range slices.DeleteFunc([]int{11, 13, 19, 23}, func(size int) bool { return size == avoided })[:3] {
		t := &trace{batch: batch}
		err := ops.Run(ctx, device, func(s *ops.Scope) error {
			_, err := function.New("export", func(s *ops.Scope, _ []ops.Handle) []ops.Handle { return t.record(s, inputs, body) }).Graph(s.In(ops.Inference))
			return err
		})
		if err = cmp.Or(t.err, err); err != nil {
			return nil, err
		}
		t.dropUnused()
		r.traces = append(r.traces, t)
	}
	return r, r.checkAlike()
}

func (t *trace) record(s *ops.Scope, inputs []file.Declared, body function.Body) []ops.Handle {
	numbers := map[step.Handle]int{}
	var args []ops.Handle
	for _, input := range inputs {
		shape := slices.Clone(input.Shape)
		if axis := slices.Index(shape, -1); axis >= 0 {
			shape[axis] = t.batch
		}
		if _, err := shape.Bytes(input.DType); err != nil {
			t.fail(invalid.Argument("input %q is %v; it needs an element type, and a length for every axis but that of the batch", input.Name, input))
			return nil
		}
		h := ops.Fill(s, input.DType, 0, shape...)
		args, numbers[step.Handle(h)] = append(args, h), t.define(ir.NewType(input.DType, shape))
	}
	var mu sync.Mutex // guards numbers and t, since a body may issue ops from several goroutines
	number := func(h step.Handle) int {
		if _, made := numbers[h]; !made { // so the body has captured it
			value, err := h.Read(s.Context())
			if errors.Is(err, function.ErrUntraceable) { // the only traced value that no op has made is the step's random key
				err = unimplemented("the model draws random numbers even in inference, which another runtime would not repeat; make them an input")
			}
			if t.fail(err); err != nil {
				return 0
			}
			numbers[h] = t.add(customdevice.OpConst, ir.Attrs{"value": value}, nil, []ir.Type{ir.TypeOf(value)}, "")[0]
		}
		return numbers[h]
	}
	(*step.Scope)(s).Observe(func(e step.Event) {
		mu.Lock()
		defer mu.Unlock()
		var operands []int
		for _, h := range e.Operands {
			if e.Op != "ReadVariable" {
				operands = append(operands, number(h))
			}
		}
		var types []ir.Type
		for _, h := range e.Results {
			types = append(types, driver.IR(h.Type()))
		}
		for i, result := range t.add(e.Op, ir.Attrs(e.Attrs), operands, types, e.Line) {
			numbers[e.Results[i]] = result
		}
	})
	for _, h := range body(s, args) {
		if t.fail(h.Err()); t.err == nil {
			t.outputs = append(t.outputs, number(step.Handle(h)))
		}
	}
	return nil
}

func (t *trace) fail(err error) { t.err = cmp.Or(t.err, err) }

func (t *trace) define(typ ir.Type) int {
	t.types = append(t.types, typ)
	return len(t.types) - 1
}

// add notes an op, or its decomposition if it has no translation, and returns its results.
func (t *trace) add(name string, attrs ir.Attrs, operands []int, types []ir.Type, line string) (results []int) {
	record := catalog.Of(name)
	base, _, _ := strings.Cut(name, ".") // without its revision
	switch {
	case record.Assigns:
		t.fail(unimplemented("the model assigns variable %q at %s, and an ONNX model has no state; return the value instead", attrs.Text("name"), line))
	case !record.BuiltIn():
		base = "the registered op " + name
	case isAlias(name):
		return operands[:1]
	case translations()[base] == nil && record.Decompose != nil:
		e := &expansion{t, line}
		for _, v := range record.Expand(e, catalog.Call{Attrs: attrs, Operands: e.values(operands), Results: types}) {
			results = append(results, v.Ref.(int))
		}
		return results
	}
	for _, typ := range types {
		results = append(results, t.define(typ))
	}
	t.ops = append(t.ops, op{base, attrs, operands, results, line})
	return results
}

func isAlias(name string) bool {
	return slices.Contains([]string{customdevice.OpAlias, "StopGradient", "Vary", "FlushDenormals"}, name)
}

// An expansion takes the ops of a decomposition.
type expansion struct {
	*trace
	line string
}

func (e *expansion) values(numbers []int) (values []ir.Value) {
	for _, number := range numbers {
		values = append(values, ir.Value{Type: e.types[number], Ref: number})
	}
	return values
}

func (e *expansion) Emit(count int, name string, attrs ir.Attrs, operands ...ir.Value) []ir.Value {
	var numbers []int
	var types []ir.Type
	for _, v := range operands {
		numbers, types = append(numbers, v.Ref.(int)), append(types, v.Type)
	}
	name, attrs = catalog.Revise(name, attrs)
	results, err := catalog.Of(name).Infer(attrs, types, 1)
	if e.fail(err); err != nil {
		return slices.Repeat(e.values([]int{0}), count)
	}
	return e.values(e.add(name, attrs, numbers, results, e.line))
}

// read returns the operands whose elements the op looks at.
func (o op) read() []int {
	if like := catalog.Of(o.name).FirstLike; like > 0 {
		return o.operands[:like-1]
	}
	return o.operands
}

func (t *trace) dropUnused() {
	used := map[int]bool{}
	for _, v := range t.outputs {
		used[v] = true
	}
	var kept []op
	for _, o := range slices.Backward(t.ops) {
		if slices.ContainsFunc(o.results, func(v int) bool { return used[v] }) {
			kept = append(kept, o)
			for _, v := range o.read() {
				used[v] = true
			}
		}
	}
	slices.Reverse(kept)
	t.ops = kept
}

func unimplemented(format string, args ...any) error {
	return tensor.Errorf(tensor.Unimplemented, format, args...)
}

func (r *Recording) checkAlike() error {
	first := r.traces[0]
	for _, t := range r.traces[1:] {
		alike := slices.EqualFunc(first.ops, t.ops, func(a, b op) bool {
			return a.name == b.name && slices.Equal(a.operands, b.operands) && slices.Equal(a.results, b.results)
		})
		if !alike || !slices.Equal(first.outputs, t.outputs) {
			return unimplemented("the model issues other ops for %d examples than for %d, so its batch size cannot be free; give the inputs a fixed one", t.batch, first.batch)
		}
	}
	return nil
}

// ComputesAs reports whether two recordings do the same, apart from how they reshape.
func (r *Recording) ComputesAs(other *Recording) bool {
	return slices.EqualFunc(r.traces, other.traces, func(a, b *trace) bool {
		sameType := func(x, y int) bool { return a.types[x].Fits(b.types[y]) }
		work := func(t *trace) []op {
			return slices.DeleteFunc(slices.Clone(t.ops), func(o op) bool { return o.name == "Reshape" })
		}
		return slices.EqualFunc(a.outputs, b.outputs, sameType) && slices.EqualFunc(work(a), work(b), func(x, y op) bool {
			return x.name == y.name && customdevice.Attrs(x.attrs).Equal(customdevice.Attrs(y.attrs)) && slices.EqualFunc(x.operands, y.operands, sameType)
		})
	})
}

// Inputs returns their declarations.
func (r *Recording) Inputs() []file.Declared { return r.inputs }

// Outputs returns declarations for a name for each.
func (r *Recording) Outputs(names []string) (outputs []file.Declared) {
	for i, v := range r.traces[0].outputs {
		typ := r.traces[0].types[v]
		shape := append(tensor.Shape{}, typ.Shape()...)
		for axis := range shape {
			if slices.ContainsFunc(r.traces, func(t *trace) bool { return t.types[v].Shape()[axis] != typ.Shape()[axis] }) {
				shape[axis] = -1
			}
		}
		outputs = append(outputs, file.Declared{Name: names[i], DType: typ.DType, Shape: shape})
	}
	return outputs
}
