package worker

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/tensor"
)

// checkedOp returns an op whose kernel, given those operands, reads nothing else and fills all of its results. Memory
// that a kernel left unfilled could show another client's values.
func (l *lane) checkedOp(site *customdevice.Site, request *protocol.Execute, operands []customdevice.Buffer, results []customdevice.Type) (op customdevice.Op, err error) {
	defer guard.Recover(&err)
	op = customdevice.Op{Name: request.GetOp(), Results: results}
	in := make([]customdevice.Type, len(operands))
	for i, b := range operands {
		in[i] = b.Type()
	}
	def, err := customdevice.LookupOp(op.Name)
	if err != nil {
		return op, err
	}
	var want []customdevice.Type
	switch {
	case def.Foreign || catalog.Of(op.Name).ForeignResults:
		err = invalid.Argument("a worker does not move values between devices")
	case op.Name == customdevice.OpCall:
		op.Attrs, want, err = l.checkedCall(site, request.Attrs["graph"].GetGraph(), in)
	default:
		op.Attrs, err = wire.DecodeAttrs(request.Attrs, wire.DecodeTensor)
		if err == nil {
			want, err = ownResults(def, op, site, in)
		}
	}
	if err == nil && !slices.EqualFunc(results, want, customdevice.Type.Fits) {
		err = invalid.Argument("the results are said to be %v, but are %v", results, want)
	}
	return op, err
}

func (l *lane) checkedCall(site *customdevice.Site, call *protocol.Call, in []customdevice.Type) (_ customdevice.Attrs, results []customdevice.Type, _ error) {
	s := l.session
	d := s.graphs[call.GetGraph()]
	whole := l.pinned.graphs[d]
	switch {
	case d != nil && d.err != nil:
		return nil, nil, d.err
	case whole == nil:
		return nil, nil, invalid.Argument("the client has no graph %d here", call.GetGraph())
	case whole.Replicas() != site.Replicas || int(call.Replica) != site.Replica:
		return nil, nil, invalid.Argument("the call is for replica %d of %d, and its lane for %d of %d", call.Replica, whole.Replicas(), site.Replica, site.Replicas)
	}
	op := whole.callOn(site.Replica)
	g := op.Graph()
	if !slices.EqualFunc(in, g.Inputs(), customdevice.Type.Fits) {
		return nil, nil, invalid.Argument("the graph takes %v, not %v", g.Inputs(), in)
	}
	for _, n := range g.Nodes() {
		if i := slices.IndexFunc(n.Op.Results, func(t customdevice.Type) bool { return int64(wire.SizeOf(t)) > s.worker.memory.limit }); i >= 0 {
			return nil, nil, tensor.Errorf(tensor.ResourceExhausted, "the graph has a value of %v, and the worker's limit is %d bytes", n.Op.Results[i], s.worker.memory.limit)
		}
	}
	for _, v := range g.Outputs() {
		results = append(results, g.Type(v))
	}
	return op.Attrs, results, nil
}

// ownResults gives the types of one replica's results. Some ops need every replica's shapes for that, which a worker
// does not have, so it takes the client's word where the kernel itself checks that it has filled its results.
func ownResults(def *customdevice.OpDef, op customdevice.Op, site *customdevice.Site, in []customdevice.Type) ([]customdevice.Type, error) {
	if def.Types == nil {
		return def.Infer(op.Attrs, in, 1)
	}
	for i, t := range in {
		in[i] = customdevice.PerDeviceType(t.DType, []tensor.Shape{t.Shape()})
	}
	if restate := catalog.Of(op.Name).Alone; restate != nil {
		attrs, alike, err := restate(ir.Attrs(op.Attrs), ir.Site{Replica: site.Replica, Replicas: site.Replicas})
		if err != nil {
			return nil, err
		}
		all, err := def.Infer(customdevice.Attrs(attrs), in, alike.Replicas)
		return customdevice.Op{Results: all}.Part(alike.Replica, alike.Replica+1).Results, err
	}
	if def.Collective && def.Operands == 1 && (len(in) != 1 || len(op.Results) != 1) {
		return nil, invalid.Argument("the op has one operand and one result")
	}
	return op.Results, nil
}
