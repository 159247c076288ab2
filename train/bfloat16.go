package train

import (
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// BFloat16Reducer returns a [Reducer] that sends gradients as bfloat16, in half the bytes of float32. Each replica's gradient
// is rounded to 8 significant bits, and so is the sum. The additions between are in float32. It has no state.
func BFloat16Reducer() Reducer { return bfloat16Reducer{} }

type bfloat16Reducer struct{}

func (bfloat16Reducer) State() []*variable.Variable { return nil }

func (bfloat16Reducer) Reduce(s *ops.Scope, parameters []*variable.Variable, gradients []ops.Handle) []ops.Handle {
	for i, g := range gradients {
		gradients[i] = ops.Cast(s, g, tensor.BFloat16)
	}
	sums := parallel.AllReduceAll(s, gradients, collective.Sum)
	for i, sum := range sums {
		sums[i] = ops.Cast(s, sum, parameters[i].Type().DType)
	}
	return sums
}
