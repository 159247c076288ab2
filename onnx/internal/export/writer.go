package export

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/tensor"
)

// What the files declare.
const (
	opset     = 20
	irVersion = 9
)

// A writer translates the ops of a recording, one after another.
type writer struct {
	*Recording
	graph   *pb.Graph
	weights map[string]*tensor.Tensor
	names   map[int]string    // of the values so far
	makers  map[int]call      // likewise
	taken   map[string]bool   // all names
	shared  map[string]string // of the weights and the small constants that have been written, by their names or elements
	err     error
}

// A call is an op to translate.
type call struct {
	op
	index int
	in    []string // the names of its operands
}

type attributes = map[string]any

// Model returns the messages of a model with the given outputs, whose variables have the given values.
func (r *Recording) Model(outputs []string, weights map[string]*tensor.Tensor) (*pb.Model, error) {
	first := r.traces[0]
	if len(outputs) != len(first.outputs) || len(outputs) == 0 {
		return nil, invalid.Argument("the model gives %d outputs, and there are %d names for them; give one for each", len(first.outputs), len(outputs))
	}
	w := &writer{
		Recording: r, graph: &pb.Graph{Name: new("main")}, weights: weights,
		names: map[int]string{}, makers: map[int]call{}, taken: map[string]bool{"": true}, shared: map[string]string{},
	}
	for i, input := range r.inputs {
		w.names[i] = input.Name
		w.graph.Inputs = append(w.graph.Inputs, input.Info())
	}
	for _, name := range slices.Concat(slices.Collect(maps.Values(w.names)), outputs, slices.Collect(maps.Keys(weights))) {
		if w.taken[name] {
			return nil, invalid.Argument("the name %q is empty or given twice; give each input, output and variable one of its own", name)
		}
		w.taken[name] = true
	}
	for i := range first.ops {
		if err := w.translate(i); err != nil {
			return nil, err
		}
	}
	for i, output := range r.Outputs(outputs) {
		w.graph.Nodes = append(w.graph.Nodes, &pb.Node{OpType: new("Identity"), Inputs: []string{w.names[first.outputs[i]]}, Outputs: outputs[i : i+1]})
		info := output.Info()
		if v := first.outputs[i]; output.Batch() < 0 && len(output.Shape) > 0 && w.dim(v, 0) != (length{1, 0}) {
			info.Type.Tensor.Shape.Dims[0].Name = nil // it is free, but not the batch
		}
		w.graph.Outputs = append(w.graph.Outputs, info)
	}
	w.dropUnused()
	return &pb.Model{IrVersion: new(int64(irVersion)), ProducerName: new("lockstep"), Graph: w.graph, Opsets: []*pb.Opset{{Domain: new(""), Version: new(int64(opset))}}}, nil
}

func (w *writer) translate(index int) error {
	c := call{op: w.traces[0].ops[index], index: index}
	for _, v := range c.operands {
		c.in = append(c.in, w.names[v])
	}
	translate := translations()[c.name]
	if translate == nil {
		return unimplemented("ONNX has no counterpart of %s at %s; export a model without it", c.name, c.line)
	}
	for _, t := range w.traces {
		for name, value := range t.ops[index].attrs {
			if !(customdevice.Attrs{name: value}).Equal(customdevice.Attrs{name: c.attrs[name]}) && !mayVary(c.name, name) {
				w.refuse()
			}
		}
	}
	names := translate(w, c)
	for i, v := range c.results {
		w.makers[v] = c
		if i < len(names) {
			w.names[v] = names[i]
		}
	}
	if slices.ContainsFunc(c.read(), func(v int) bool { return w.names[v] == "" }) {
		w.err = errors.New("it takes a result that is kept only for gradients")
	}
	if w.err != nil {
		return unimplemented("%s at %s cannot be written: %w", c.name, c.line, w.err)
	}
	return nil
}

