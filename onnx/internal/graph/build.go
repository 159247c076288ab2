package graph

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/plaintext"
	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/onnx/internal/operator"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/tensor"
)

// MaxNodes bounds a model's nodes, once its functions are inlined.
const MaxNodes = 1 << 20

// A builder resolves the names of a model.
type builder struct {
	*Graph
	env         *array.Env
	deferred    map[*pb.Tensor]*file.Deferred
	registered  map[Key]*operator.Operator
	functions   map[functionKey]*pb.Function
	tensors     map[*pb.Tensor]*tensor.Tensor // decoded once, however often their function is called
	nodes       int
	fromPyTorch bool
	unsupported unsupported
}

type functionKey struct {
	Key
	overload string
}

// A frame is a graph or a call of a function, while its nodes are built.
type frame struct {
	names     map[string]*edge
	outer     *frame // whose names a branch sees too
	opset     int    // of ONNX's own domain
	arguments map[string]*pb.Attribute
	caller    string // its label
	depth     int
}

func (f *frame) find(name string) (*edge, bool) {
	for ; f != nil; f = f.outer {
		if e, ok := f.names[name]; ok {
			return e, true
		}
	}
	return nil, false
}

func (f *frame) define(name string, e *edge) {
	_, taken := f.names[name]
	array.Require(!taken, "the name %q is given to two values; export the model again", name)
	if name != "" {
		f.names[name] = e
	}
}

// KeyOf takes either name of ONNX's own domain.
func KeyOf(domain, name string) Key {
	if domain == "ai.onnx" {
		domain = ""
	}
	return Key{domain, name}
}

func opsetOf(opsets []*pb.Opset, otherwise int) int {
	for _, opset := range opsets {
		if KeyOf(opset.GetDomain(), "").Domain == "" {
			return int(opset.GetVersion())
		}
	}
	return otherwise
}

func isFromPyTorch(model *pb.Model) bool { return model.GetProducerName() == "pytorch" }

func build(ctx context.Context, model *file.Source, registered map[Key]*operator.Operator) (*Graph, error) {
	b := &builder{
		Graph: &Graph{}, env: array.NewEnv(ctx, runRoom), registered: registered, fromPyTorch: isFromPyTorch(model.Model), deferred: model.Deferred,
		functions: map[functionKey]*pb.Function{}, tensors: map[*pb.Tensor]*tensor.Tensor{}, unsupported: unsupported{},
	}
	defer b.env.Close()
	for _, f := range model.Functions {
		b.functions[functionKey{KeyOf(f.GetDomain(), f.GetName()), f.GetOverload()}] = f
	}
	err := b.env.Try(func() {
		main := &frame{names: map[string]*edge{}, opset: opsetOf(model.Opsets, 0)}
		b.block = *b.graph(model.Graph, main)
		array.Require(len(b.outputs) > 0, "it has no outputs")
	})
	b.Outputs = model.Graph.Outputs
	return b.Graph, cmp.Or(b.unsupported.err(), err)
}

func (b *builder) graph(message *pb.Graph, f *frame) *block {
	if len(message.SparseInitializers) > 0 {
		b.unsupported.add("sparse initializers", "")
	}
	for _, t := range message.Initializers {
		e := b.initializer(t)
		if f.depth == 0 {
			e.stored, e.initializer = t, true
		}
		f.define(t.GetName(), e)
	}
	for _, info := range message.Inputs {
		if e := f.names[info.GetName()]; e != nil && !e.given { // old files list their initializers too
			continue
		}
		b.unsupported.checkType(info)
		e := &edge{name: info.GetName(), given: true}
		f.define(e.name, e)
		if f.depth == 0 {
			b.inputs, b.Inputs = append(b.inputs, e), append(b.Inputs, info)
		}
	}
	result := &block{}
	for _, n := range message.Nodes {
		b.node(result, n, f)
	}
	for _, info := range message.Outputs {
		b.unsupported.checkType(info)
		e, _ := f.find(info.GetName())
		array.Require(e != nil, "nothing gives its output %q; export the model again", info.GetName())
		result.outputs = append(result.outputs, e)
	}
	return result
}

// decode returns a stand-in for a tensor that is not supported, so that the search for others can go on.
func (b *builder) decode(message *pb.Tensor) *tensor.Tensor {
	if _, known := file.DType(message.GetDataType()); !known {
		b.unsupported.add(file.DescribeType(int64(message.GetDataType())), fmt.Sprintf("tensor %q", message.GetName()))
		return tensor.Scalar(false)
	}
	if b.tensors[message] == nil {
		t, err := file.Decode(message)
		array.Check(err)
		b.tensors[message] = t
	}
	return b.tensors[message]
}

func (b *builder) initializer(message *pb.Tensor) *edge {
	d := b.deferred[message]
	if d == nil {
		return b.leaf(message.GetName(), b.decode(message))
	}
	e := &edge{name: message.GetName(), constant: b.env.Absent(d.Shape), deferred: d}
	b.leaves = append(b.leaves, e)
	return e
}

func (b *builder) leaf(name string, t *tensor.Tensor) *edge {
	e := &edge{name: name, constant: b.env.Known(t)}
	b.leaves = append(b.leaves, e)
	return e
}

func labelOf(message *pb.Node, caller string) string {
	label := fmt.Sprintf("node %.200q", message.GetName())
	if message.GetName() == "" {
		label = fmt.Sprintf("the node that gives %.200q", cmp.Or(message.Outputs...))
	}
	if caller != "" {
		label += " within " + caller
	}
	return label
}

