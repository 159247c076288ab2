package catalog

import (
	"context"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// recurrentOps take a cell along a batch of sequences. The first three operands of each are a sequence, the weight of the
// hidden state, and a mask. The product of the inputs, and the gradients of all weights, are left to ordinary products.
func recurrentOps() []Op {
	const (
		common = " b is the weight of the hidden state, and c the bool mask [examples, positions]. Where that is false the state passes " +
			"unchanged, and all sequences get zeros. With reverse, the first state is at the last position."
		flushed = " The gradients that pass from position to position go through FlushDenormals."
	)
	return []Op{
		recurrent(signature{gates: 4, operands: []form{sequences(4), weights, mask, states, states},
			results: []form{sequences(1), states, states, sequences(4), sequences(1), sequences(1)}}, Op{
			Name: "LSTM", Residuals: 3, Overwrites: map[int]int{3: 0},
			Doc: "An LSTM along a, [examples, positions, 4·features], the inputs' share of the gates i, f, g and o with all biases." + common +
				" d and e are the first hidden and cell states. The results are each position's hidden state; the last hidden and cell " +
				"states; and each position's gates, and the hidden and cell states that came to it.",
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				copyEach(out[1:3], in[3:])
				return scanOf(attrs, in).LSTM(ctx, out[0], out[1], out[2], kernel.History{Gates: out[3], Hidden: out[4], Cell: out[5]}, in[0])
			},
			Decompose: decomposeLSTM, Gradient: lstmGradient,
		}),
		recurrent(signature{gates: 4, operands: []form{sequences(1), weights, mask, states, states, sequences(4), sequences(1)},
			results: []form{sequences(4), states, states}}, Op{
			Name: "LSTMGradient", Overwrites: map[int]int{0: 5},
			Doc: "The gradients of a, d and e of an LSTM. a, d and e are those of its first three results, b and c are as there, " +
				"and f and g are its gates and cell states." + flushed,
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				copyEach(out[1:], in[3:5])
				return scanOf(attrs, in).LSTMGradient(ctx, out[0], out[1], out[2], kernel.History{Gates: in[5], Cell: in[6]}, in[0])
			},
			Decompose: decomposeLSTMGradient,
		}),
		recurrent(signature{gates: 3, operands: []form{sequences(3), weights, mask, states, biases},
			results: []form{sequences(1), states, sequences(4), sequences(1)}}, Op{
			Name: "GRU", Residuals: 2,
			Doc: "A GRU along a, [examples, positions, 3·features], the inputs' share of the gates r, z and n." + common +
				" d is the first state, and e the bias of the state's share, whose part of n is multiplied by r. The results are each " +
				"position's state; the last state; each position's r, z, n and that part; and the state that came to it.",
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				copyEach(out[1:2], in[3:4])
				return scanOf(attrs, in).GRU(ctx, out[0], out[1], kernel.History{Gates: out[2], Hidden: out[3]}, in[0], in[4])
			},
			Decompose: decomposeGRU, Gradient: gruGradient,
		}),
		recurrent(signature{gates: 3, operands: []form{sequences(1), weights, mask, states, sequences(4), sequences(1)},
			results: []form{sequences(3), sequences(3), states}}, Op{
			Name: "GRUGradient",
			Doc: "The gradients of a, of the state's share of the gates, and of d of a GRU. a and d are those of its first two results, " +
				"b and c are as there, and e and f are its last two results." + flushed,
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				copyEach(out[2:], in[3:4])
				return scanOf(attrs, in).GRUGradient(ctx, out[0], out[1], out[2], kernel.History{Gates: in[4], Hidden: in[5]}, in[0])
			},
			Decompose: decomposeGRUGradient,
		}),
	}
}

// A signature gives the types of a recurrent op's operands and results.
type signature struct {
	gates             int
	operands, results []form
}

// extents are what all of those types follow from.
type extents struct {
	dtype                                tensor.DType
	examples, positions, features, gates int
}

// A form is the type of one operand or result.
type form func(extents) Type

func sequences(vectors int) form {
	return func(e extents) Type {
		return ir.NewType(e.dtype, tensor.Shape{e.examples, e.positions, vectors * e.features})
	}
}

func weights(e extents) Type {
	return ir.NewType(e.dtype, tensor.Shape{e.gates * e.features, e.features})
}
func biases(e extents) Type { return ir.NewType(e.dtype, tensor.Shape{e.gates * e.features}) }
func states(e extents) Type { return ir.NewType(e.dtype, tensor.Shape{e.examples, e.features}) }
func mask(e extents) Type   { return ir.NewType(tensor.Bool, tensor.Shape{e.examples, e.positions}) }

func (s signature) shape(_ Attrs, in []Type) (results []Type, err error) {
	x, weight := in[0], in[1]
	if x.Rank() != 3 || weight.Rank() != 2 || x.Dim(1) == 0 || weight.Dim(1) == 0 {
		return nil, invalid.Argument("the sequences are %v and the weight is %v; they need 3 axes and 2, and at least one position and feature", x, weight)
	}
	e := extents{x.DType, x.Dim(0), x.Dim(1), weight.Dim(1), s.gates}
	for i, f := range s.operands {
		if want := f(e); !in[i].Fits(want) {
			return nil, invalid.Argument("operand %d is %v; for %d sequences of %d positions, and %d hidden features, it must be %v",
				i, in[i], e.examples, e.positions, e.features, want)
		}
	}
	for _, f := range s.results {
		results = append(results, f(e))
	}
	return results, nil
}

func recurrent(s signature, op Op) Op {
	op.Operands, op.Attrs, op.DTypes, op.Shape = len(s.operands), attrKinds{"reverse": ir.Bool}, takes(floats), s.shape
	op.Follow = func(f Flow) (axis int, combines bool) {
		if f.Operands[0].Axis == -3 {
			return -f.Result.Rank(), false
		}
		return 0, f.Operands[0].Axis != 0
	}
	return op
}

func scanOf(attrs Attrs, in []*tensor.Tensor) kernel.Scan {
	return kernel.Scan{Weight: in[1], Mask: in[2], Reverse: attrs.Bool("reverse")}
}

func copyEach(to, from []*tensor.Tensor) {
	for i, t := range to {
		copy(t.Bytes(), from[i].Bytes())
	}
}

func lstmGradient(b builder, c Backward) []Value {
	g, weight, mask := c.Gradients, c.Operands[1], c.Operands[2]
	d := b.Emit(3, "LSTMGradient", c.Attrs, g[0], weight, mask, g[1], g[2], c.Results[3], c.Results[5])
	return []Value{d[0], b.hiddenWeightGradient(c, d[0], c.Results[4]), {}, d[1], d[2]}
}

func gruGradient(b builder, c Backward) []Value {
	g, weight, mask := c.Gradients, c.Operands[1], c.Operands[2]
	d := b.Emit(3, "GRUGradient", c.Attrs, g[0], weight, mask, g[1], c.Results[2], c.Results[3])
	var bias Value
	if c.Wanted[4] {
		bias = b.op("SumLike", d[1], c.Operands[4])
	}
	return []Value{d[0], b.hiddenWeightGradient(c, d[1], c.Results[3]), {}, d[2], bias}
}

// hiddenWeightGradient is one product, over all examples and positions.
func (b builder) hiddenWeightGradient(c Backward, shares, hidden Value) Value {
	if !c.Wanted[1] {
		return Value{}
	}
	weight := c.Operands[1]
	return b.matMul(b.reshape(shares, -1, weight.Dim(0)), true, b.reshape(hidden, -1, weight.Dim(1)), false)
}
