package function

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/internal/txn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A trace is a graph, and where each call finds its inputs and leaves its outputs.
type trace struct {
	graph                *customdevice.Graph
	inputs               []any // their keys
	captured             []step.Handle
	used, read, assigned []*txn.Cell
	draws                uint64
	returned             []bool
	sharded              []shardedOutput
	constants            []*tensor.Tensor // the large ones, which it may share with other traces
	checks               *checks          // nil without rechecks
}

func (r *recorder) finish(name string, rechecks bool) (t *trace, err error) {
	t = &trace{assigned: r.assigned, draws: r.draws, returned: r.returned, sharded: r.sharded}
	if rechecks {
		t.checks = &checks{form: r.form, original: r.outline()}
	}
	for _, n := range r.nodes {
		if constant := n.constant(); isLarge(constant) {
			t.constants = append(t.constants, constant)
		}
	}
	for _, v := range r.inputs {
		if h, ok := v.key.(step.Handle); ok {
			t.captured = append(t.captured, h)
		} else if used, ok := v.key.(*txn.Cell); ok {
			t.used = append(t.used, used)
		}
	}
	r.optimize()
	for _, v := range r.inputs {
		if read, ok := v.key.(*txn.Cell); ok {
			t.read = append(t.read, read)
		}
		t.inputs = append(t.inputs, v.key)
	}
	if t.graph, err = r.graph(name); err != nil {
		return nil, tensor.Errorf(tensor.Internal, "the optimized graph is not sound: %w", err)
	}
	return t, nil
}

func (p *program) graph(name string) (*customdevice.Graph, error) {
	numbers := map[*value]customdevice.Value{}
	define := func(values []*value) (types []customdevice.Type) {
		for _, v := range values {
			numbers[v], types = customdevice.Value(len(numbers)), append(types, v.typ)
		}
		return types
	}
	refer := func(values []*value) (refs []customdevice.Value) {
		for _, v := range values {
			number, defined := numbers[v]
			if !defined {
				number = -1
			}
			refs = append(refs, number)
		}
		return refs
	}
	inputs, nodes := define(p.inputs), make([]customdevice.Node, len(p.nodes))
	for i, n := range p.nodes {
		nodes[i] = customdevice.Node{Op: customdevice.Op{Name: n.def.Name, Attrs: n.attrs}, Operands: refer(n.operands), Line: n.line}
		define(n.results)
	}
	return customdevice.NewGraph(name, p.replicas, inputs, nodes, refer(p.outputs))
}

// usableIn reports whether the handles that the trace captured are still there. If not, the body may capture others now.
func (t *trace) usableIn(s *ops.Scope) bool {
	return !slices.ContainsFunc(t.captured, func(h step.Handle) bool { return !engine(s).Usable(h) })
}

// confuses reports whether the trace would take an argument and a value of the body's own for two, where they are one.
// A gradient with respect to either would then miss the other's share.
func (t *trace) confuses(s *ops.Scope, args []ops.Handle) bool {
	isArgument := func(h step.Handle) bool { return slices.Contains(args, ops.Handle(h)) }
	return slices.ContainsFunc(t.captured, isArgument) || txn.HasRead(engine(s), t.used, step.Handles(args))
}

func (t *trace) call(s *ops.Scope, args []ops.Handle) []ops.Handle {
	var key ops.Handle
	if t.draws > 0 {
		key = ops.Handle(engine(s).CallKey(t.draws))
	}
	var outputs []ops.Handle
	err := txn.Exchange(engine(s), t.read, t.assigned, func(current []step.Handle) []step.Handle {
		operands := make([]ops.Handle, len(t.inputs))
		for i, input := range t.inputs {
			switch input := input.(type) {
			case argument:
				operands[i] = args[input]
			case step.Handle:
				operands[i] = ops.Handle(input)
			case *txn.Cell:
				operands[i], current = ops.Handle(current[0]), current[1:]
			case step.RandomKey:
				operands[i] = key
			}
		}
		outputs = ops.ApplyN(s, len(t.graph.Outputs()), customdevice.OpCall, customdevice.Attrs{"graph": t.graph}, operands...)
		for _, output := range t.sharded {
			step.Handle(outputs[output.index]).MarkSharded(output.whole)
		}
		return step.Handles(outputs[len(outputs)-len(t.assigned):])
	})
	if err != nil {
		outputs = slices.Repeat([]ops.Handle{s.Fail(t.graph.Name(), err)}, len(t.returned))
	}
	results := make([]ops.Handle, len(t.returned))
	for i, returned := range t.returned {
		if returned {
			results[i], outputs = outputs[0], outputs[1:]
		}
	}
	return results
}
