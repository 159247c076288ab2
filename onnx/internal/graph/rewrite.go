package graph

import (
	"slices"

	"github.com/lockstep/lockstep/onnx/internal/operator"
)

// rewrite brings a graph to the kernels that do its work best.
func (b *block) rewrite(frozen bool) {
	b.fuse()
	var nodes []*node
	for _, n := range b.nodes {
		for _, branch := range n.branches {
			branch.rewrite(frozen)
		}
		nodes = append(nodes, foldBatchNorm(n, frozen)...)
		nodes = append(nodes, reorderGates(n)...)
		nodes = append(nodes, n)
	}
	b.nodes = nodes
}

// derived returns a node that prepares an input of n.
func (n *node) derived(name string, o *operator.Operator, inputs ...*edge) *node {
	d := &node{op: n.op, label: n.label, operator: o, opset: n.opset, attributes: n.attributes, inputs: inputs}
	d.op += " weights"
	d.outputs = []*edge{{name: name, maker: d}}
	return d
}

// foldBatchNorm turns a batch norm with fixed statistics into the convolution before it, with other weights. It returns the
// nodes that compute those.
func foldBatchNorm(n *node, frozen bool) []*node {
	if !n.is("BatchNormalization") || slices.ContainsFunc(n.outputs[1:], isUsed) || n.attributes["spatial"] == 0 {
		return nil
	}
	conv := n.inputs[0].maker
	if !conv.is("Conv") || n.inputs[0].uses > 1 || !frozen && operator.ExportedForTraining(n.attributes, n.opset, len(n.outputs)) {
		return nil
	}
	folded := n.derived(conv.inputs[1].name, operator.FoldedNorm, append(slices.Clone(n.inputs[1:]), conv.inputs[1], conv.input(2))...)
	folded.outputs = append(folded.outputs, &edge{name: n.inputs[2].name, maker: folded})
	n.op, n.label, n.operator, n.attributes = conv.op, conv.label, conv.operator, conv.attributes
	n.inputs, n.outputs = append([]*edge{conv.inputs[0]}, folded.outputs...), n.outputs[:1]
	return []*node{folded}
}

// reorderGates splits from a recurrent node the work on its weights, which can be folded if they are constant.
func reorderGates(n *node) (nodes []*node) {
	reorder, run := operator.Reordering(n.op)
	if run == nil || n.registered {
		return nil
	}
	n.operator = run
	for i := 1; i <= 3; i++ {
		if e := n.input(i); e != nil {
			nodes = append(nodes, n.derived(e.name, reorder, e))
			n.inputs[i] = nodes[len(nodes)-1].outputs[0]
		}
	}
	return nodes
}

// A fusion replaces the nodes that fit a pattern with one.
type fusion struct {
	pattern pattern
	// make returns the operator and its inputs, or nil if the match will not do after all.
	make func(m *match) (*operator.Operator, []*edge)
}

// fuse goes from the last node to the first, so that it finds the longest form of each pattern.
func (b *block) fuse() {
	places := map[*node]int{}
	for i, n := range b.nodes {
		places[n] = i
	}
	for i, n := range slices.Backward(b.nodes) {
		if _, remains := places[n]; !remains || n.outputs[0] == nil {
			continue
		}
		if fused := fuseAt(n, places); fused != nil {
			for _, absorbed := range fused.spelled.nodes {
				b.nodes[places[absorbed]] = nil
				delete(places, absorbed)
			}
			b.nodes[i] = fused
		}
	}
	b.nodes = slices.DeleteFunc(b.nodes, func(n *node) bool { return n == nil })
}

// fuseAt returns a node for those that end with the given one, or nil. All must be among those that have a place.
func fuseAt(last *node, places map[*node]int) (fused *node) {
	root := last.outputs[0]
	for _, f := range fusions {
		m := &match{edges: map[string]*edge{}}
		accept := func() bool {
			if slices.ContainsFunc(m.nodes, func(n *node) bool { _, here := places[n]; return !here }) {
				return false
			}
			found := &match{m.edges, slices.Clone(m.nodes), m.numbers}
			slices.SortFunc(found.nodes, func(a, b *node) int { return places[a] - places[b] })
			found.nodes = slices.Compact(found.nodes)
			o, inputs := f.make(found)
			if o == nil || !found.isClosed(root) || slices.ContainsFunc(inputs, func(e *edge) bool { return e != nil && slices.Contains(found.nodes, e.maker) }) {
				return false
			}
			for _, e := range m.numbers {
				e.setting = true
			}
			fused = &node{op: o.Name, label: last.label, operator: o, opset: last.opset, inputs: inputs, outputs: []*edge{root}, spelled: &block{found.nodes, []*edge{root}}}
			return true
		}
		if f.pattern(m, root, accept) {
			return fused
		}
	}
	return nil
}
