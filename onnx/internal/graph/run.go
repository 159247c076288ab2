package graph

import (
	"fmt"

	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/onnx/internal/operator"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// A Call is what one run is given.
type Call struct {
	Inputs []ops.Handle
	// Known has the elements of some of the Deciding inputs, by their places.
	Known map[int]*tensor.Tensor
	// FreeBatch has the model see the true number of examples, even if it declares another.
	FreeBatch bool
}

// A run holds the values so far.
type run struct {
	*array.Env
	scope  *ops.Scope
	values map[*edge]array.Array
}

// Run issues the model's ops. If it fails, so does the step, and it returns nil.
func (g *Graph) Run(s *ops.Scope, call Call) (outputs []ops.Handle) {
	r := &run{Env: array.NewEnv(s.Context(), runRoom), scope: s, values: map[*edge]array.Array{}}
	defer r.Close()
	for i, e := range g.inputs {
		r.attempt("Call", fmt.Sprintf("input %.200q", e.name), func() { r.values[e] = r.input(g.Inputs[i], call, i) })
	}
	r.block(&g.block)
	for i, e := range g.outputs {
		r.attempt("Call", fmt.Sprintf("output %.200q", g.Outputs[i].GetName()), func() { outputs = append(outputs, r.value(e).Output()) })
	}
	if s.Err() != nil {
		return nil
	}
	return outputs
}

// attempt calls f unless the step has failed, and has errors name the part of the model.
func (r *run) attempt(op, part string, f func()) {
	if r.scope.Err() != nil {
		return
	}
	r.Scope = (*ops.Scope)((*step.Scope)(r.scope).Within(part))
	if err := r.Try(f); err != nil {
		r.Scope.Fail(op, err)
	}
}

func (r *run) input(info *pb.ValueInfo, call Call, i int) array.Array {
	h := call.Inputs[i]
	shape, err := h.Shape()
	array.Check(err)
	declared := file.Describe(info)
	array.Require(declared.Takes(h.DType(), shape), "it is %v, but the model takes %v", h.Type(), declared)
	fixed := declared.Batch()
	if call.FreeBatch {
		fixed = -1
	}
	if call.Known[i] != nil && (fixed < 0 || fixed == shape[0]) {
		return r.Known(call.Known[i])
	}
	return r.Input(h, fixed)
}

func (r *run) value(e *edge) array.Array {
	switch {
	case e.variable != nil: // read anew, since a batch norm may have assigned it
		h := e.variable.Read(r.Scope)
		array.Check(h.Err())
		return e.constant.In(r.Env).StoredIn(h)
	case e.isConstant():
		return e.constant.In(r.Env)
	}
	return r.values[e]
}

func (r *run) block(b *block) {
	for _, n := range b.nodes {
		var outputs []array.Array
		next := n.spelled
		r.attempt(n.op, n.label, func() {
			if n.branches == nil {
				outputs = n.apply(r.Env, r.value)
			} else if next = n.branches[1]; r.value(n.inputs[0]).Int() != 0 {
				next = n.branches[0]
			}
		})
		if outputs == nil && next != nil {
			r.block(next)
			r.attempt(n.op, n.label, func() { outputs = converted(next.outputs, r.value) })
		}
		for i := range min(len(outputs), len(n.outputs)) {
			r.values[n.outputs[i]] = outputs[i]
		}
	}
}

// apply returns the node's outputs, or nil if it is a fused one that declines.
func (n *node) apply(env *array.Env, value func(*edge) array.Array) []array.Array {
	call := &operator.Node{Env: env, Attributes: n.attributes, Opset: n.opset, Wanted: converted(n.outputs, isUsed)}
	inputs := make([]array.Array, len(n.inputs))
	call.Variables, call.Given = make([]*variable.Variable, len(inputs)), make([]bool, len(inputs))
	for i, e := range n.inputs {
		if e != nil {
			inputs[i], call.Variables[i], call.Given[i] = value(e), e.variable, e.variable == nil && !e.isConstant()
		}
	}
	outputs := n.operator.Run(call, inputs)
	if outputs == nil && n.spelled != nil {
		return nil
	}
	for i, wanted := range call.Wanted {
		array.Require(!wanted || i < len(outputs), "it does not give an output %d with these settings", i)
	}
	return outputs
}
