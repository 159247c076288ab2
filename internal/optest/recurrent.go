package optest

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func recurrentOps() []*Op {
	// entry takes the operands after the first three, for so many examples, positions and features.
	entry := func(op *Op, inputs, gates int, rest func(n, t, h int) []Operand) *Op {
		operands := func(first func(...int) Operand, n, t, h int) []Operand {
			return append([]Operand{first(n, t, inputs*h), fractionsOf(gates*h, h), conditionOf(n, t)}, rest(n, t, h)...)
		}
		op.types, op.ExtremesFloor = floats, 1e-6
		op.cases = func(l *caseList) {
			l.add(attrs{"reverse": false}, Summed, operands(of, 0, 1, 1)...)
			l.add(attrs{"reverse": false}, Summed, operands(of, 3, 2, 9)...)
			l.add(attrs{"reverse": true}, Summed, operands(of, 2, 3, 2)...)
		}
		// A sum of gradients could overflow or cancel, so those take extreme values at one position and feature only.
		op.extremes = func(l *extremeList) {
			if inputs > 1 {
				l.add(attrs{"reverse": false}, operands(signed, 5, 3, 2)...)
			} else {
				l.add(attrs{"reverse": false}, operands(positives, 31, 1, 1)...)
			}
		}
		return op
	}
	return []*Op{
		entry(&Op{Name: "LSTM", reference: lstm, Gradients: recurrentGradients("LSTM")}, 4, 4, func(n, _, h int) []Operand {
			return []Operand{of(n, h), of(n, h)}
		}),
		entry(&Op{Name: "LSTMGradient", reference: lstmGradient}, 1, 4, func(n, t, h int) []Operand {
			return []Operand{of(n, h), of(n, h), fractionsOf(n, t, 4*h), fractionsOf(n, t, h)}
		}),
		entry(&Op{Name: "GRU", reference: gru, Gradients: recurrentGradients("GRU")}, 3, 3, func(n, _, h int) []Operand {
			return []Operand{of(n, h), of(3 * h)}
		}),
		entry(&Op{Name: "GRUGradient", reference: gruGradient}, 1, 3, func(n, t, h int) []Operand {
			return []Operand{of(n, h), fractionsOf(n, t, 4*h), fractionsOf(n, t, h)}
		}),
	}
}

// fractionsOf gives values between 0.1 and 0.4, which can be gates, and as weights keep errors from growing.
func fractionsOf(shape ...int) Operand { return within(0.1, 0.4, shape...) }

// recurrentGradients has a cell of one feature go along two positions, some of which are masked.
func recurrentGradients(name string) []Gradient {
	return gradientOf(func(s scope, x, w handle) handle {
		inputs, weight, first := x, ops.Reshape(s, ops.Slice(s, w, 0, 0, 1), 3, 1), ops.Slice(s, ops.Sum(s, x, 1), 1, 0, 1)
		results, last := 4, ops.Sum(s, w, 0)
		if name == "LSTM" {
			inputs, weight = ops.Concat(s, 2, x, ops.Slice(s, x, 2, 0, 1)), ops.Slice(s, ops.Reshape(s, w, 6, 1), 0, 0, 4)
			results, last = 6, ops.Tanh(s, first)
		}
		mask := ops.Less(s, ops.Sum(s, x, 2), ops.Scalar(s, x, 0.7))
		out := ops.ApplyN(s, results, name, attrs{"reverse": name == "GRU"}, inputs, weight, mask, first, last)
		return ops.Concat(s, 1, slices.Concat([]handle{ops.Sum(s, out[0], 2)}, out[1:results/2])...)
	})
}

// vectors are the rows of an array's last axis.
type vectors = [][]float64

// scan calls step for each position that is not masked, with that of the sequences among the operands, and with the state
// to change in place. It returns what step gives, in sequences of so many times the features, and the last state.
func (c call) scan(backward bool, sequences, state, outputs []int, step func(in, state vectors) vectors) (results, last []Array) {
	dtype, examples, length, features := c.in[0].DType, c.in[2].Shape[0], c.in[2].Shape[1], c.in[1].Shape[1]
	rows := func(operands []int, index int) (all vectors) {
		for _, operand := range operands {
			a := c.in[operand]
			row := make([]float64, a.Shape[len(a.Shape)-1])
			for i := range row {
				row[i] = a.Float(index*len(row) + i)
			}
			all = append(all, row)
		}
		return all
	}
	store := func(arrays []Array, index int, all vectors) {
		for which, row := range all {
			for i, x := range row {
				arrays[which].Elements[index*len(row)+i] = FromFloat(dtype, x)
			}
		}
	}
	for _, times := range outputs {
		results = append(results, fill(dtype, tensor.Shape{examples, length, times * features}, 0))
	}
	for range state {
		last = append(last, fill(dtype, tensor.Shape{examples, features}, 0))
	}
	for example := range examples {
		carried := rows(state, example)
		for position := range length {
			if c.Bool("reverse") != backward {
				position = length - 1 - position
			}
			if at := example*length + position; c.in[2].Elements[at] != 0 {
				store(results, at, step(rows(sequences, at), carried))
			}
		}
		store(last, example, carried)
	}
	return results, last
}