// node adds what a message stands for to a block.
func (b *builder) node(to *block, message *pb.Node, f *frame) {
	b.nodes += 1 + (len(message.Inputs)+len(message.Outputs)+len(message.Attributes))/16
	if b.nodes > MaxNodes {
		array.Check(tensor.Errorf(tensor.ResourceExhausted, "it has more than %d nodes, counting those of each call of a function; simplify the model", MaxNodes))
	}
	key := KeyOf(message.GetDomain(), message.GetOpType())
	n := &node{op: key.Name, label: labelOf(message, f.caller), opset: f.opset, operator: b.registered[key]}
	n.registered = n.operator != nil
	for _, name := range message.Inputs {
		e, found := f.find(name)
		array.Require(found || name == "", "%s takes %q, which no node before it gives; sort the nodes, or export the model again", n.label, name)
		n.inputs = append(n.inputs, e)
	}
	attributes := f.resolved(message.Attributes)
	if function := b.functions[functionKey{key, message.GetOverload()}]; function != nil && !n.registered {
		b.call(to, function, n, attributes, message.Outputs, f)
		return
	}
	supported := n.registered || b.findOperator(n, key)
	b.readAttributes(n, attributes, f, supported)
	if mode := "coordinate_transformation_mode"; b.fromPyTorch && n.is("Resize") && n.attributes[mode] == "align_corners" {
		n.attributes[mode] = operator.PyTorchAlignCorners
	}
	if supported {
		n.check(len(message.Outputs))
	}
	if alias := b.aliasFor(n, message, f); supported && alias != nil {
		f.define(message.Outputs[0], alias)
		return
	}
	for _, name := range message.Outputs {
		var e *edge
		if name != "" {
			e = &edge{name: name, maker: n}
		}
		f.define(name, e)
		n.outputs = append(n.outputs, e)
	}
	to.nodes = append(to.nodes, n)
}

var ifOperator = &operator.Operator{Name: "If", Inputs: "#cond", Outputs: operator.Any, Attributes: "then_branch else_branch"}

func (b *builder) findOperator(n *node, key Key) (found bool) {
	switch {
	case key.Domain != "":
		b.unsupported.add("operator "+plaintext.Of(key.Domain+"."+key.Name), n.label)
		return false
	case n.opset < operator.OldestOpset || n.opset > operator.NewestOpset:
		b.unsupported.add(fmt.Sprintf("opset %d", n.opset), fmt.Sprintf("lockstep has %d to %d", operator.OldestOpset, operator.NewestOpset))
		return false
	case key.Name == "If":
		n.operator = ifOperator
	default:
		n.operator = operator.Lookup(key.Name)
	}
	if n.operator == nil {
		b.unsupported.add("operator "+plaintext.Of(key.Name), n.label)
	}
	return n.operator != nil
}

func (n *node) check(outputs int) {
	given := make([]bool, len(n.inputs))
	for i, e := range n.inputs {
		given[i] = e != nil
		if e != nil && n.is("BatchNormalization") && i >= 3 {
			e.statistic = true
		}
	}
	err := n.operator.Check(given, outputs)
	if n.is("If") && (len(n.branches) != 2 || len(n.branches[0].outputs) != outputs || len(n.branches[1].outputs) != outputs) {
		err = errors.New("it needs two branches that give all its outputs")
	}
	if outputs == 0 {
		err = errors.New("it has no output")
	}
	array.Require(err == nil || n.registered, "%s at %s: %v; export the model again", n.op, n.label, err)
}

// aliasFor returns the edge that stands for the output of a Constant or an Identity, and nil for any other node.
func (b *builder) aliasFor(n *node, message *pb.Node, f *frame) *edge {
	switch {
	case n.operator == nil:
	case n.is("Identity"):
		return n.inputs[0]
	case n.is("Constant") && len(b.unsupported) == 0:
		var value *tensor.Tensor
		err := b.env.Try(func() { value = operator.Constant(n.attributes) })
		array.Require(err == nil, "Constant at %s: %v", n.label, err)
		e := b.leaf(message.Outputs[0], value)
		if f.depth == 0 {
			e.stored = message.Attributes[0].T
		}
		return e
	}
	return nil
}

// call inlines a function.
func (b *builder) call(to *block, function *pb.Function, n *node, attributes []*pb.Attribute, outputs []string, f *frame) {
	if f.depth == file.MaxNesting {
		array.Check(file.ErrNesting)
	}
	array.Require(len(n.inputs) <= len(function.Inputs) && len(outputs) <= len(function.Outputs), "%s has more inputs or outputs than its function; export the model again", n.label)
	inner := &frame{
		names: map[string]*edge{}, opset: opsetOf(function.Opsets, f.opset), arguments: map[string]*pb.Attribute{},
		caller: cmp.Or(f.caller, n.label), depth: f.depth + 1,
	}
	b.nodes += (len(function.Inputs) + len(function.Defaults)) / 16
	for _, a := range slices.Concat(function.Defaults, attributes) {
		inner.arguments[a.GetName()] = a
	}
	for i, name := range function.Inputs {
		inner.define(name, n.input(i))
	}
	for _, message := range function.Nodes {
		b.node(to, message, inner)
	}
	for i, name := range outputs {
		e := inner.names[function.Outputs[i]]
		array.Require(e != nil || name == "", "the function of %s does not give its output %q; export the model again", n.label, function.Outputs[i])
		f.define(name, e)
	}
}
