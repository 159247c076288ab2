package customdevice

import (
	"context"
	"errors"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// runGraph runs a declined call. The device is offered the pieces between its collectives, and gets all other ops one by
// one. Each value is freed after its last use.
func (f *Fallback) runGraph(ctx context.Context, site Site, g *Graph, operands []Buffer) (results []Buffer, err error) {
	if g == nil || len(operands) != g.inputs {
		return nil, invalid.Argument("the call needs a graph, and an operand for each of its inputs")
	}
	r := graphRun{device: f, graph: g, site: site, values: make([]Buffer, len(g.types))}
	copy(r.values, operands)
	defer freeAll(f, r.values[g.inputs:])
	pieces := g.pieces()
	for next := 0; next < len(g.nodes); {
		if len(pieces) > 0 && pieces[0].start == next {
			p := &pieces[0]
			pieces = pieces[1:]
			err := r.runPiece(ctx, p)
			if err == nil {
				next = p.stop
				continue
			}
			if !errors.Is(err, ErrDeclined) {
				return nil, err
			}
		}
		if err := r.runNode(ctx, next); err != nil {
			return nil, err
		}
		next++
	}
	return r.takeOutputs(ctx)
}

// A graphRun is one declined call.
type graphRun struct {
	device *Fallback
	graph  *Graph
	site   Site
	values []Buffer // nil unless live; the inputs stay the caller's
}

func (r *graphRun) buffersOf(values []Value) []Buffer {
	buffers := make([]Buffer, len(values))
	for i, v := range values {
		buffers[i] = r.values[v]
	}
	return buffers
}

// advance takes the results of the nodes before stop, and frees what no later node needs.
func (r *graphRun) advance(stop int, operands, results []Value, made []Buffer) {
	for i, v := range results {
		r.values[v] = made[i]
	}
	for _, v := range slices.Concat(operands, results) {
		if int(v) >= r.graph.inputs && r.graph.lastUse[v] < stop && r.values[v] != nil {
			r.device.Free(r.values[v])
			r.values[v] = nil
		}
	}
}

func (r *graphRun) runPiece(ctx context.Context, p *piece) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	f, site := r.device, r.site
	var timer *pieceTimer
	if site.Timer != nil {
		timer = &pieceTimer{outer: site.Timer, graph: r.graph, piece: p}
		site.Timer = timer
	}
	made, err := f.device.Execute(f.forDevice(ctx), site, p.call, r.buffersOf(p.inputs))
	if timer != nil && !errors.Is(err, ErrDeclined) {
		timer.finish()
	}
	if err != nil {
		return err
	}
	if err := f.checkResults(made, p.call.Results); err != nil {
		return err
	}
	r.advance(p.stop, p.inputs, p.outputs, made)
	return nil
}

func (r *graphRun) runNode(ctx context.Context, index int) error {
	n, site := &r.graph.nodes[index], r.site
	site.Line = n.Line
	var made []Buffer
	err := ctx.Err()
	switch {
	case err != nil:
	case n.Op.Name == OpConst:
		made, err = r.device.uploadAll(ctx, site, []*tensor.Tensor{n.Op.Attrs.Tensor("value")})
	default:
		made, err = r.device.execute(ctx, &site, &n.Op, r.buffersOf(n.Operands), 0)
	}
	if site.Timer != nil {
		site.Timer.Ran(r.graph, index)
	}
	if err != nil {
		return err
	}
	r.advance(index+1, n.Operands, n.Results, made)
	return nil
}

// takeOutputs returns a reference of the caller's to each.
func (r *graphRun) takeOutputs(ctx context.Context) (results []Buffer, _ error) {
	g := r.graph
	for i, v := range g.outputs {
		if int(v) >= g.inputs && !slices.Contains(g.outputs[i+1:], v) {
			results = append(results, r.values[v])
			r.values[v] = nil
			continue
		}
		alias, err := r.device.execute(ctx, &r.site, &Op{Name: OpAlias, Results: g.types[v : v+1 : v+1]}, []Buffer{r.values[v]}, 0)
		if err != nil {
			freeAll(r.device, results)
			return nil, err
		}
		results = append(results, alias...)
	}
	return results, nil
}
