package catalog

import "slices"

// The decompositions of the recurrent ops. They never take the number of examples as a number, so they can be
// differentiated on uneven shards.

// A cell takes one position of each sequence, and the state. It gives that position of each result, and the next state.
type cell func(inputs, state []Value) (outputs, next []Value)

// scan takes a cell along sequences, forward or on the way back, and returns its outputs and the last state.
func (b builder) scan(c Call, backward bool, sequences, state []Value, step cell) (outputs, last []Value) {
	mask, length := c.Operands[2], c.Operands[2].Dim(1)
	descending := c.Attrs.Bool("reverse") != backward
	var byOutput [][]Value
	state = slices.Clone(state)
	for position := range length {
		if descending {
			position = length - 1 - position
		}
		live, inputs := b.slice(mask, 1, position, position+1), make([]Value, len(sequences))
		for i, x := range sequences {
			inputs[i] = b.reshape(b.slice(x, 1, position, position+1), -1, x.Dim(2))
		}
		results, next := step(inputs, state)
		for i, y := range results {
			if i == len(byOutput) {
				byOutput = append(byOutput, make([]Value, length))
			}
			byOutput[i][position] = b.with("ExpandDims", Attrs{"axes": []int{1}}, b.masked(live, y))
		}
		for i := range state {
			state[i] = b.op("Where", live, next[i], state[i])
		}
	}
	for _, parts := range byOutput {
		outputs = append(outputs, b.with("Concat", Attrs{"axis": 1}, parts...))
	}
	return outputs, state
}

// gates cuts rows into vectors that are as long as the state's.
func (b builder) gates(c Call, x Value, count int) (parts []Value) {
	features := c.Operands[1].Dim(1)
	for i := range count {
		parts = append(parts, b.slice(x, 1, i*features, (i+1)*features))
	}
	return parts
}

func (b builder) joinGates(parts ...Value) Value { return b.with("Concat", Attrs{"axis": 1}, parts...) }

// throughSigmoid returns the gradient of the argument of the sigmoid y, given the gradient g of y·other.
func (b builder) throughSigmoid(g, other, y Value) Value {
	return b.op("Mul", b.op("Mul", g, other), b.op("Mul", y, b.op("Sub", b.scalar(y, 1), y)))
}

// throughTanh is throughSigmoid for a tanh.
func (b builder) throughTanh(g, other, y Value) Value {
	return b.op("Mul", b.op("Mul", g, other), b.op("Sub", b.scalar(y, 1), b.op("Mul", y, y)))
}

func decomposeLSTM(b builder, c Call) []Value {
	outputs, last := b.scan(c, false, c.Operands[:1], c.Operands[3:], func(inputs, state []Value) (outputs, next []Value) {
		sums := b.gates(c, b.op("Add", inputs[0], b.matMul(state[0], false, c.Operands[1], true)), 4)
		i, f, g, o := b.op("Sigmoid", sums[0]), b.op("Sigmoid", sums[1]), b.op("Tanh", sums[2]), b.op("Sigmoid", sums[3])
		memory := b.op("MulAdd", f, state[1], b.op("Mul", i, g))
		hidden := b.op("Mul", o, b.op("Tanh", memory))
		return []Value{hidden, b.joinGates(i, f, g, o), state[0], state[1]}, []Value{hidden, memory}
	})
	return slices.Concat(outputs[:1], last, outputs[1:])
}

func decomposeLSTMGradient(b builder, c Call) []Value {
	in := c.Operands
	outputs, first := b.scan(c, true, []Value{in[0], in[5], in[6]}, in[3:5], func(inputs, state []Value) (outputs, next []Value) {
		gates, memory := b.gates(c, inputs[1], 4), inputs[2]
		i, f, g, o := gates[0], gates[1], gates[2], gates[3]
		squashed := b.op("Tanh", b.op("MulAdd", f, memory, b.op("Mul", i, g)))
		dh := b.op("Add", inputs[0], state[0])
		dc := b.op("Add", state[1], b.throughTanh(dh, o, squashed))
		sums := b.joinGates(b.throughSigmoid(dc, g, i), b.throughSigmoid(dc, memory, f), b.throughTanh(dc, i, g), b.throughSigmoid(dh, squashed, o))
		return []Value{sums}, []Value{b.op("FlushDenormals", b.matMul(sums, false, in[1], false)), b.op("FlushDenormals", b.op("Mul", dc, f))}
	})
	return slices.Concat(outputs, first)
}

func decomposeGRU(b builder, c Call) []Value {
	in := c.Operands
	outputs, last := b.scan(c, false, in[:1], in[3:4], func(inputs, state []Value) (outputs, next []Value) {
		x, shares := b.gates(c, inputs[0], 3), b.gates(c, b.op("Add", b.matMul(state[0], false, in[1], true), in[4]), 3)
		r, z := b.op("Sigmoid", b.op("Add", x[0], shares[0])), b.op("Sigmoid", b.op("Add", x[1], shares[1]))
		n := b.op("Tanh", b.op("MulAdd", r, shares[2], x[2]))
		hidden := b.op("MulAdd", z, b.op("Sub", state[0], n), n)
		return []Value{hidden, b.joinGates(r, z, n, shares[2]), state[0]}, []Value{hidden}
	})
	return slices.Concat(outputs[:1], last, outputs[1:])
}

func decomposeGRUGradient(b builder, c Call) []Value {
	in := c.Operands
	outputs, first := b.scan(c, true, []Value{in[0], in[4], in[5]}, in[3:4], func(inputs, state []Value) (outputs, next []Value) {
		gates, hidden := b.gates(c, inputs[1], 4), inputs[2]
		r, z, n, recalled := gates[0], gates[1], gates[2], gates[3]
		dh := b.op("Add", inputs[0], state[0])
		dz, dn := b.throughSigmoid(dh, b.op("Sub", hidden, n), z), b.throughTanh(dh, b.op("Sub", b.scalar(z, 1), z), n)
		dr := b.throughSigmoid(dn, recalled, r)
		shares := b.joinGates(dr, dz, b.op("Mul", dn, r))
		earlier := b.op("MulAdd", dh, z, b.matMul(shares, false, in[1], false))
		return []Value{b.joinGates(dr, dz, dn), shares}, []Value{b.op("FlushDenormals", earlier)}
	})
	return slices.Concat(outputs, first)
}
