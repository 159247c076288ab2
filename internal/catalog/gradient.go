package catalog

import "github.com/lockstep/lockstep/internal/ir"

// A Backward is an op on the way back, with the gradients of its results.
//
// Replicas may differ in shape, so a gradient takes shapes from values, through ops such as SumLike, and never from
// numbers. It need not mind kinds: the tape sums over the replicas where that is due.
type Backward struct {
	Attrs             Attrs
	Operands, Results []Value
	Gradients         []Value // zeros for a result that the target does not depend on
	Wanted            []bool  // for each operand, whether its gradient is
	Devices           ir.Devices
}

// Differentiate writes the op's Gradient, which it must have, and returns those of its operands in order. A zero or
// missing value means none.
func (op *Op) Differentiate(e ir.Emitter, c Backward) []Value {
	c.Attrs = op.complete(c.Attrs)
	return op.Gradient(builder{e}, c)
}

// A partial gives one operand's gradient from g, that of the op's first result.
type partial func(b builder, c Backward, g Value) Value

// byOperand makes a gradient from a partial for each operand, which is nil if it has none. It computes only those that
// are wanted, and undoes the operands' broadcasting.
//
//go:noinline
func byOperand(partials ...partial) func(builder, Backward) []Value {
	return func(b builder, c Backward) []Value {
		gradients := make([]Value, len(partials))
		for i, p := range partials {
			if p == nil || !c.Wanted[i] {
				continue
			}
			gradients[i] = p(b, c, c.Gradients[0])
			if !gradients[i].Fits(c.Operands[i].Type) {
				gradients[i] = b.op("SumLike", gradients[i], c.Operands[i])
			}
		}
		return gradients
	}
}

func same(_ builder, _ Backward, g Value) Value { return g }

func inverted(permutation []int) []int {
	inverse := make([]int, len(permutation))
	for from, to := range permutation {
		inverse[to] = from
	}
	return inverse
}
