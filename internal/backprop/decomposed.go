package backprop

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// backThroughDecomposition differentiates an op that has no rule. It computes the op again from simpler ones, and
// walks back along those.
func (p *pass) backThroughDecomposition(call *Call) error {
	s := on(p.scope, call.Results[0])
	d, err := decompositionOf(s, call)
	if err != nil {
		return err
	}
	if p.depth == maxDepth {
		return errNoRule(call, ", and its decomposition leads back to it")
	}
	p.depth++
	defer func() { p.depth-- }()

	values := slices.Clone(call.Operands)
	for i, wanted := range call.Wanted {
		if !wanted && values[i].DType().IsFloat() {
			values[i] = ops.StopGradient(s, values[i])
		}
	}
	var records []*Call
	for _, n := range d.nodes {
		record := &Call{Name: n.Op.Name, Attrs: n.Op.Attrs, Line: call.Line}
		for _, v := range n.Operands {
			record.Operands = append(record.Operands, values[v])
		}
		record.Results = ops.ApplyN(s, len(n.Op.Results), record.Name, record.Attrs, record.Operands...)
		values, records = append(values, record.Results...), append(records, record)
	}
	if err := s.Err(); err != nil {
		return err
	}
	path := p.followAll(records)
	for i, v := range d.results {
		if !values[v].Type().Fits(call.Results[i].Type()) {
			return errNoRule(call, ", and its decomposition gives other shapes on all replicas together than on each")
		}
		if p.sums[values[v]] != nil {
			p.contribute(values[v], call.Gradients[i])
		}
	}
	return p.backAlong(path)
}

// maxDepth ends decompositions that lead back to their own op.
const maxDepth = 16

// A decomposition lists the simpler ops that make up one. Its values are numbered as in a graph, with the op's operands first.
type decomposition struct {
	nodes   []customdevice.Node
	results []customdevice.Value
}

// decompositionOf decomposes a call. A decomposition sees one replica and may use its shapes as numbers, so with uneven
// shards it will do only if every replica gets the same ops.
func decompositionOf(s *ops.Scope, call *Call) (decomposition, error) {
	first, err := decompositionOn(s.Context(), call, 0)
	if err != nil || !slices.ContainsFunc(slices.Concat(call.Operands, call.Results), isRagged) {
		return first, err
	}
	for replica := 1; replica < customdevice.Replicas(s.Device()); replica++ {
		other, err := decompositionOn(s.Context(), call, replica)
		if err != nil {
			return first, err
		}
		if !slices.Equal(first.results, other.results) || !slices.EqualFunc(first.nodes, other.nodes, sameNode) {
			return first, errNoRule(call, ", and its decomposition differs between replicas whose shapes do")
		}
	}
	return first, nil
}

func isRagged(h ops.Handle) bool { return h.Type().Ragged() }

func sameNode(a, b customdevice.Node) bool {
	return a.Op.Name == b.Op.Name && a.Op.Attrs.Equal(b.Op.Attrs) && slices.Equal(a.Operands, b.Operands)
}

// decompositionOn has fallback decompose a call for a device that only takes notes.
func decompositionOn(ctx context.Context, call *Call, replica int) (decomposition, error) {
	r := &recorder{}
	op := customdevice.Op{Name: call.Name, Attrs: call.Attrs}
	var operands []customdevice.Buffer
	for _, h := range call.Operands {
		operands = append(operands, r.newSymbol(h.Type().Part(replica, replica+1)))
	}
	for _, h := range call.Results {
		op.Results = append(op.Results, h.Type().Part(replica, replica+1))
	}
	whole, _ := customdevice.NewFallback(r) // which is ours
	results, err := whole.Execute(ctx, customdevice.Site{Replicas: 1, Line: call.Line}, op, operands)
	for _, b := range results {
		r.results = append(r.results, b.(symbol).number)
	}
	return r.decomposition, err
}

// A recorder is a device that declines its first op, and writes down the others.
type recorder struct {
	customdevice.Base
	decomposition
	declined bool
	symbols  customdevice.Value
}

// A symbol is a recorder's buffer.
type symbol struct {
	typ    customdevice.Type
	number customdevice.Value
}

func (s symbol) Type() customdevice.Type { return s.typ }

func (r *recorder) newSymbol(t customdevice.Type) symbol {
	r.symbols++
	return symbol{t, r.symbols - 1}
}

func (*recorder) Name() customdevice.Name { return customdevice.Name{} }

func (r *recorder) Execute(_ context.Context, _ customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) (results []customdevice.Buffer, _ error) {
	if !r.declined {
		r.declined = true
		return nil, customdevice.ErrDeclined
	}
	n := customdevice.Node{Op: op}
	for _, b := range operands {
		n.Operands = append(n.Operands, b.(symbol).number)
	}
	r.nodes = append(r.nodes, n)
	for _, t := range op.Results {
		results = append(results, r.newSymbol(t))
	}
	return results, nil
}

var errOnlyNotes = tensor.Errorf(tensor.Internal, "a decomposition that is being differentiated has no elements")

func (*recorder) Upload(context.Context, customdevice.Site, *tensor.Tensor) (customdevice.Buffer, error) {
	return nil, errOnlyNotes
}

func (*recorder) Download(context.Context, customdevice.Site, customdevice.Buffer) (*tensor.Tensor, error) {
	return nil, errOnlyNotes
}