// timesWeight multiplies a vector by the weight, or by its transpose.
func (c call) timesWeight(x []float64, transposed bool) []float64 {
	weight := c.in[1]
	product := make([]float64, weight.Shape[0]+weight.Shape[1]-len(x))
	for i := range product {
		for j := range x {
			if transposed {
				product[i] += x[j] * weight.floatAt(i, j)
			} else {
				product[i] += x[j] * weight.floatAt(j, i)
			}
		}
	}
	return product
}

func lstm(c call) []Array {
	results, last := c.scan(false, []int{0}, []int{3, 4}, []int{1, 4, 1, 1}, func(in, state vectors) vectors {
		h, cell, n := state[0], state[1], len(state[0])
		out := vectors{h, c.timesWeight(h, true), slices.Clone(h), slices.Clone(cell)}
		gates := out[1]
		for j := range gates {
			if j/n == 2 {
				gates[j] = math.Tanh(in[0][j] + gates[j])
			} else {
				gates[j] = logistic(in[0][j] + gates[j])
			}
		}
		for j := range n {
			cell[j] = gates[n+j]*cell[j] + gates[j]*gates[2*n+j]
			h[j] = gates[3*n+j] * math.Tanh(cell[j])
		}
		return out
	})
	return slices.Concat(results[:1], last, results[1:])
}

func lstmGradient(c call) []Array {
	results, first := c.scan(true, []int{0, 5, 6}, []int{3, 4}, []int{4}, func(in, state vectors) vectors {
		gates, n := in[1], len(state[0])
		d := make([]float64, 4*n)
		for j := range n {
			i, f, g, o, earlier := gates[j], gates[n+j], gates[2*n+j], gates[3*n+j], in[2][j]
			squashed, dh := math.Tanh(f*earlier+i*g), in[0][j]+state[0][j]
			dc := state[1][j] + dh*o*(1-squashed*squashed)
			d[j], d[n+j], d[2*n+j], d[3*n+j] = dc*g*i*(1-i), dc*earlier*f*(1-f), dc*i*(1-g*g), dh*squashed*o*(1-o)
			state[1][j] = dc * f
		}
		state[0] = c.timesWeight(d, false)
		return vectors{d}
	})
	return slices.Concat(results, first)
}

func gru(c call) []Array {
	results, last := c.scan(false, []int{0}, []int{3}, []int{1, 4, 1}, func(in, state vectors) vectors {
		x, h, n := in[0], state[0], len(state[0])
		shares, gates, earlier := c.timesWeight(h, true), make([]float64, 4*n), slices.Clone(h)
		for j := range shares {
			shares[j] += c.in[4].Float(j)
		}
		for j := range n {
			r, z := logistic(x[j]+shares[j]), logistic(x[n+j]+shares[n+j])
			candidate := math.Tanh(x[2*n+j] + r*shares[2*n+j])
			gates[j], gates[n+j], gates[2*n+j], gates[3*n+j] = r, z, candidate, shares[2*n+j]
			h[j] = (1-z)*candidate + z*h[j]
		}
		return vectors{h, gates, earlier}
	})
	return slices.Concat(results[:1], last, results[1:])
}

func gruGradient(c call) []Array {
	results, first := c.scan(true, []int{0, 4, 5}, []int{3}, []int{3, 3}, func(in, state vectors) vectors {
		gates, n := in[1], len(state[0])
		inputs, shares := make([]float64, 3*n), make([]float64, 3*n)
		for j := range n {
			r, z, candidate, recalled := gates[j], gates[n+j], gates[2*n+j], gates[3*n+j]
			dh := in[0][j] + state[0][j]
			dn := dh * (1 - z) * (1 - candidate*candidate)
			inputs[j], inputs[n+j], inputs[2*n+j] = dn*recalled*r*(1-r), dh*(in[2][j]-candidate)*z*(1-z), dn
			shares[j], shares[n+j], shares[2*n+j] = inputs[j], inputs[n+j], dn*r
			state[0][j] = dh * z
		}
		for j, term := range c.timesWeight(shares, false) {
			state[0][j] += term
		}
		return vectors{inputs, shares}
	})
	return slices.Concat(results, first)
}
