package onnx

import (
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/onnx/internal/graph"
	"github.com/lockstep/lockstep/onnx/internal/operator"
	"github.com/lockstep/lockstep/ops"
)

// An Operator is an ONNX operator that you implement, for a model that needs more than the built-in ones.
type Operator struct {
	// Domain and Name are the domain and op_type of its nodes. ONNX's own domain is "". The operator replaces any built-in one,
	// or any function of the model, that has the same domain and name.
	Domain, Name string
	// PerExample promises that the operator treats the rows of its first input independently, and that its outputs have a row
	// for each. Sharded inputs then stay sharded. Otherwise each replica is given the whole batch.
	PerExample bool
	// Compute returns the node's outputs. An input that the node leaves out is the zero Handle. It is called as the body of
	// a traced function is, and reports a failure through ops.Scope.Fail.
	Compute func(s *ops.Scope, node Node, inputs []ops.Handle) []ops.Handle
}

// A Node is one use of an [Operator].
type Node struct {
	// Attributes must not be changed. Each is an int, a float64 or a string, a slice of one of those, or a *tensor.Tensor.
	Attributes map[string]any
	// Outputs is the number of handles that Compute must return.
	Outputs int
}

// WithOperator lets the model use an operator of your own. Pass the option once for each.
func WithOperator(o Operator) Option {
	return func(s *settings) {
		if o.Compute == nil {
			s.refusal = invalid.Argument("the operator %q has no Compute function; give it one", o.Name)
		}
		if s.Registered == nil {
			s.Registered = map[graph.Key]*operator.Operator{}
		}
		s.Registered[graph.KeyOf(o.Domain, o.Name)] = &operator.Operator{Name: o.Name, Compute: o.compute}
	}
}

func (o Operator) compute(n *operator.Node, in []array.Array) []array.Array {
	// Apply needs an operand, which a node need not have.
	operands, letters, places := []array.Array{n.Known(false).OnDevice()}, []string{""}, []int{-1}
	rows := ""
	for i, a := range in {
		if a.IsZero() {
			continue
		}
		letter := ""
		if o.PerExample && a.Rank() > 0 && (i == 0 || a.HasExamples() && rows != "") {
			letter, rows = "n", "n"
		}
		operands, letters, places = append(operands, a), append(letters, letter), append(places, i)
	}
	signature := strings.Join(letters, ",") + "->" + strings.Repeat(rows+",", len(n.Wanted))
	return array.Apply(signature, func(s *ops.Scope, given []ops.Handle) []ops.Handle {
		inputs := make([]ops.Handle, len(in))
		for i, place := range places[1:] {
			inputs[place] = given[1+i]
		}
		outputs := o.Compute(s, Node{n.Attributes, len(n.Wanted)}, inputs)
		array.Check(s.Err())
		array.Require(len(outputs) == len(n.Wanted), "the operator gave %d outputs, and the node has %d", len(outputs), len(n.Wanted))
		for _, h := range outputs {
			array.Check(h.Err())
			fits := h.Type().Kind == customdevice.Mirrored
			if rows != "" {
				fits = array.SameRows(h, inputs[0])
			}
			array.Require(fits, "the operator gave %v; with PerExample an output has the rows of the first input, and otherwise it is mirrored", h.Type())
		}
		return outputs
	}, operands...)
}
