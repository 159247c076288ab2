package operator

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// A Node is one use of an operator, in one run.
type Node struct {
	*array.Env
	Attributes
	Opset  int
	Wanted []bool // for each output, whether anything uses it
	// Variables has, for each input, the variable that it is, or nil.
	Variables []*variable.Variable
	// Given says, for each input, whether it comes from the inputs of the model.
	Given []bool
}

// Wants reports whether anything uses an output.
func (n *Node) Wants(output int) bool { return output < len(n.Wanted) && n.Wanted[output] }

// trains reports whether a node that was exported in training mode is to work so now.
func (n *Node) trains() bool {
	mode := n.Scope.Mode()
	if mode != ops.Training && mode != ops.Inference {
		array.Check(tensor.Errorf(tensor.FailedPrecondition, "it works differently in training and in inference; call the model with s.In(ops.Training) or s.In(ops.Inference)"))
	}
	return mode == ops.Training
}

// Attributes are those of a node. Each is an int, a float64 or a string, a slice of one of those, or a tensor.
type Attributes map[string]any

func attribute[T any](a Attributes, name string, otherwise T) T {
	if a[name] == nil {
		return otherwise
	}
	value, ok := a[name].(T)
	require(ok, "its attribute %s is of type %T, and must be of type %T", name, a[name], otherwise)
	return value
}

// Has reports whether an attribute is set.
func (a Attributes) Has(name string) bool { return a[name] != nil }

// Int returns an attribute, or its default.
func (a Attributes) Int(name string, otherwise int) int { return attribute(a, name, otherwise) }

// Bool returns whether an attribute is other than 0, or its default.
func (a Attributes) Bool(name string, otherwise bool) bool {
	if !a.Has(name) {
		return otherwise
	}
	return a.Int(name, 0) != 0
}

// Float returns an attribute, or its default as a file would hold it.
func (a Attributes) Float(name string, otherwise float32) float64 {
	return attribute(a, name, float64(otherwise))
}

// Ints returns a copy of an attribute, or nil.
func (a Attributes) Ints(name string) []int { return slices.Clone(attribute[[]int](a, name, nil)) }

// Choice returns an attribute that is one of the given words, of which the first is its default.
func (a Attributes) Choice(name string, words ...string) string {
	word := attribute(a, name, words[0])
	require(slices.Contains(words, word), "its attribute %s is %q, and must be one of %q", name, word, words)
	return word
}

// Positive returns an attribute that must be there, and at least 1.
func (a Attributes) Positive(name string) int {
	value := a.Int(name, 0)
	require(1 <= value && value <= math.MaxInt32, "its attribute %s is missing or %d; it must be from 1 to 2³¹-1", name, value)
	return value
}

// DType returns an attribute that is an element type, or its default.
func (a Attributes) DType(name string, otherwise tensor.DType) tensor.DType {
	dtype, known := file.DType(a.Int(name, int(file.Number(otherwise))))
	require(known, "its attribute %s is missing, or no element type", name)
	return dtype
}

// list returns integers that later opsets take as an input, and earlier ones as an attribute. It is nil if there are neither.
func (n *Node) list(name string, input Array) []int {
	if input.IsZero() {
		return n.Ints(name)
	}
	return input.Ints()
}
