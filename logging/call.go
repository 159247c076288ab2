package logging

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/nodeclock"
)

// A graphSignatures holds the signatures of the nodes of the graph that was called last.
type graphSignatures struct {
	graph *customdevice.Graph
	nodes []signature
}

// interceptCall leaves a call whole, so that it runs as fast as ever, and records the ops inside it. A device that
// says when they ran needs no entry for the call itself.
func (d *Device) interceptCall(ctx context.Context, call *customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
	whole, signatures := d.noteOf(call), d.signaturesOf(call)
	clock, inner := &nodeclock.Clock{}, ctx
	if !d.queued {
		inner, clock = nodeclock.With(ctx, len(signatures))
	}
	results, err := d.forward(inner, call, next)
	if errors.Is(err, customdevice.ErrDeclined) {
		return nil, err // its ops will come one by one
	}
	whole.duration, whole.err = time.Since(d.origin)-whole.start, err

	var reportErr error
	n, start := whole, clock.Start.Sub(d.origin)
	for i, lap := range clock.Laps {
		n.signature, n.err = &signatures[lap.Node], nil
		if i > 0 {
			n.start += n.duration
		}
		if n.duration = start + lap.End - n.start; i == len(clock.Laps)-1 {
			n.err = err
		}
		reportErr = cmp.Or(reportErr, d.report(ctx, &n))
	}
	if len(clock.Laps) == 0 {
		for i := 0; err == nil && i < len(signatures); i++ {
			n.signature, n.duration = &signatures[i], 0
			reportErr = cmp.Or(reportErr, d.report(ctx, &n))
		}
		reportErr = cmp.Or(reportErr, d.report(ctx, &whole))
	}
	return undoIf(ctx, reportErr, call, next, results, err)
}

func (d *Device) signaturesOf(call *customdevice.Call) []signature {
	g := call.Op.Graph()
	if last := d.lastGraph.Load(); last != nil && last.graph == g {
		return last.nodes
	}
	nodes, replicas := make([]signature, len(g.Nodes())), customdevice.Replicas(d)
	for i, n := range g.Nodes() {
		s := signature{kind: Op, name: n.Op.Name, line: n.Line, attrs: n.Op.Attrs, results: n.Op.Results}
		for _, v := range n.Operands {
			s.operands = append(s.operands, g.Type(v))
		}
		for _, t := range n.Op.Results {
			s.bytes += int64(t.Len(replicas) * t.DType.Size())
		}
		nodes[i] = s
	}
	d.lastGraph.Store(&graphSignatures{g, nodes})
	return nodes
}
