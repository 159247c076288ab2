package testutil

import "fmt"

// A Definition names the collective that [CheckCollective] expects an algorithm to compute. Each means the same as the
// function of that name in package collective. Reductions are sums, and parts are as even as possible, larger ones
// first.
type Definition int

// The definitions, each with the result that a member must return. Every member's input has the same length.
const (
	AllReduce     Definition = iota + 1 // the sum of all inputs
	Reduce                              // the same on the root; the others' results are ignored
	ReduceScatter                       // the member's part of that sum
	Broadcast                           // the root's input
	AllGather                           // all inputs, in order of rank
	Gather                              // the same on the root; the others' results are ignored
	Scatter                             // the member's part of the root's input
	AllToAll                            // the member's part of every input, in order of rank
)

// definitions shares no code with package collective, which would agree with a bug in it.
var definitions = [...]struct {
	name     string
	sums     bool // the inputs are added, and not joined
	fromRoot bool // only the root's input counts
	toRoot   bool // only the root's result counts
	divides  bool // a member gets only its part of each input
}{
	AllReduce:     {name: "all-reduce", sums: true},
	Reduce:        {name: "reduce", sums: true, toRoot: true},
	ReduceScatter: {name: "reduce-scatter", sums: true, divides: true},
	Broadcast:     {name: "broadcast", fromRoot: true},
	AllGather:     {name: "all-gather"},
	Gather:        {name: "gather", toRoot: true},
	Scatter:       {name: "scatter", fromRoot: true, divides: true},
	AllToAll:      {name: "all-to-all", divides: true},
}

// String returns a name such as "all-reduce".
func (d Definition) String() string {
	if !d.valid() {
		return fmt.Sprintf("Definition(%d)", int(d))
	}
	return definitions[d].name
}

func (d Definition) valid() bool { return d >= AllReduce && d <= AllToAll }

func (d Definition) rooted() bool { return definitions[d].fromRoot || definitions[d].toRoot }

// A collectiveCase is one call of a collective by a group.
type collectiveCase struct {
	definition         Definition
	size, length, root int
}

// An inputElement is one element of one member's input.
type inputElement struct{ member, index int }

func (e inputElement) String() string {
	return fmt.Sprintf("element %d of member %d's input", e.index, e.member)
}

// hasResult reports whether a member's result counts.
func (c collectiveCase) hasResult(rank int) bool {
	return !definitions[c.definition].toRoot || rank == c.root
}

// part returns the range of each input that a member gets.
func (c collectiveCase) part(rank int) (start, length int) {
	if !definitions[c.definition].divides {
		return 0, c.length
	}
	length, larger := c.length/c.size, c.length%c.size
	if rank < larger {
		return rank * (length + 1), length + 1
	}
	return rank*length + larger, length
}

func (c collectiveCase) resultLength(rank int) int {
	_, length := c.part(rank)
	if d := definitions[c.definition]; d.sums || d.fromRoot {
		return length
	}
	return length * c.size
}

// terms appends the input elements whose sum is an element of a member's result.
func (c collectiveCase) terms(terms []inputElement, rank, element int) []inputElement {
	start, length := c.part(rank)
	switch d := definitions[c.definition]; {
	case d.sums:
		for member := range c.size {
			terms = append(terms, inputElement{member, start + element})
		}
		return terms
	case d.fromRoot:
		return append(terms, inputElement{c.root, start + element})
	default:
		return append(terms, inputElement{element / length, start + element%length})
	}
}
