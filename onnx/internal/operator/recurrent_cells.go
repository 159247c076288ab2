package operator

import (
	"cmp"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/ops"
)

// The steps of recurrent layers whose settings no op has. Their gates are in our order.

// activationsOf returns the functions of all directions, and whether any is not the usual one.
func (c cell) activationsOf(n *Node, directions int) (functions []func(Array) Array, others bool) {
	usual := slices.Repeat(c.activations, directions)
	names := attribute(n.Attributes, "activations", usual)
	require(len(names) >= len(usual), "it has %d activations, and needs %d", len(names), len(usual))
	alphas, betas := attribute[[]float64](n.Attributes, "activation_alpha", nil), attribute[[]float64](n.Attributes, "activation_beta", nil)
	for i := range usual {
		name := strings.ToLower(names[i])
		functions, others = append(functions, activation(name, &alphas, &betas)), others || name != usual[i]
	}
	return functions, others
}

// activation takes the numbers that a function needs from the front of the lists.
func activation(name string, alphas, betas *[]float64) func(Array) Array {
	take := func(list *[]float64, otherwise float64) float64 {
		if len(*list) == 0 {
			return otherwise
		}
		first := (*list)[0]
		*list = (*list)[1:]
		return first
	}
	if op := map[string]unaryOp{"relu": ops.ReLU, "tanh": ops.Tanh, "sigmoid": ops.Sigmoid, "softplus": ops.Softplus}[name]; op != nil {
		return func(x Array) Array { return x.Unary(op) }
	}
	if name == "softsign" {
		return softsign
	}
	if f := map[string]func(Array, float64) Array{"leakyrelu": leakyRelu, "thresholdedrelu": thresholded, "elu": elu}[name]; f != nil {
		alpha := take(alphas, cmp.Or(map[string]float64{"leakyrelu": 0.01}[name], 1))
		return func(x Array) Array { return f(x, alpha) }
	}
	switch name {
	case "hardsigmoid":
		alpha, beta := take(alphas, 0.2), take(betas, 0.5)
		return func(x Array) Array { return hardSigmoid(x, alpha, beta) }
	case "scaledtanh":
		alpha, beta := take(alphas, 1), take(betas, 1)
		return func(x Array) Array { return x.Times(beta).Unary(ops.Tanh).Times(alpha) }
	}
	require(name == "affine", "%q is no activation", name)
	alpha, beta := take(alphas, 1), take(betas, 0)
	return func(x Array) Array { return x.Times(alpha).Plus(beta) }
}

// activate applies one of the direction's functions to a gate.
func (d *direction) activate(function int, x Array) Array {
	if d.Has("clip") {
		x = clipped(x, -d.Float("clip", 0), d.Float("clip", 0))
	}
	return d.functions[function](x)
}

// gate returns the part of an axis that belongs to one.
func (d *direction) gate(x Array, axis, gate int) Array {
	hidden := d.weight.Dim(1)
	return x.Range(axis, gate*hidden, (gate+1)*hidden)
}

func (d *direction) plainStep(inputs Array, state []Array) []Array {
	return []Array{d.activate(0, inputs.Add(state[0].MatMul(d.weight.MoveAxis(0, 1))))}
}

func (d *direction) gruStep(inputs Array, state []Array) []Array {
	share := func(hidden Array, gate int) Array {
		return hidden.MatMul(d.gate(d.weight, 0, gate).MoveAxis(0, 1)).Add(d.gate(d.stateBias, 0, gate))
	}
	hidden := state[0]
	reset := d.activate(0, d.gate(inputs, 1, 0).Add(share(hidden, 0)))
	update := d.activate(0, d.gate(inputs, 1, 1).Add(share(hidden, 1)))
	var recalled Array
	if d.Bool("linear_before_reset", false) {
		recalled = reset.Mul(share(hidden, 2))
	} else {
		recalled = share(reset.Mul(hidden), 2)
	}
	candidate := d.activate(1, d.gate(inputs, 1, 2).Add(recalled))
	return []Array{oneMinus(update).Mul(candidate).Add(update.Mul(hidden))}
}

func (d *direction) lstmStep(inputs Array, state []Array) []Array {
	sums := inputs.Add(state[0].MatMul(d.weight.MoveAxis(0, 1)))
	// The peepholes are those of the input, the output and the forget gate.
	peeping := func(gate, peephole int, memory Array) Array {
		sum := d.gate(sums, 1, gate)
		if !d.peepholes.IsZero() {
			sum = sum.Add(d.peepholes.At(0, peephole).Mul(memory))
		}
		return d.activate(0, sum)
	}
	input, forget := peeping(0, 0, state[1]), peeping(1, 2, state[1])
	if d.Bool("input_forget", false) {
		forget = oneMinus(input)
	}
	memory := forget.Mul(state[1]).Add(input.Mul(d.activate(1, d.gate(sums, 1, 2))))
	return []Array{peeping(3, 1, memory).Mul(d.functions[2](memory)), memory}
}
