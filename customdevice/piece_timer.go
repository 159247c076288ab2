package customdevice

import "sync/atomic"

// A pieceTimer tells the timer of a graph's call about the nodes of one piece, by their numbers in the graph.
type pieceTimer struct {
	outer NodeTimer
	graph *Graph
	piece *piece

	told     atomic.Bool // the device has told of some node
	replaced atomic.Bool // it had not when it returned, so finish has told of all
}

// Ran implements [NodeTimer].
func (t *pieceTimer) Ran(g *Graph, nodes ...int) {
	if g != t.piece.call.Graph() { // a device beneath has rewritten it
		t.outer.Ran(g, nodes...)
		return
	}
	t.told.Store(true)
	if t.replaced.Load() {
		return
	}
	renumbered := make([]int, len(nodes))
	for i, node := range nodes {
		renumbered[i] = t.piece.start + node
	}
	t.outer.Ran(t.graph, renumbered...)
}

// finish tells of the piece as one if the device has ignored the timer, which would otherwise know only the collectives.
func (t *pieceTimer) finish() {
	if t.told.Load() {
		return
	}
	t.replaced.Store(true)
	var nodes []int
	for node := t.piece.start; node < t.piece.stop; node++ {
		nodes = append(nodes, node)
	}
	t.outer.Ran(t.graph, nodes...)
}
