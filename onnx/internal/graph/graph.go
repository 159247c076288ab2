// Package graph turns a model's messages into a graph that is ready to run, and runs it.
//
// Loading inlines the functions, refuses what is not supported, finds what the exporter has spelled out, chooses the
// variables, and computes what depends on constants alone. Whatever changes rounding happens here, so that eager and
// traced runs give the same bits.
package graph

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/onnx/internal/operator"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/variable"
)

// A Graph never changes once it is loaded.
type Graph struct {
	block
	inputs []*edge
	leaves []*edge // all that are no node's output and no input, in the file's order

	// Inputs and Outputs are as the file declares them.
	Inputs, Outputs []*pb.ValueInfo
	// Variables are in the file's order.
	Variables []*variable.Variable
	// Deciding lists the inputs whose elements decide a shape or a branch.
	Deciding []int
	// Eager says that something which only a device can compute does so too.
	Eager bool
}

// A block is some nodes, each after those whose outputs it takes.
type block struct {
	nodes   []*node
	outputs []*edge
}

// An edge is a value: an input of the model, an output of a node, a constant, or a variable.
type edge struct {
	name  string
	maker *node
	given bool // it is an input of the model
	uses  int  // by nodes, and as an output of a block

	// constant is what is known of it. With a variable, or while it is deferred, that is all but the elements.
	constant array.Array
	variable *variable.Variable
	deferred *file.Deferred // where its elements are, until they have been read
	stored   *pb.Tensor     // set for an initializer or a Constant of the main graph, which may be a weight

	initializer bool
	statistic   bool // of a batch norm
	setting     bool // it is no parameter, by how it is used
}

func (e *edge) isConstant() bool { return e.constant.IsKnown() }

// A node applies an operator, or is an If.
type node struct {
	op         string
	label      string // for errors
	operator   *operator.Operator
	opset      int
	attributes operator.Attributes
	registered bool

	inputs, outputs []*edge // nil for one that is left out
	branches        []*block
	// spelled are the nodes that a fused one stands for. They run if its operator gives no outputs.
	spelled *block
}

// is reports whether the node is one of ONNX's own, of the given type.
func (n *node) is(op string) bool { return n != nil && n.op == op && !n.registered && n.spelled == nil }

// input returns nil for one that is left out.
func (n *node) input(i int) *edge {
	if i < len(n.inputs) {
		return n.inputs[i]
	}
	return nil
}

func (n *node) blocks() []*block {
	if n.spelled != nil {
		return []*block{n.spelled}
	}
	return n.branches
}

// reads calls visit for each use of an edge by the node, or within it.
func (n *node) reads(visit func(*edge)) {
	for _, e := range n.inputs {
		if e != nil {
			visit(e)
		}
	}
	for _, b := range n.blocks() {
		b.reads(visit)
	}
}

func (b *block) reads(visit func(*edge)) {
	for _, n := range b.nodes {
		n.reads(visit)
	}
	for _, e := range b.outputs {
		visit(e)
	}
}

// each calls visit for each node that the file has, also within others, and for the inner ones first.
func (b *block) each(visit func(*node)) {
	for _, n := range b.nodes {
		for _, inner := range n.blocks() {
			inner.each(visit)
		}
		if n.spelled == nil {
			visit(n)
		}
	}
}

// prune drops the nodes that no output depends on, and counts the uses of each edge anew.
func (g *Graph) prune() {
	g.reads(func(e *edge) { e.uses = 0 })
	for _, e := range g.leaves {
		e.uses = 0
	}
	g.block.prune()
}

func (b *block) prune() {
	for _, e := range b.outputs {
		e.uses++
	}
	var kept []*node
	for _, n := range slices.Backward(b.nodes) {
		if !slices.ContainsFunc(n.outputs, isUsed) {
			continue
		}
		kept = append(kept, n)
		for _, e := range n.inputs {
			if e != nil {
				e.uses++
			}
		}
		for _, inner := range n.blocks() {
			inner.prune()
		}
	}
	slices.Reverse(kept)
	b.nodes = kept
}

func isUsed(e *edge) bool { return e != nil && e.uses > 0 }

// Settings say how a model is to be loaded.
type Settings struct {
	Registered map[Key]*operator.Operator
	// Trained, if it is set, chooses among the weights in place of the default.
	Trained func(name string) bool
	// Frozen says that the weights never change, and the model never trains.
	Frozen bool
}

// A Key identifies an operator. ONNX's own domain is "".
type Key struct{ Domain, Name string }

// Load makes a model's variables on the device. It takes their elements out of the messages.
func Load(ctx context.Context, device customdevice.Device, model *file.Source, settings Settings) (*Graph, error) {
	unmerge(model)
	g, err := build(ctx, model, settings.Registered)
	if err != nil {
		return nil, err
	}
	g.prune()
	g.rewrite(settings.Frozen)
	g.prune()
	if !settings.Frozen {
		err = g.makeWeights(ctx, device, model.Model, settings.Trained)
	}
	if err == nil {
		err = g.fold(ctx)
	}
	if err == nil && settings.Frozen {
		err = g.makeFrozenWeights(ctx, device)
	}
	if err != nil {
		for _, v := range g.Variables {
			v.Destroy(ctx)
		}
		return nil, err
	}
	g.findDeciding()
	g.leaves = nil
	return g, nil
}
