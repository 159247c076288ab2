package ir

// Waits is the set of ways in which the ops of a graph may wait for other replicas. It is embedded in a graph, to whose
// methods it adds none.
type Waits uint8

const (
	// InCollective is a wait for the same op on the other replicas.
	InCollective Waits = 1 << iota
	// ForAnything is that of a registered op that is not pure. It may even be for another replica's later op.
	ForAnything
)

func (w Waits) waiting() Waits { return w }

// MayWait reports whether a graph has an op that may wait in the given way.
func MayWait(graph interface{ waiting() Waits }, way Waits) bool { return graph.waiting()&way != 0 }
