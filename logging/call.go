package logging

import (
	"context"
	"errors"
	"sync"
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
		inner, clock = nodeclock.With(ctx, call.Op.Graph(), len(signatures))
	}
	results, err := d.forward(inner, call, next)
	if errors.Is(err, customdevice.ErrDeclined) {
		return nil, err // its ops will come one by one
	}
	whole.duration, whole.err = time.Since(d.origin)-whole.start, err

	scratch := noteLists.Get().(*[]note)
	notes, n := (*scratch)[:0], whole
	n.duration, n.err = 0, nil
	origin := clock.Start.Sub(d.origin)
	for _, lap := range clock.Laps {
		n.signature, n.start = &signatures[lap.Node], n.start+n.duration
		n.duration = origin + lap.End - n.start
		notes = append(notes, n)
	}
	if len(notes) > 0 {
		notes[len(notes)-1].err = err
	} else {
		for i := 0; err == nil && i < len(signatures); i++ {
			n.signature = &signatures[i]
			notes = append(notes, n)
		}
		notes = append(notes, whole)
	}
	reportErr := d.report(ctx, notes...)
	clear(notes)
	*scratch = notes
	noteLists.Put(scratch)
	return undoIf(ctx, reportErr, call, next, results, err)
}

var noteLists = sync.Pool{New: func() any { return new([]note) }}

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
