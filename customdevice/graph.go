package customdevice

import (
	"fmt"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
)

// A Value numbers a value of a [Graph]: first the inputs from 0, and then each node's results in turn.
type Value int

// A Node is one op of a [Graph].
type Node struct {
	Op                Op
	Operands, Results []Value
	Line              string // of the user's program
}

// A Graph is a fixed sequence of ops, which the op Call runs. It never changes, and the slices that its methods return
// must not be changed. A device that accepts Call may run the nodes in any way that gives their results, and keeps
// the order of the collectives and of the ops that are not pure. It can cache its own form of a graph by the pointer,
// as a [GraphCache] does.
//
// A device that declines a graph with collectives is offered each run of nodes between them, as the call of another graph.
// Those are the same graphs each time.
type Graph struct {
	name     string
	replicas int
	inputs   int
	types    []Type
	nodes    []Node
	outputs  []Value
	lastUse  []int // by value: the last node that needs it, or len(nodes) for an output

	provenance
	waits
	parts sync.Map // the attributes of each part's call, by start and stop

	cutting sync.Once
	cut     []piece
}

type (
	provenance = ir.Provenance[Graph]
	waits      = ir.Waits
)

// NewGraph checks a graph for a device of the given number of replicas. It fills in each node's results, and its op's.
func NewGraph(name string, replicas int, inputs []Type, nodes []Node, outputs []Value) (*Graph, error) {
	g := &Graph{name: name, replicas: max(replicas, 1), inputs: len(inputs), types: slices.Clone(inputs), outputs: slices.Clone(outputs)}
	for _, t := range inputs {
		if err := t.ir().Check(); err != nil {
			return nil, err
		}
	}
	g.lastUse = make([]int, len(inputs))
	for i, n := range nodes {
		if err := g.add(n); err != nil {
			return nil, fmt.Errorf("node %d, %s: %w", i, n.Op.Name, err)
		}
	}
	if _, err := g.use(outputs); err != nil {
		return nil, fmt.Errorf("the outputs: %w", err)
	}
	return g, nil
}

func (g *Graph) add(n Node) error {
	n.Op.Name, n.Op.Attrs = revise(n.Op.Name, n.Op.Attrs)
	def, err := LookupOp(n.Op.Name)
	if err != nil {
		return err
	}
	if def.Foreign || n.Op.hasForeignResults() || def.Name == OpCall {
		return invalid.Argument("a graph stays on one device and calls no other, so it cannot hold the op")
	}
	operands, err := g.use(n.Operands)
	if err != nil {
		return err
	}
	n.Operands, n.Results, n.Op.Attrs = slices.Clone(n.Operands), nil, n.Op.Attrs.Clone()
	if n.Op.Results, err = def.Infer(n.Op.Attrs, operands, g.replicas); err != nil {
		return err
	}
	for _, t := range n.Op.Results {
		n.Results = append(n.Results, Value(len(g.types)))
		g.types, g.lastUse = append(g.types, t), append(g.lastUse, len(g.nodes))
	}
	g.nodes = append(g.nodes, n)
	g.waits |= waitsOf(def)
	return nil
}

func (g *Graph) use(values []Value) (types []Type, err error) {
	for _, v := range values {
		if v < 0 || int(v) >= len(g.types) {
			return nil, invalid.Argument("value %d is neither an input nor the result of an earlier node", v)
		}
		types, g.lastUse[v] = append(types, g.types[v]), len(g.nodes)
	}
	return types, nil
}

// Name returns the name of the function that the graph came from.
func (g *Graph) Name() string { return g.name }

// Inputs returns the types of the first values, which are a call's operands.
func (g *Graph) Inputs() []Type { return g.types[:g.inputs:g.inputs] }

// Nodes returns the ops, each after those whose results it takes.
func (g *Graph) Nodes() []Node { return g.nodes }

// Outputs returns the values that are a call's results.
func (g *Graph) Outputs() []Value { return g.outputs }

// Type returns the type of one of the graph's values.
func (g *Graph) Type(v Value) Type {
	if v < 0 || int(v) >= len(g.types) {
		return Type{}
	}
	return g.types[v]
}

// Replicas returns how many replicas the graph is for.
func (g *Graph) Replicas() int { return g.replicas }

// Part returns the op as the replicas from start up to stop see it: with their shapes, also in the graph of a call.
func (op Op) Part(start, stop int) Op {
	if slices.ContainsFunc(op.Results, Type.Ragged) {
		op.Results = partsOf(op.Results, start, stop)
	}
	if op.Name == OpCall && op.Graph() != nil {
		op.Attrs = op.Graph().part(start, stop)
	}
	return op
}

func partsOf(types []Type, start, stop int) []Type {
	parts := make([]Type, len(types))
	for i, t := range types {
		parts[i] = t.Part(start, stop)
	}
	return parts
}

func (g *Graph) part(start, stop int) Attrs {
	attrs, made := g.parts.Load([2]int{start, stop})
	if !made {
		part := &Graph{
			name: g.name, replicas: stop - start, inputs: g.inputs, types: partsOf(g.types, start, stop),
			nodes: slices.Clone(g.nodes), outputs: g.outputs, lastUse: g.lastUse, waits: g.waits,
		}
		whole, first := ir.WholeOf(g)
		part.provenance = ir.PartOf(whole, first+start)
		for i := range part.nodes {
			part.nodes[i].Op = part.nodes[i].Op.Part(start, stop)
		}
		attrs, _ = g.parts.LoadOrStore([2]int{start, stop}, Attrs{"graph": part})
	}
	return attrs.(Attrs)
}

// Graph returns the graph of a Call, and nil for any other op.
func (op Op) Graph() *Graph {
	g, _ := op.Attrs["graph"].(*Graph)
	return g
}

// HasCollective reports whether some node is a collective. A nil graph has none.
func (g *Graph) HasCollective() bool { return g != nil && ir.MayWait(g, ir.InCollective) }

// callDefinition is not in the catalog, which lies beneath Graph.
func callDefinition() *OpDef {
	return &OpDef{
		Name: OpCall, Operands: AnyOperands, Attrs: map[string]AttrKind{"graph": AttrGraph}, Types: calledTypes,
		Doc: "The outputs of the graph, with the operands as its inputs. A device that declines it gets the graph's ops one by one.",
	}
}

func calledTypes(attrs Attrs, in []Type, replicas int) ([]Type, error) {
	g := Op{Attrs: attrs}.Graph()
	if g == nil || g.replicas == 0 {
		return nil, invalid.Argument("the graph is nil or zero; make one with function.New")
	}
	if replicas != g.replicas || !slices.EqualFunc(in, g.Inputs(), Type.Equal) {
		return nil, invalid.Argument("the graph takes %v on %d replicas, not %v on %d, or of another kind; trace it again", g.Inputs(), g.replicas, in, replicas)
	}
	results := make([]Type, len(g.outputs))
	for i, v := range g.outputs {
		results[i] = g.types[v]
	}
	return results, nil
}
