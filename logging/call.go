package logging

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/lockstep/lockstep/customdevice"
)

// A graphSignatures holds the signatures of the nodes of the graph that was called last.
type graphSignatures struct {
	graph *customdevice.Graph
	nodes []signature
}

// A clock lists the nodes of one call on one replica, in the order in which they finished.
type clock struct {
	graph *customdevice.Graph
	outer customdevice.NodeTimer // nil unless another wrapper is timing the call too
	start time.Time
	laps  []lap
}

// A lap is a node, and when it finished. It began when the one before it had.
type lap struct {
	node int
	end  time.Duration // from the clock's start
}

// Ran gives all of the time to the first of the nodes.
func (c *clock) Ran(g *customdevice.Graph, nodes ...int) {
	if c.outer != nil {
		c.outer.Ran(g, nodes...)
	}
	if g != c.graph { // a device in between has rewritten it
		return
	}
	end := time.Since(c.start)
	for _, node := range nodes {
		c.laps = append(c.laps, lap{node, end})
	}
}

// interceptCall leaves a call whole, so that it runs as fast as ever, and records the ops inside it. A device that
// says when they ran needs no entry for the call itself.
func (d *Device) interceptCall(ctx context.Context, call *customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
	whole, signatures := d.noteOf(call), d.signaturesOf(call)
	clock, timed := &clock{graph: call.Op.Graph(), outer: call.Site.Timer, start: time.Now()}, *call
	if d.timed {
		clock.laps = make([]lap, 0, len(signatures))
		timed.Site.Timer = clock
	}
	results, err := d.forward(ctx, &timed, next)
	if errors.Is(err, customdevice.ErrDeclined) {
		return nil, err // its ops will come one by one
	}
	whole.duration, whole.err = time.Since(d.origin)-whole.start, err

	scratch := noteLists.Get().(*[]note)
	notes, n := (*scratch)[:0], whole
	n.duration, n.err = 0, nil
	origin := clock.start.Sub(d.origin)
	for _, lap := range clock.laps {
		n.signature, n.start = &signatures[lap.node], n.start+n.duration
		n.duration, n.ran = origin+lap.end-n.start, true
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