// mayVary reports whether an op's translation takes an attribute for a length, or does without it.
func mayVary(op, attr string) bool {
	return slices.Contains([]string{"Reshape shape", "Fill shape", "BroadcastTo shape", "Iota length", "Slice start", "Slice stop", "Split lengths"}, op+" "+attr)
}

func (w *writer) refuse() {
	w.err = errors.New("it depends on the batch size in a way that cannot be left free; give the inputs a fixed one")
}

func (w *writer) dropUnused() {
	used := map[string]bool{}
	for _, info := range w.graph.Outputs {
		used[info.GetName()] = true
	}
	var kept []*pb.Node
	for _, n := range slices.Backward(w.graph.Nodes) {
		if slices.ContainsFunc(n.Outputs, func(name string) bool { return used[name] }) {
			kept = append(kept, n)
			for _, name := range n.Inputs {
				used[name] = true
			}
		}
	}
	slices.Reverse(kept)
	w.graph.Nodes = kept
	w.graph.Initializers = slices.DeleteFunc(w.graph.Initializers, func(t *pb.Tensor) bool { return !used[t.GetName()] })
}

func (w *writer) fresh(kind string) string {
	name := fmt.Sprint(kind, "_", len(w.taken))
	for w.taken[name] {
		name += "_"
	}
	w.taken[name] = true
	return name
}

// nodeN adds a node with so many outputs.
func (w *writer) nodeN(count int, kind string, a attributes, inputs ...string) []string {
	n := &pb.Node{OpType: &kind, Inputs: inputs}
	for range count {
		n.Outputs = append(n.Outputs, w.fresh(kind))
	}
	n.Name = &n.Outputs[0]
	for _, name := range slices.Sorted(maps.Keys(a)) {
		n.Attributes = append(n.Attributes, file.Attribute(name, a[name]))
	}
	w.graph.Nodes = append(w.graph.Nodes, n)
	return n.Outputs
}

func (w *writer) with(kind string, a attributes, inputs ...string) string {
	return w.nodeN(1, kind, a, inputs...)[0]
}

func (w *writer) node(kind string, inputs ...string) string { return w.with(kind, nil, inputs...) }

// constant adds a Constant node, which unlike an initializer is never taken for a weight.
func (w *writer) constant(t *tensor.Tensor) string {
	key := fmt.Sprintf("\x00%v%v%x", t.DType(), t.Shape(), sha256.Sum256(t.Bytes()))
	if w.shared[key] == "" {
		w.shared[key] = w.node("Constant")
		w.graph.Nodes[len(w.graph.Nodes)-1].Attributes = []*pb.Attribute{{Name: new("value"), Kind: pb.Attribute_TENSOR.Enum(), T: file.Encode("", t)}}
	}
	return w.shared[key]
}

func (w *writer) ints(values ...int) string {
	t, _ := tensor.From(append([]int{}, values...)) // which takes any slice of ints
	return w.constant(t)
}

func (w *writer) scalar(dtype tensor.DType, value float64) string {
	t, _ := tensor.Zeros(dtype) // a scalar of a type that an op has given
	copy(t.Bytes(), kernel.Element(dtype, value))
	return w.constant(t)
}

func (w *writer) cast(x string, dtype tensor.DType) string {
	return w.with("Cast", attributes{"to": int(file.Number(dtype))}, x)
}

func (w *writer) transpose(x string, order ...int) string {
	return w.with("Transpose", attributes{"perm": order}, x)
}

func (w *writer) variable(name string) string {
	if w.weights[name] == nil {
		w.err = fmt.Errorf("variable %q is not among those that were given; pass all that the model reads", name)
	} else if w.shared[name] == "" {
		w.shared[name] = name
		w.graph.Initializers = append(w.graph.Initializers, file.Encode(name, w.weights[name]))
	}
	return name
}

func (w *writer) typeOf(value int) ir.Type { return w.traces[0].types[value] }
