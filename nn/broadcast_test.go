package nn_test

import (
	"testing"

	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/lockstep/lockstep/autodiff"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

var toRounding = cmpopts.EquateApprox(1e-5, 1e-6)

func TestOneQueryOrMemoryServesEveryExample(t *testing.T) {
	for _, examples := range []int{2, 7} { // an empty shard, and uneven ones
		d := kit.Parallel(t, 3)
		a := build(t, d, func(b *nn.Builder) *nn.Attention { return nn.NewAttention(b, "a", 4, 2) })
		kit.Run(t, d, func(s *ops.Scope) {
			outcome := func(x, memory ops.Handle) []float64 {
				tape := autodiff.Record(s)
				y := a.Attend(s, x, memory)
				return append(values(t, s, y), values(t, s, tape.Gradient(parallel.Sum(s, ops.Mul(s, y, y)), a.In.Weight))...)
			}
			each, one := parallel.Shard(s, waves(examples, 3, 4)), ops.Const(s, waves(1, 5, 4))
			copies := ops.Add(s, one, parallel.Shard(s, kit.Must(tensor.Zeros(tensor.Float32, examples, 1, 1))))
			kit.Equal(t, outcome(each, one), outcome(each, copies), toRounding)
			kit.Equal(t, outcome(one, each), outcome(copies, each), toRounding)
		})
	}
}

func TestParametersMayHaveFurtherAxes(t *testing.T) {
	d := kit.CPU(t, 0)
	of := func(shape ...int) *variable.Variable { return kit.Variable(t, d, "v", waves(shape...)) }
	batchNorm := func(shape ...int) *nn.BatchNorm {
		return &nn.BatchNorm{
			Weight: of(shape...), Bias: of(shape...), RunningMean: of(shape...), RunningVariance: of(shape...),
			Batches: kit.Variable(t, d, "batches", int64(0)), Momentum: 0.1, Epsilon: 1e-5,
		}
	}
	stacked, table := &nn.Dense{Weight: of(2, 5, 4)}, &nn.LayerNorm{Weight: of(3, 4), Bias: of(3, 4), Epsilon: 1e-5}
	norms := [][2]*nn.BatchNorm{{batchNorm(1, 4), batchNorm(4)}, {batchNorm(3, 4), batchNorm(12)}}
	kit.Run(t, d, func(s *ops.Scope) {
		s = s.In(ops.Training)
		same := func(got, want ops.Handle) { kit.Equal(t, values(t, s, got), values(t, s, want), toRounding) }
		x := ops.Const(s, waves(6, 2, 3, 4))
		same(stacked.Forward(s, x), ops.MatMul(s, x, stacked.Weight.Read(s), ops.TransposeB))
		normal := ops.LayerNorm(s, x, ops.Fill(s, tensor.Float32, 1, 4), ops.Handle{}, 1e-5)
		same(table.Forward(s, x), ops.MulAdd(s, normal, table.Weight.Read(s), table.Bias.Read(s)))
		for _, pair := range norms {
			shaped, flat := pair[0], pair[1]
			same(shaped.Forward(s, x), flat.Forward(s, ops.Reshape(s, x, -1, flat.Weight.Type().Shape().Len())))
			same(shaped.RunningVariance.Read(s), flat.RunningVariance.Read(s))
		}
	})
}
