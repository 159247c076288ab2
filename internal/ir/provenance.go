package ir

// A Provenance says which graph another is a part of. Within a parallel device each component gets a part, which has
// only its own shapes. It is embedded in a graph, to whose methods it adds none.
type Provenance[Graph any] struct {
	whole *Graph // nil unless the graph is a part
	first int    // of whole's replicas
}

func (p Provenance[Graph]) embedded() Provenance[Graph] { return p }

// PartOf returns the provenance of the part of a whole graph that begins at a replica.
func PartOf[Graph any](whole *Graph, first int) Provenance[Graph] {
	return Provenance[Graph]{whole, first}
}

// WholeOf returns the graph of all replicas, and the first of them that g is for.
func WholeOf[Graph any, P interface {
	*Graph
	embedded() Provenance[Graph]
}](g P) (whole *Graph, first int) {
	if p := g.embedded(); p.whole != nil {
		return p.whole, p.first
	}
	return g, 0
}
