package nn

import (
	"cmp"
	"fmt"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// Recurrent is a stack of LSTM or GRU layers over sequences of shape [examples, positions, features].
type Recurrent struct {
	// Cells are in PyTorch's order: layer by layer, and in each the forward direction and then any reverse one.
	Cells         []RecurrentCell
	Bidirectional bool
	Dropout       float64 // in training, of the outputs of each layer but the last

	kind cellKind
}

// A RecurrentCell holds the parameters of one direction of one layer. Each parameter has the rows of its gates one after
// another: i, f, g and o for an LSTM, and r, z and n for a GRU.
type RecurrentCell struct {
	InputWeight           *variable.Variable // [gates·hidden, inputs]
	HiddenWeight          *variable.Variable // [gates·hidden, hidden]
	InputBias, HiddenBias *variable.Variable // [gates·hidden], or nil for none
}

// A RecurrentState is what a [RecurrentCell] carries from one position to the next. Each handle has the shape [examples, hidden],
// and the zero Handle stands for zeros. Only an LSTM uses Cell.
type RecurrentState struct{ Hidden, Cell ops.Handle }

type cellKind struct {
	name  string
	gates int
}

var (
	lstmKind = cellKind{"LSTM", 4}
	gruKind  = cellKind{"GRU", 3}
)

// A RecurrentOption configures an LSTM or a GRU.
type RecurrentOption func(*recurrentSettings)

type recurrentSettings struct {
	layers        int
	bidirectional bool
	dropout       float64
}

// WithLayers sets the number of stacked layers, like PyTorch's num_layers. The default is 1.
func WithLayers(count int) RecurrentOption { return func(c *recurrentSettings) { c.layers = count } }

// WithBidirectional has each layer also read the sequences backward. In the output, the features of the reverse direction
// follow those of the forward one.
func WithBidirectional() RecurrentOption {
	return func(c *recurrentSettings) { c.bidirectional = true }
}

// WithLayerDropout puts a [Dropout] between the layers.
func WithLayerDropout(probability float64) RecurrentOption {
	return func(c *recurrentSettings) { c.dropout = probability }
}

// NewLSTM makes the parameters of PyTorch's LSTM under its names, such as name.weight_ih_l0 and name.bias_hh_l1_reverse.
// Like PyTorch, it draws them uniformly within ±1/√hidden.
func NewLSTM(b *Builder, name string, inputs, hidden int, options ...RecurrentOption) *Recurrent {
	return newRecurrent(b, lstmKind, name, inputs, hidden, options)
}

// NewGRU is [NewLSTM] for PyTorch's GRU.
func NewGRU(b *Builder, name string, inputs, hidden int, options ...RecurrentOption) *Recurrent {
	return newRecurrent(b, gruKind, name, inputs, hidden, options)
}

func newRecurrent(b *Builder, kind cellKind, name string, inputs, hidden int, options []RecurrentOption) *Recurrent {
	c := recurrentSettings{layers: 1}
	option.Apply(&c, options)
	r := &Recurrent{Bidirectional: c.bidirectional, Dropout: c.dropout, kind: kind}
	if c.layers < 1 || inputs < 1 || hidden < 1 || !(0 <= c.dropout && c.dropout <= 1) {
		b.err = cmp.Or(b.err, invalid.Argument("%s %q has %d layers, %d inputs, %d hidden features and a dropout of %v; the counts must be "+
			"at least 1, and the dropout from 0 to 1", kind.name, name, c.layers, inputs, hidden, c.dropout))
		return r
	}
	initialize, gates := withinFanIn(hidden), kind.gates*hidden
	for layer := range c.layers {
		for _, direction := range []string{"", "_reverse"}[:r.directions()] {
			named := func(what string) string { return fmt.Sprintf("%s.%s_l%d%s", name, what, layer, direction) }
			r.Cells = append(r.Cells, RecurrentCell{
				InputWeight:  b.Parameter(named("weight_ih"), initialize, gates, inputs),
				HiddenWeight: b.Parameter(named("weight_hh"), initialize, gates, hidden),
				InputBias:    b.bias(named("bias_ih"), initialize, gates),
				HiddenBias:   b.bias(named("bias_hh"), initialize, gates),
			})
		}
		inputs = r.directions() * hidden
	}
	return r
}

func (r *Recurrent) directions() int {
	if r.Bidirectional {
		return 2
	}
	return 1
}

// Forward implements [Layer]. It returns the last layer's hidden state at each position, for sequences without padding and
// initial states of zeros.
func (r *Recurrent) Forward(s *ops.Scope, x ops.Handle) ops.Handle {
	y, _ := r.Run(s, x, ops.Handle{}, nil)
	return y
}

// Run is like Forward, but takes a padding mask and initial states, and also returns the final states. There is a state for
// each of the Cells, and final state i is PyTorch's h_n[i] and c_n[i]. Nil initial states are zeros.
//
// The mask is one of three things: a value of shape [examples, positions] that is false or 0 for padding, which may lie anywhere;
// the integer lengths of the sequences, of shape [examples]; or the zero Handle, for no padding. As with PyTorch's packed
// sequences, padding affects no state or gradient, and its outputs are zeros.
func (r *Recurrent) Run(s *ops.Scope, x, mask ops.Handle, first []RecurrentState) (ops.Handle, []RecurrentState) {
	if r == nil {
		failed := s.Fail("Recurrent", errNilLayer)
		return failed, []RecurrentState{{failed, failed}}
	}
	last := make([]RecurrentState, max(len(r.Cells), 1))
	if err := cmp.Or(s.Err(), x.Err(), r.check(x, mask, first)); err != nil {
		failed := s.Fail(cmp.Or(r.kind.name, "Recurrent"), err)
		for i := range last {
			last[i] = RecurrentState{failed, failed}
		}
		return failed, last
	}
	copy(last, first)
	zeros := ops.FillLike(s, ops.Slice(s, x, 2, 0, 1), 0) // replicas may differ in shape
	live := livePositions(s, mask, ops.Sum(s, zeros, 2))
	if !mask.IsZero() { // a NaN in the padding would reach the weights' gradient
		x = ops.Where(s, ops.ExpandDims(s, live, 2), x, zeros)
	}
	column := ops.Sum(s, zeros, 1)
	for i := 0; i < len(r.Cells); i += r.directions() {
		if i > 0 && r.Dropout != 0 {
			x = Dropout(r.Dropout).Forward(s, x)
		}
		y := r.scan(s, &r.Cells[i], x, live, column, &last[i], false)
		if r.Bidirectional {
			y = ops.Concat(s, 2, y, r.scan(s, &r.Cells[i+1], x, live, column, &last[i+1], true))
		}
		x = y
	}
	return x, last
}

// livePositions returns a mask as bools, given zeros of shape [examples, positions].
func livePositions(s *ops.Scope, mask, zeros ops.Handle) ops.Handle {
	switch {
	case mask.IsZero():
		return ops.Equal(s, zeros, zeros)
	case len(mask.Type().Shape()) == 2:
		return ops.Cast(s, mask, tensor.Bool)
	}
	lengths, positions := ops.Cast(s, mask, tensor.Int64), zeros.Dim(1)
	assertBelow(s, lengths, positions+1, fmt.Sprintf("each length is from 0 to the input's %d positions; cut the lengths where the sequences were cut", positions))
	return ops.Less(s, ops.Iota(s, positions), ops.ExpandDims(s, lengths, 1))
}

// scan takes one cell along the sequences, and turns its first state into its last. The column is zeros, [examples, 1].
func (r *Recurrent) scan(s *ops.Scope, c *RecurrentCell, x, live, column ops.Handle, state *RecurrentState, reverse bool) ops.Handle {
	inputs, stored := project(s, x, c.InputWeight.Read(s)), c.HiddenWeight.Read(s)
	orZeros := func(first ops.Handle) ops.Handle {
		if !first.IsZero() {
			return first
		}
		return ops.Add(s, column, ops.Fill(s, x.DType(), 0, stored.Dim(1)))
	}
	run := func(results int, inputs, stateOrBias ops.Handle) []ops.Handle {
		hidden, attrs := orZeros(state.Hidden), customdevice.Attrs{"reverse": reverse}
		return withWeight(s, c.HiddenWeight, x, func(s *ops.Scope, weight ops.Handle) []ops.Handle {
			return ops.ApplyN(s, results, catalog.Own(r.kind.name), attrs, inputs, weight, live, hidden, stateOrBias)
		})
	}
	bias := biased(s, ops.Fill(s, x.DType(), 0, stored.Dim(0)), c.HiddenBias)
	if r.kind == gruKind {
		out := run(4, biased(s, inputs, c.InputBias), bias)
		*state = RecurrentState{Hidden: out[1]}
		return out[0]
	}
	// The biases are added to each other first, so that the product can add them, and one sum gives their gradients.
	out := run(6, ops.Add(s, inputs, biased(s, bias, c.InputBias)), orZeros(state.Cell))
	*state = RecurrentState{out[1], out[2]}
	return out[0]
}

func (r *Recurrent) check(x, mask ops.Handle, first []RecurrentState) error {
	if r.kind.gates == 0 || len(r.Cells) == 0 || len(r.Cells)%r.directions() != 0 {
		return invalid.Argument("the layer lacks cells; make it with nn.NewLSTM or nn.NewGRU")
	}
	for _, c := range r.Cells {
		if err := cmp.Or(checkAxes(c.InputWeight, "gates·hidden", "inputs"), checkAxes(c.HiddenWeight, "gates·hidden", "hidden")); err != nil {
			return err
		}
	}
	if len(x.Type().Shape()) != 3 {
		return invalid.Argument("the input is %v; reshape it to [examples, positions, features]", x.Type())
	}
	weight := r.Cells[0].InputWeight
	if err := cmp.Or(checkInput(x, weight, weight.Type().Shape()[1], "features"), r.checkStates(x, first)); err != nil {
		return err
	}
	if mask.IsZero() || mask.Err() != nil {
		return nil
	}
	return checkPadding(x, mask)
}

func (r *Recurrent) checkStates(x ops.Handle, first []RecurrentState) error {
	if len(first) != 0 && len(first) != len(r.Cells) {
		return invalid.Argument("there are %d first states; give one for each layer and direction, which makes %d, or none", len(first), len(r.Cells))
	}
	for i, state := range first {
		if r.kind == gruKind && !state.Cell.IsZero() {
			return invalid.Argument("a GRU has no cell state; give only the hidden one")
		}
		hidden := r.Cells[i].HiddenWeight.Type().Shape()[1]
		for _, h := range []ops.Handle{state.Hidden, state.Cell} {
			fits := onEachReplica(x, h, func(x, h tensor.Shape) bool { return h.Equal(tensor.Shape{x[0], hidden}) })
			if h.Err() == nil && (!fits || h.DType() != x.DType()) {
				return invalid.Argument("first state %d has %v for an input of %v; it must be %v[examples, %d hidden features], and sharded like the input",
					i, h.Type(), x.Type(), x.DType(), hidden)
			}
		}
	}
	return nil
}

func checkPadding(x, mask ops.Handle) error {
	rank := len(mask.Type().Shape())
	valid := rank == 2 || rank == 1 && mask.DType().IsInteger() && x.Dim(1) >= 0
	if !valid || !onEachReplica(x, mask, func(x, mask tensor.Shape) bool { return mask.Equal(x[:rank]) }) {
		return invalid.Argument("the mask is %v and the input is %v; give [examples, positions], or integer lengths [examples] if all "+
			"replicas have as many positions, and shard it like the input", mask.Type(), x.Type())
	}
	return nil
}
