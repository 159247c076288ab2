package operator

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A cell is a kind of recurrent layer.
type cell struct {
	name string
	// gates says which of ONNX's comes at each place of our order, which is PyTorch's.
	gates       []int
	activations []string // by default
	states      int
	// step takes one position, for settings that no op has.
	step func(d *direction, inputs Array, state []Array) []Array
}

var cells = []cell{
	{"RNN", []int{0}, []string{"tanh"}, 1, (*direction).plainStep},
	{"GRU", []int{1, 0, 2}, []string{"sigmoid", "tanh"}, 1, (*direction).gruStep},
	{"LSTM", []int{0, 2, 3, 1}, []string{"sigmoid", "tanh", "tanh"}, 2, (*direction).lstmStep},
}

func recurrentOperators() (operators []*Operator) {
	for _, c := range cells {
		operators = append(operators, c.operator(func(n *Node, in []Array) []Array {
			for i := 1; i <= 3; i++ {
				in[i] = c.reordered(in[i])
			}
			return c.run(n, in)
		}))
	}
	return operators
}

func (c cell) operator(f compute) *Operator {
	o := &Operator{
		Name: c.name, Inputs: "X W R B? sequence_lens? initial_h?", Outputs: 1 + c.states, Compute: widened(f),
		Attributes: "activation_alpha activation_beta activations clip direction hidden_size layout output_sequence",
		Note:       "runs position by position",
	}
	switch c.name {
	case "GRU":
		o.Attributes += " linear_before_reset"
		o.Note = "is one op with PyTorch's settings, and otherwise " + o.Note
	case "LSTM":
		o.Inputs += " initial_c? P?"
		o.Attributes += " input_forget"
		o.Note = "is one op with PyTorch's settings, and otherwise " + o.Note
	}
	return o
}

// Reordering returns the parts of a recurrent operator, or nils for any other: one that brings each of the inputs W, R and B
// into the order of our kernels, which can often be done ahead, and one that takes them so.
func Reordering(name string) (reorder, run *Operator) {
	for _, c := range cells {
		if c.name == name {
			return &Operator{Name: name, Inputs: "gates", Compute: one(func(_ *Node, in []Array) Array { return c.reordered(in[0]) })}, c.operator(c.run)
		}
	}
	return nil, nil
}

// reordered takes weights of shape [directions, gates·hidden, inputs], or the two biases as [directions, 2·gates·hidden].
func (c cell) reordered(x Array) Array {
	if x.IsZero() || len(c.gates) == 1 {
		return x
	}
	if x.Rank() == 2 {
		return x.Cut(1, 2, len(c.gates), -1).Take(2, c.gates).Merge(1, 4)
	}
	return x.Cut(1, len(c.gates), -1).Take(1, c.gates).Merge(1, 3)
}

// A direction is one pass along the sequences.
type direction struct {
	*Node
	cell
	reverse            bool
	weight, stateBias  Array // of the hidden state
	peepholes          Array
	functions          []func(Array) Array
	hasOtherActivation bool
}

