package export

import (
	"cmp"

	"github.com/lockstep/lockstep/tensor"
)

// recurrent translates an LSTM or a GRU. The gates say which of ours comes at each place of ONNX's order.
func recurrent(kind string, gates ...int) translation {
	return func(w *writer, c call) []string {
		dtype, hidden := w.typeOf(c.operands[0]).DType, w.fixed(c.operands[1], 1)
		rows := len(gates) * hidden
		reordered := func(x string, rest ...int) string {
			byGate := w.node("Gather", w.node("Reshape", x, w.ints(len(gates), -1)), w.ints(gates...))
			return w.node("Reshape", byGate, w.ints(append([]int{1, rows}, rest...)...))
		}
		zeros := w.node("Expand", w.scalar(dtype, 0), w.ints(rows))
		x, weight, bias := w.projection(c.operands[0], rows)
		a, first, stateBias := attributes{"hidden_size": hidden}, c.in[3:], zeros
		if kind == "GRU" {
			a["linear_before_reset"], first, stateBias = 1, c.in[3:4], c.in[4]
		}
		if c.attrs.Bool("reverse") {
			a["direction"] = "reverse"
		}
		packed := w.pack(c.operands[2], c.in[2])
		biases := w.with("Concat", attributes{"axis": 1}, reordered(cmp.Or(bias, zeros)), reordered(stateBias))
		in := []string{w.transpose(packed.apply(w, x), 1, 0, 2), reordered(weight, -1), reordered(c.in[1], hidden), biases, packed.lengths}
		for _, state := range first {
			in = append(in, w.node("Unsqueeze", state, w.ints(0)))
		}
		out := w.nodeN(1+len(first), kind, a, in...)
		results := []string{packed.undo(w, w.transpose(w.node("Squeeze", out[0], w.ints(1)), 1, 0, 2))}
		for i, last := range out[1:] {
			last = w.node("Squeeze", last, w.ints(0))
			if packed.lengths != "" { // runtimes differ on the state of an empty sequence
				last = w.node("Where", w.node("Unsqueeze", w.cast(packed.lengths, tensor.Bool), w.ints(1)), last, first[i])
			}
			results = append(results, last)
		}
		return results
	}
}

// projection finds the x, the weight and any bias of which a value is x·weightᵀ + bias. Our ops take that sum, and ONNX's its parts.
func (w *writer) projection(value, rows int) (x, weight, bias string) {
	product := w.makers[value]
	if product.name == "Add" && w.typeOf(product.operands[1]).Shape().Equal(tensor.Shape{rows}) {
		product, bias = w.makers[product.operands[0]], product.in[1]
	}
	if product.name == "MatMul" && !product.attrs.Bool("transpose_a") && w.typeOf(product.operands[1]).Rank() == 2 && w.typeOf(product.results[0]).Fits(w.typeOf(value)) {
		if product.attrs.Bool("transpose_b") {
			return product.in[0], product.in[1], bias
		}
		return product.in[0], w.transpose(product.in[1], 1, 0), bias
	}
	return w.names[value], w.node("EyeLike", w.node("Expand", w.scalar(w.typeOf(value).DType, 0), w.ints(rows, rows))), ""
}

// A packing moves each sequence's live positions to its start, since ONNX knows only lengths. It is zero if all are live.
type packing struct {
	lengths string
	places  string // where each position goes, [examples, positions, 1]
}

func (w *writer) pack(mask int, name string) packing {
	if w.isTrue(mask) {
		return packing{}
	}
	before := func(flags string) string {
		return w.with("CumSum", attributes{"exclusive": 1}, w.cast(flags, tensor.Int64), w.scalar(tensor.Int64, 1))
	}
	lengths := w.node("ReduceSum", w.cast(name, tensor.Int64), w.ints(1))
	places := w.node("Where", name, before(name), w.node("Add", lengths, before(w.node("Not", name))))
	return packing{w.cast(w.node("Squeeze", lengths, w.ints(1)), tensor.Int32), w.node("Unsqueeze", places, w.ints(2))}
}

func (p packing) apply(w *writer, x string) string {
	if p.places == "" {
		return x
	}
	return w.with("ScatterElements", attributes{"axis": 1}, x, w.node("Expand", p.places, w.node("Shape", x)), x)
}

func (p packing) undo(w *writer, y string) string {
	if p.places == "" {
		return y
	}
	return w.with("GatherElements", attributes{"axis": 1}, y, w.node("Expand", p.places, w.node("Shape", y)))
}
