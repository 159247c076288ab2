package nn

import (
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// BatchNorm normalizes each feature of the last axis over all other axes. In training it uses the statistics of the
// whole batch, across the replicas, and in inference their running averages.
type BatchNorm struct {
	Weight, Bias                 *variable.Variable // [features]; Bias may be nil
	RunningMean, RunningVariance *variable.Variable // [features]
	Batches                      *variable.Variable // an int64 count, which PyTorch's files hold
	Momentum, Epsilon            float64            // Momentum is the weight of each new batch
}

// NewBatchNorm makes name.weight, name.bias, name.running_mean, name.running_var and name.num_batches_tracked, as
// PyTorch's BatchNorm layers do.
func NewBatchNorm(b *Builder, name string, features int) *BatchNorm {
	return &BatchNorm{
		b.Parameter(name+".weight", Constant(1), features), b.Parameter(name+".bias", nil, features),
		b.State(name+".running_mean", nil, tensor.Float32, features), b.State(name+".running_var", Constant(1), tensor.Float32, features),
		b.State(name+".num_batches_tracked", nil, tensor.Int64), 0.1, normEpsilon,
	}
}

// Forward implements [Layer].
func (n *BatchNorm) Forward(s *ops.Scope, x ops.Handle) ops.Handle {
	weight := featureWeight(s, "BatchNorm", x, n.Weight)
	var centered, variance, epsilon ops.Handle
	if isTraining(s, "BatchNorm") {
		m := n.measure(s, x, weight)
		centered, variance, epsilon = m.centered, m.variance, m.epsilon
	} else {
		centered, variance, epsilon = ops.Sub(s, x, n.RunningMean.Read(s)), n.RunningVariance.Read(s), ops.Scalar(s, x, n.Epsilon)
	}
	return biased(s, ops.Mul(s, centered, ops.Mul(s, weight, inverseDeviation(s, variance, epsilon))), n.Bias)
}

// measure returns the moments of the whole batch, and blends them into the running averages.
func (n *BatchNorm) measure(s *ops.Scope, x, weight ops.Handle) moments {
	defer span.Intend((*step.Scope)(s))() // the statistics of a micro-batch are its own
	count := float64(x.Len() / max(weight.Len(), 1))
	if count < 2 && s.Err() == nil && x.Err() == nil {
		s.Fail("BatchNorm", invalid.Argument("the batch is %v, and a variance needs more than one value for each feature; leave out a last batch of one with dataset.WithoutShortBatch, "+
			"and choose a MicroBatch that leaves no part of one", x.Type()))
	}
	sharded := x.Type().Kind == customdevice.PerDevice
	var axes []int
	for axis := range len(x.Type().Shape()) - 1 {
		axes = append(axes, axis)
	}
	m := grouping{
		mean: func(x ops.Handle) ops.Handle {
			sum := ops.SumLike(s, x, weight)
			if sharded {
				sum = parallel.AllReduce(s, sum, collective.Sum)
			}
			return ops.Div(s, sum, ops.Scalar(s, sum, count))
		},
		extremes: func(x ops.Handle) (low, high ops.Handle) {
			low, high = ops.Min(s, x, axes...), ops.Max(s, x, axes...)
			if !sharded {
				return low, high
			}
			both := parallel.AllReduceAll(s, []ops.Handle{ops.Neg(s, low), high}, collective.Max)
			return ops.Neg(s, both[0]), both[1]
		},
	}.moments(s, x, n.Epsilon)

	blend := func(running *variable.Variable, share ops.Handle) {
		running.Assign(s, ops.Add(s, ops.Scale(s, running.Read(s), 1-n.Momentum), share))
	}
	blend(n.RunningMean, m.meanOfInput(s, n.Momentum))
	blend(n.RunningVariance, m.varianceOfInput(s, n.Momentum*count/(count-1)))
	n.Batches.AssignAdd(s, ops.Fill(s, tensor.Int64, 1))
	return m
}
