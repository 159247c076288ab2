package function

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"hash/maphash"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/tensor"
)

// These passes suit every device, and change no bit of a result. Fusing and planning memory are left to the device.

// smallBytes is the size up to which a value is worth keeping as a constant, or an op is worth putting off.
const smallBytes = 64 << 10

func (p *program) optimize() {
	p.rewrite(p.simplify)
	p.rewrite(commonSubexpressions())
	p.dropDeadCode()
	p.rewrite(p.earlyMasks())
	p.rewrite(p.activatedNorms)
	p.dropSubsumed()
	p.dropDeadCode()
	p.groupCollectives()
	p.hoistCasts()
	p.bucketCollectives()
	p.hoistScatters()
}

// A rule may give other values for a node's results. It has added whatever nodes make those.
type rule func(n *node) []*value

func (p *program) rewrite(r rule) {
	replaced := map[*value]*value{}
	update := func(values []*value) {
		for i, v := range values {
			values[i] = cmp.Or(replaced[v], v)
		}
	}
	nodes := p.nodes
	p.nodes = nil
	for _, n := range nodes {
		update(n.operands)
		others := r(n)
		if others == nil {
			p.nodes = append(p.nodes, n)
		}
		for i, other := range others {
			replaced[n.results[i]] = other
		}
	}
	update(p.outputs)
}

func (p *program) add(name string, attrs customdevice.Attrs, line string, result customdevice.Type, operands ...*value) *value {
	n := p.newNode(name, attrs, line, operands, result)
	p.nodes = append(p.nodes, n)
	return n.results[0]
}

func (n *node) removable() bool { return (n.def.Pure || n.def.JointlyPure) && len(n.results) > 0 }

// isPlainView reports whether the node only shows its operand anew, and no device has to hear of it.
func (n *node) isPlainView() bool {
	return n.def.View && n.removable() && n.record.Effect != catalog.Notice
}

// constant returns the tensor of a Const, and nil for any other node.
func (n *node) constant() *tensor.Tensor {
	if !n.record.Literal {
		return nil
	}
	return catalog.LiteralTensor(ir.Attrs(n.attrs))
}

func (p *program) small(values []*value) bool {
	return !slices.ContainsFunc(values, func(v *value) bool { return v.typ.Len(p.replicas)*v.typ.DType.Size() > smallBytes*p.replicas })
}

// simplify drops the ops that change nothing, and folds constants.
func (p *program) simplify(n *node) []*value {
	if n.isPlainView() && n.results[0].typ.Equal(n.operands[0].typ) {
		return n.operands[:1]
	}
	tensors := p.fold(n)
	if tensors == nil {
		return nil
	}
	values := make([]*value, len(tensors))
	for i, t := range tensors {
		values[i] = p.add(customdevice.OpConst, customdevice.Attrs{"value": t}, n.line, customdevice.TypeOf(t))
		if want := n.results[i].typ; want.Kind == customdevice.PerDevice {
			values[i] = p.add("Vary", nil, n.line, want, values[i])
		}
	}
	return values
}

// constantOf returns a value's elements, if they are known and the same on every replica.
func constantOf(v *value) *tensor.Tensor {
	switch {
	case v.maker == nil:
		return nil
	case v.maker.isPlainView() && v.typ.Fits(v.maker.operands[0].typ):
		return constantOf(v.maker.operands[0])
	}
	return v.maker.constant()
}

// fold returns a node's results if they are small, and can be computed now.
func (p *program) fold(n *node) (results []*tensor.Tensor) {
	seesReplicas := n.def.Types != nil || !n.def.Pure
	if !n.removable() || n.def.Kernel == nil || seesReplicas || n.record.Effect == catalog.Notice || n.constant() != nil || !p.small(n.results) {
		return nil
	}
	empty := n.record.Infallible
	for _, v := range n.results {
		t, err := tensor.Zeros(v.typ.DType, v.typ.Shape()...)
		if err != nil || v.typ.Ragged() {
			return nil
		}
		results, empty = append(results, t), empty && t.Len() == 0
	}
	if empty {
		return results
	}
	operands := make([]*tensor.Tensor, len(n.operands))
	for i, v := range n.operands {
		if operands[i] = constantOf(v); operands[i] == nil && !n.def.Reads(i) && !v.typ.Ragged() {
			operands[i], _ = tensor.Zeros(v.typ.DType, v.typ.Shape()...) // nil if it is too large
		}
		if operands[i] == nil {
			return nil
		}
	}
	if runKernel(n, operands, results) != nil {
		return nil // it will fail when it is called, and say where
	}
	return results
}

func runKernel(n *node, operands, results []*tensor.Tensor) (err error) {
	defer guard.Recover(&err)
	return n.def.Kernel(context.Background(), customdevice.Site{Replicas: 1}, n.attrs, operands, results)
}

func commonSubexpressions() rule {
	seen, seed := map[string][]*node{}, maphash.MakeSeed()
	return func(n *node) []*value {
		if !n.removable() {
			return nil
		}
		key := binary.AppendUvarint([]byte(n.def.Name), uint64(n.recomputation))
		switch constant := n.constant(); {
		case isLarge(constant): // equal ones are one already
			key = fmt.Appendf(key, "%p", constant)
		case constant != nil:
			key = binary.AppendUvarint(key, maphash.Bytes(seed, constant.Bytes()))
		case len(n.attrs) > 0:
			key = append(key, n.attrs.String()...)
		}
		for _, v := range n.operands {
			key = binary.AppendUvarint(key, uint64(v.id))
		}
		for _, earlier := range seen[string(key)] {
			if earlier.def == n.def && earlier.recomputation == n.recomputation && earlier.attrs.Equal(n.attrs) && slices.Equal(earlier.operands, n.operands) {
				return earlier.results
			}
		}
		seen[string(key)] = append(seen[string(key)], n)
		return nil
	}
}

func (p *program) dropDeadCode() {
	live := map[*value]bool{}
	for _, v := range p.outputs {
		live[v] = true
	}
	var kept []*node
	for _, n := range slices.Backward(p.nodes) {
		if n.removable() && !slices.ContainsFunc(n.results, func(v *value) bool { return live[v] }) {
			continue
		}
		for _, v := range n.operands {
			live[v] = true
		}
		kept = append(kept, n)
	}
	slices.Reverse(kept)
	p.nodes, p.inputs = kept, slices.DeleteFunc(p.inputs, func(v *value) bool { return !live[v] })
}

// earlyMasks applies a ReLU's gradient before that of the max pooling after it, where there is less to mask. Only the
// chosen pixels get a gradient, and the pooled values are theirs.
func (p *program) earlyMasks() rule {
	return func(n *node) []*value {
		if n.def.Name != "ReluGradient" || n.operands[0].maker == nil || n.operands[0].maker.def.Name != "MaxPool2DGradient" {
			return nil
		}
		unpool := n.operands[0].maker
		gradient, chosen, like := unpool.operands[0], unpool.operands[1], unpool.operands[2]
		pool := chosen.maker
		if pool == nil || pool.def.Name != "MaxPool2D" || pool.operands[0] != n.operands[1] || !pool.attrs.Equal(unpool.attrs) ||
			!gradient.typ.Equal(pool.results[0].typ) || !n.operands[0].typ.Equal(n.operands[1].typ) {
			return nil
		}
		masked := p.add(n.def.Name, nil, n.line, gradient.typ, gradient, pool.results[0])
		return []*value{p.add(unpool.def.Name, unpool.attrs, unpool.line, n.results[0].typ, masked, chosen, like)}
	}
}
