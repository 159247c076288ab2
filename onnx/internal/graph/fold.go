package graph

import (
	"context"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/onnx/internal/operator"
)

// The limits on what is computed on the host. Whatever does not fit is left to the device, in each run.
const (
	runRoom  = 16 << 20  // for one op in a run
	loadRoom = 256 << 20 // for all that loading computes, besides four times the size of the model's own tensors
)

// fold computes the nodes that depend on constants alone.
func (g *Graph) fold(ctx context.Context) error {
	room := int64(loadRoom)
	for _, e := range g.leaves {
		if e.isConstant() {
			room += 4 * int64(len(e.constant.Stored().Bytes()))
		}
	}
	env := array.NewEnv(ctx, room)
	defer env.Close()
	g.foldBlock(&g.block, env, &room)
	g.prune()
	return context.Cause(ctx)
}

func (g *Graph) foldBlock(b *block, env *array.Env, room *int64) {
	b.nodes = slices.DeleteFunc(b.nodes, func(n *node) bool {
		for _, branch := range n.branches {
			g.foldBlock(branch, env, room)
		}
		varies := slices.ContainsFunc(n.inputs, func(e *edge) bool { return e != nil && !e.isConstant() })
		if varies || n.registered || n.blocks() != nil || *room <= 0 {
			return false
		}
		var outputs []array.Array
		// A node that fails here either needs a run, or fails again if one gets to it.
		if env.Try(func() { outputs = n.apply(env, func(e *edge) array.Array { return e.constant.In(env) }) }) != nil {
			return false
		}
		for i, e := range n.outputs {
			if isUsed(e) {
				e.maker, e.constant = nil, outputs[i]
				g.leaves = append(g.leaves, e)
				*room -= int64(len(e.constant.Stored().Bytes()))
			}
		}
		return true
	})
}

// findDeciding follows each input whose elements an operator reads back to where it comes from.
func (g *Graph) findDeciding() {
	var nodes []*node
	g.each(func(n *node) { nodes = append(nodes, n) })
	decides := map[*edge]bool{}
	for _, n := range slices.Backward(nodes) {
		passes := slices.ContainsFunc(n.outputs, func(e *edge) bool { return decides[e] })
		g.Eager = g.Eager || passes && (n.registered || strings.HasPrefix(n.op, "Random") || n.op == "Bernoulli" || n.op == "Dropout")
		for _, branch := range n.branches {
			for _, e := range branch.outputs {
				decides[e] = decides[e] || passes
			}
		}
		for i, e := range n.inputs {
			if role := n.operator.Role(i); e != nil && (role == operator.Read || passes && role != operator.Measured) {
				decides[e] = true
			}
		}
	}
	for e, yes := range decides {
		g.Eager = g.Eager || yes && e.variable != nil
	}
	for i, e := range g.inputs {
		if decides[e] {
			g.Deciding = append(g.Deciding, i)
		}
	}
}
