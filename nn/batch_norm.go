package nn

import (
	"cmp"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/moments"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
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
		b.Parameter(name+".weight", Constant(1), features), b.bias(name+".bias", nil, features),
		b.State(name+".running_mean", nil, tensor.Float32, features), b.State(name+".running_var", Constant(1), tensor.Float32, features),
		b.State(name+".num_batches_tracked", nil, tensor.Int64), 0.1, normEpsilon,
	}
}

// Forward implements [Layer].
func (n *BatchNorm) Forward(s *ops.Scope, x ops.Handle) ops.Handle {
	if n == nil {
		return s.Fail("BatchNorm", errNilLayer)
	}
	if err := checkMade(n.RunningMean, n.RunningVariance); err != nil {
		return s.Fail("BatchNorm", err)
	}
	weight := featureWeight(s, "BatchNorm", x, n.Weight)
	if !isTraining(s, "BatchNorm") {
		deviation := ops.Sqrt(s, ops.Add(s, n.RunningVariance.Read(s), ops.Scalar(s, x, n.Epsilon)))
		factor := ops.Mul(s, weight, ops.Div(s, ops.Scalar(s, x, 1), deviation))
		return biased(s, ops.Mul(s, ops.Sub(s, x, n.RunningMean.Read(s)), factor), n.Bias)
	}
	if err := cmp.Or(x.Err(), weight.Err()); err != nil {
		return s.Fail("BatchNorm", err)
	}
	count := x.Len() / max(weight.Len(), 1)
	if count < 2 {
		return s.Fail("BatchNorm", invalid.Argument("the batch is %v, and a variance needs more than one value for each feature; leave out a last batch of one with dataset.WithoutShortBatch, "+
			"and choose a MicroBatch that leaves no part of one", x.Type()))
	}
	if len(x.Type().Shape()) == 1 { // each replica has one example
		return ops.ReshapeLike(s, n.Forward(s, ops.ExpandDims(s, x, 0)), x)
	}
	if len(weight.Type().Shape()) > 1 {
		return n.overSeveralAxes(s, x, weight, float64(count))
	}
	m := n.measure(s, x, float64(count))
	return m.Normalize(s, x, weight, shiftFor(s, n.Bias, x, weight))
}

// overSeveralAxes trains parameters that have the shape of several of the last axes of x, or further axes of length 1.
func (n *BatchNorm) overSeveralAxes(s *ops.Scope, x, weight ops.Handle, count float64) ops.Handle {
	shape, features := x.Type().Shape(), weight.Type().Shape()
	for features[0] == 1 && len(features) > 1 {
		features = features[1:]
	}
	if len(features) >= len(shape) || !shape[len(shape)-len(features):].Equal(features) {
		return s.Fail("BatchNorm", invalid.Argument("%q is %v, which is not how the input's shape %v ends; give it the length of the last axis",
			n.Weight.Name(), weight.Type(), shape))
	}
	rows := ops.Reshape(s, x, -1, features.Len())
	m := n.measure(s, rows, count)
	weight = ops.Reshape(s, weight, -1)
	normal := m.Normalize(s, rows, weight, ops.FillLike(s, weight, 0))
	return biased(s, ops.ReshapeLike(s, normal, x), n.Bias)
}

// measure returns the moments of the whole batch, and blends them into the running averages.
func (n *BatchNorm) measure(s *ops.Scope, x ops.Handle, count float64) moments.Pooled {
	defer span.Intend((*step.Scope)(s))() // the statistics of a micro-batch are its own
	m := moments.OfBatch(s, x, n.Epsilon)
	blend := func(running *variable.Variable, share ops.Handle) {
		old := running.Read(s)
		running.Assign(s, ops.Add(s, ops.Scale(s, old, 1-n.Momentum), ops.Cast(s, ops.ReshapeLike(s, share, old), old.DType())))
	}
	blend(n.RunningMean, ops.Scale(s, m.Mean, n.Momentum))
	blend(n.RunningVariance, m.VarianceTimes(s, n.Momentum*count/(count-1)))
	n.Batches.AssignAdd(s, ops.Fill(s, tensor.Int64, 1))
	return m
}

// shiftFor returns a norm's bias, or zeros if it has none.
func shiftFor(s *ops.Scope, bias *variable.Variable, x, weight ops.Handle) ops.Handle {
	if bias == nil {
		return ops.FillLike(s, weight, 0)
	}
	return readFor(s, bias, x)
}
