// Package operator defines ONNX's operators over arrays: a file for each family, and in it one record for each operator.
package operator

import (
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/tensor"
)

// The opsets of ONNX's own domain that the records cover.
const (
	OldestOpset = 6
	NewestOpset = 27
)

// An Array is an input or an output.
type Array = array.Array

// An Operator is the record of one, for all opsets.
type Operator struct {
	Name string
	// Inputs names them, with spaces between. A "?" ends one that may be left out, and "..." the last if it repeats. A "#"
	// begins one whose elements are read, as those of a shape are; a "=" a setting, which is no parameter even if it is a
	// float; and a "~" one that lends only its type and shape.
	Inputs string
	// Outputs is the most that a node can have, or 0 for one.
	Outputs int
	// Attributes names those that Compute understands, with spaces between. A node that has another is refused.
	Attributes string
	// Note tells users what is particular to it.
	Note string
	// Compute gets a zero Array for each input that is left out. It need not give the outputs that are not wanted.
	Compute func(n *Node, in []Array) []Array
}

// Any is the count of outputs of an operator that can have any.
const Any = math.MaxInt

// A Role says what an operator does with an input.
type Role byte

// The roles.
const (
	Computed Role = 0
	Read     Role = '#'
	Setting  Role = '='
	Measured Role = '~'
)

// Role returns that of an input.
func (o *Operator) Role(input int) Role {
	names := strings.Fields(o.Inputs)
	if input < len(names) && strings.ContainsAny(names[input][:1], "#=~") {
		return Role(names[input][0])
	}
	return Computed
}

// Check returns why a node cannot have such inputs, of which each is given or left out, or so many outputs.
func (o *Operator) Check(given []bool, outputs int) error {
	names := strings.Fields(o.Inputs)
	for i := range max(len(names), len(given)) {
		if i >= len(names) && !strings.HasSuffix(o.Inputs, "...") {
			return invalid.Argument("it has %d inputs, and can have at most %d", len(given), len(names))
		}
		name := names[min(i, len(names)-1)]
		if !strings.Contains(name, "?") && (i >= len(given) || !given[i]) {
			return invalid.Argument("it lacks its input %s", strings.Trim(name, "#=~."))
		}
	}
	if outputs > max(o.Outputs, 1) {
		return invalid.Argument("it has %d outputs, and can have at most %d", outputs, max(o.Outputs, 1))
	}
	return nil
}

// Understands reports whether Compute heeds an attribute.
func (o *Operator) Understands(attribute string) bool {
	return slices.Contains(strings.Fields(o.Attributes), attribute)
}

// Run calls Compute with all its inputs.
func (o *Operator) Run(n *Node, given []Array) []Array {
	in := make([]Array, max(len(given), len(strings.Fields(o.Inputs))))
	copy(in, given)
	return o.Compute(n, in)
}

// All returns the records of ONNX's operators, by family.
var All = sync.OnceValue(func() []Family {
	return []Family{
		{"Arithmetic and logic", arithmeticOperators()}, {"Functions", functionOperators()}, {"Activations", activationOperators()},
		{"Constants and random values", sourceOperators()}, {"Shapes", shapeOperators()}, {"Indexing", indexOperators()},
		{"Reductions and orders", reductionOperators()}, {"Products", productOperators()},
		{"Convolutions", convolutionOperators()}, {"Pooling", poolOperators()}, {"Resizing", resizeOperators()},
		{"Norms and dropout", normOperators()}, {"Recurrent layers", recurrentOperators()}, {"Attention", attentionOperators()},
		{"Losses", lossOperators()},
	}
})

// A Family is some related operators.
type Family struct {
	Name      string
	Operators []*Operator
}

var byName = sync.OnceValue(func() map[string]*Operator {
	records := map[string]*Operator{}
	for _, family := range All() {
		for _, o := range family.Operators {
			records[o.Name] = o
		}
	}
	return records
})

// Lookup returns the record of one of ONNX's operators, or nil.
func Lookup(name string) *Operator { return byName()[name] }

type compute = func(n *Node, in []Array) []Array

// one adapts a function with a single output.
func one(f func(n *Node, in []Array) Array) compute {
	return func(n *Node, in []Array) []Array { return []Array{f(n, in)} }
}

// widened computes in float32 what is given in a half type, so that only the outputs are rounded.
func widened(f compute) compute {
	return func(n *Node, in []Array) []Array {
		narrow := in[0].DType()
		if !catalog.IsHalf(narrow) {
			return f(n, in)
		}
		return recast(f(n, recast(in, narrow, tensor.Float32)), tensor.Float32, narrow)
	}
}

func recast(arrays []Array, from, to tensor.DType) []Array {
	for i, a := range arrays {
		if !a.IsZero() && a.DType() == from {
			arrays[i] = a.Cast(to)
		}
	}
	return arrays
}

// require fails the node unless the condition holds.
func require(holds bool, format string, args ...any) { array.Require(holds, format, args...) }

// maxTable bounds the tables of positions and weights that operators make on the host.
const maxTable = 1 << 26

// checkTable fails unless a table of the given lengths is within the limit.
func checkTable(lengths ...int) {
	size, err := tensor.Shape(lengths).Bytes(tensor.Uint8)
	require(err == nil && size <= maxTable, "it needs a table of %v positions, and can have %d", lengths, maxTable)
}