func (c cell) run(n *Node, in []Array) []Array {
	x, timeFirst := in[0], !n.Bool("layout", false)
	way := n.Choice("direction", "forward", "reverse", "bidirectional")
	count := 1 + strings.Count(way, "bidirectional")
	require(x.Rank() == 3 && in[1].Rank() == 3 && in[2].Rank() == 3, "X, W and R are %v, %v and %v; each must have 3 axes", x, in[1], in[2])
	hidden := in[2].Dim(2)
	require(n.Int("hidden_size", hidden) == hidden && in[2].Shape().Equal(tensor.Shape{count, len(c.gates) * hidden, hidden}) && in[1].Shape()[:2].Equal(in[2].Shape()[:2]),
		"W and R are %v and %v, which does not fit its direction and hidden_size", in[1], in[2])
	stateAxis := 1 // of the directions
	if timeFirst {
		x, stateAxis = x.MoveAxis(0, 1), 0
	}
	require(x.Dim(1) > 0, "its sequences are empty")
	live := n.Known(true).Expand(x.Dim(0), x.Dim(1))
	if !in[4].IsZero() {
		live = n.Iota(x.Dim(1)).Less(checkedLengths(n, in[4], x.Dim(1)).Reshape(x.Dim(0), 1))
		x = live.Unsqueeze(2).Where(x, x.Scalar(0)) // a NaN in the padding would reach the weights' gradient
	}
	functions, others := c.activationsOf(n, count)
	parts := make([][]Array, 1+c.states)
	for i := range count {
		d := &direction{Node: n, cell: c, reverse: way == "reverse" || i == 1, weight: in[2].At(0, i), hasOtherActivation: others}
		d.functions = functions[i*len(c.activations):]
		biases := x.Scalar(0).Expand(2, len(c.gates)*hidden)
		if !in[3].IsZero() {
			biases = in[3].At(0, i).Reshape(biases.Shape()...)
		}
		bias := biases.At(0, 0)
		if d.stateBias = biases.At(0, 1); c.name != "GRU" { // a product can add one sum for nothing
			bias = bias.Add(d.stateBias)
		}
		if len(in) > 7 && !in[7].IsZero() {
			d.peepholes = in[7].At(0, i).Reshape(3, hidden)
		}
		state := slices.Repeat([]Array{x.Scalar(0).Expand(x.Dim(0), hidden)}, c.states)
		for k, first := range in[5:][:c.states] {
			if !first.IsZero() {
				state[k] = first.At(stateAxis, i).Expand(x.Dim(0), hidden)
			}
		}
		results := d.scan(x.MatMul(in[1].At(0, i).MoveAxis(0, 1)).Add(bias), live, state)
		parts[0] = append(parts[0], results[0].Unsqueeze(2))
		for k := 1; k < len(parts); k++ {
			parts[k] = append(parts[k], results[k].Unsqueeze(stateAxis))
		}
	}
	outputs := []Array{array.Concat(2, parts[0]...)}
	if timeFirst {
		outputs[0] = outputs[0].MoveAxis(0, 2)
	}
	for _, last := range parts[1:] {
		outputs = append(outputs, array.Concat(stateAxis, last...))
	}
	return outputs
}

// checkedLengths returns the lengths as int64s. On the device it checks them by a Gather from 0 to positions. ops.Assert would be
// lost when the model is written anew, since ONNX has no such operator.
func checkedLengths(n *Node, lengths Array, positions int) Array {
	lengths = lengths.Cast(tensor.Int64).Reshape(-1)
	rule := fmt.Sprintf("its sequence_lens, which must be from 0 to %d", positions)
	if lengths.IsKnown() && lengths.Len() > 0 {
		least, most := lengths.Reduce(ops.Min, 0).Int(), lengths.Reduce(ops.Max, 0).Int()
		require(least >= 0 && most <= positions, "%s, are from %d to %d", rule, least, most)
		return lengths
	}
	return array.One("*,n*->n", func(s *ops.Scope, in []ops.Handle) ops.Handle {
		found := ops.Gather((*ops.Scope)((*step.Scope)(s).Within(rule)), in[0], 0, in[1])
		return ops.Minimum(s, found, in[1]) // in a written model, Gather takes -1 for the last
	}, n.Iota(positions+1), lengths)
}

// scan returns the hidden state at each position, and the last states. The inputs are their share of the gates.
func (d *direction) scan(inputs, live Array, state []Array) []Array {
	usual := !d.hasOtherActivation && !d.Has("clip")
	attrs := func() customdevice.Attrs { return customdevice.Attrs{"reverse": d.reverse} }
	switch {
	case usual && d.name == "LSTM" && d.peepholes.IsZero() && !d.Bool("input_forget", false):
		return array.Apply("n,,n,n,n->n,n,n", func(s *ops.Scope, in []ops.Handle) []ops.Handle {
			return ops.ApplyN(s, 6, catalog.Own("LSTM"), attrs(), in...)[:3]
		}, inputs, d.weight, live, state[0], state[1])
	case usual && d.name == "GRU" && d.Bool("linear_before_reset", false):
		return array.Apply("n,,n,n,->n,n", func(s *ops.Scope, in []ops.Handle) []ops.Handle {
			return ops.ApplyN(s, 4, catalog.Own("GRU"), attrs(), in...)[:2]
		}, inputs, d.weight, live, state[0], d.stateBias)
	}
	checkUnrolled(inputs.Dim(1))
	outputs := make([]Array, inputs.Dim(1))
	for position := range outputs {
		if d.reverse {
			position = len(outputs) - 1 - position
		}
		here := live.Range(1, position, position+1)
		next := d.step(d, inputs.At(1, position), state)
		outputs[position] = here.Where(next[0], inputs.Scalar(0)).Unsqueeze(1)
		for k := range state {
			state[k] = here.Where(next[k], state[k])
		}
	}
	return append([]Array{array.Concat(1, outputs...)}, state...)
}

// checkUnrolled bounds the ops of a node that has some for each position.
func checkUnrolled(positions int) {
	const most = 1 << 14
	require(positions <= most, "with these settings it takes at most %d positions, not %d; cut the sequences", most, positions)
}
