package customdevice

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// runGraph sends a declined call's ops one by one, and frees each value after its last use.
func (f *Fallback) runGraph(ctx context.Context, site Site, g *Graph, operands []Buffer) (results []Buffer, err error) {
	if g == nil || len(operands) != g.inputs {
		return nil, invalid.Argument("the call needs a graph, and an operand for each of its inputs")
	}
	values := append(make([]Buffer, 0, len(g.types)), operands...)
	defer func() {
		freeAll(f, values[g.inputs:])
		if err != nil {
			freeAll(f, results)
			results = nil
		}
	}()
	for i, n := range g.nodes {
		site.Line = n.Line
		made, err := f.runNode(ctx, &site, &n, values)
		if site.Timer != nil {
			site.Timer.Ran(g, i)
		}
		if err != nil {
			return nil, err
		}
		values = append(values, made...)
		for _, v := range slices.Concat(n.Operands, n.Results) {
			if int(v) >= g.inputs && g.lastUse[v] == i && values[v] != nil {
				f.Free(values[v])
				values[v] = nil
			}
		}
	}
	for i, v := range g.outputs {
		if int(v) >= g.inputs && !slices.Contains(g.outputs[i+1:], v) {
			results, values[v] = append(results, values[v]), nil
			continue
		}
		alias, err := f.execute(ctx, &site, &Op{Name: OpAlias, Results: g.types[v : v+1 : v+1]}, []Buffer{values[v]}, 0)
		results = append(results, alias...)
		if err != nil {
			return results, err
		}
	}
	return results, nil
}

func (f *Fallback) runNode(ctx context.Context, site *Site, n *Node, values []Buffer) ([]Buffer, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if n.Op.Name == OpConst {
		return f.uploadAll(ctx, *site, []*tensor.Tensor{n.Op.Attrs.Tensor("value")})
	}
	operands := make([]Buffer, len(n.Operands))
	for i, v := range n.Operands {
		operands[i] = values[v]
	}
	return f.execute(ctx, site, &n.Op, operands, 0)
}
