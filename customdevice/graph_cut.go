package customdevice

import (
	"slices"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/ir"
)

// A piece is a longest run of a graph's nodes without a collective, as a graph of its own. It never changes.
type piece struct {
	call            Op
	start, stop     int     // its nodes, among the graph's
	inputs, outputs []Value // as the graph numbers them
}

// pieces returns those of a graph that has collectives, in order. They are the same each time.
func (g *Graph) pieces() []piece {
	if !g.HasCollective() {
		return nil
	}
	g.cutting.Do(func() { g.cut = g.cutAtCollectives() })
	return g.cut
}

func (g *Graph) cutAtCollectives() (pieces []piece) {
	// The pieces of a part are parts of the whole's pieces, since a remote worker takes only whole graphs.
	if whole, first := ir.WholeOf(g); whole != g {
		pieces = slices.Clone(whole.pieces())
		for i := range pieces {
			pieces[i].call = pieces[i].call.Part(first, first+g.replicas)
		}
		return pieces
	}
	start := 0
	for stop := range len(g.nodes) + 1 {
		if stop < len(g.nodes) && !isCollective(g.nodes[stop].Op.Name) {
			continue
		}
		if start < stop {
			pieces = append(pieces, g.pieceOf(start, stop))
		}
		start = stop + 1
	}
	return pieces
}

// pieceOf takes what the nodes use from before them as its inputs, and what is used after them as its outputs.
func (g *Graph) pieceOf(start, stop int) piece {
	p := piece{start: start, stop: stop}
	nodes := g.nodes[start:stop]
	var made []Value
	for _, n := range nodes {
		made = append(made, n.Results...)
	}
	sub := &Graph{name: g.name, replicas: g.replicas}
	numbers := map[int]int{} // the piece's, by the graph's
	define := func(v Value) {
		numbers[int(v)] = len(sub.types)
		sub.types = append(sub.types, g.types[v])
		sub.lastUse = append(sub.lastUse, min(g.lastUse[v], stop)-start)
	}
	for _, n := range nodes {
		for _, v := range n.Operands {
			_, known := numbers[int(v)]
			if !known && (len(made) == 0 || v < made[0]) {
				define(v)
				p.inputs = append(p.inputs, v)
			}
		}
	}
	sub.inputs = len(p.inputs)
	for _, v := range made {
		define(v)
		if g.lastUse[v] >= stop {
			p.outputs = append(p.outputs, v)
			p.call.Results = append(p.call.Results, g.types[v])
		}
	}
	renumber := func(v Value) Value { return Value(numbers[int(v)]) }
	for _, n := range nodes {
		n.Operands = convert(n.Operands, renumber)
		n.Results = convert(n.Results, renumber)
		sub.nodes = append(sub.nodes, n)
		def, _ := LookupOp(n.Op.Name) // NewGraph has found it
		sub.waits |= waitsOf(def)
	}
	sub.outputs = convert(p.outputs, renumber)
	p.call.Name = OpCall
	p.call.Attrs = Attrs{"graph": sub}
	return p
}

func waitsOf(def *OpDef) ir.Waits {
	return catalog.Of(def.Name).Waits(def.Collective, def.Pure || def.JointlyPure)
}
