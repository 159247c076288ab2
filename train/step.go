package train

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/consensus"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// What a step says of itself, in this order. The metrics follow.
const (
	lossAt = iota
	finiteAt
	normAt
	metricsAt
)

var errSkipped = errors.New("the step is skipped")

func (r *run) step(ctx context.Context, batch batch) error {
	rate := r.job.Schedule(r.Steps)
	if next, every := r.Steps+1, r.job.CheckpointEvery; r.cursor.Examples == 0 || next == r.job.Steps || every > 0 && next%every == 0 {
		r.traced.Recheck()
	}
	var outcome []float64
	r.fields = len(batch.Fields)
	err := ops.Run(ctx, r.job.Device, func(s *ops.Scope) (err error) {
		if err := r.checkStep(s, batch, rate); err != nil {
			return err
		}
		// Tidying before the wait lets the devices reuse each buffer as soon as its last op has run.
		results := s.Tidy(func(s *ops.Scope) []ops.Handle {
			inputs := append(batch.shard(s, r.job.MicroBatch), ops.Const(s, rate))
			if r.traced != nil {
				return r.traced.Call(s.In(ops.Training), inputs...)
			}
			return r.compute(s.In(ops.Training), inputs)
		})
		if outcome, err = readNumbers(ctx, results[0]); err != nil {
			return err
		}
		return cmp.Or(r.checkAllSaved(s), r.checkFinite(outcome))
	}, ops.WithSeed(r.job.Seed, uint64(r.Steps)))
	if r.traced != nil && errors.Is(err, function.ErrUntraceable) {
		r.traced = nil
		return r.step(ctx, batch)
	}
	if errors.Is(err, errSkipped) {
		r.Skipped++
	} else if err != nil {
		return err
	}
	r.Steps, r.Examples, r.Epoch, r.BatchSize, r.cursor = r.Steps+1, r.Examples+batch.examples, r.cursor.Epoch, batch.examples, batch.Next
	r.Loss, r.GradientNorm, r.Metrics = outcome[lossAt], outcome[normAt], r.metrics.means(outcome[metricsAt:])
	return nil
}

func (r *run) checkStep(s *ops.Scope, batch batch, rate float64) error {
	if !isFiniteAndNotNegative(rate) {
		return invalid.Argument("the schedule gives a learning rate of %v; it must be a finite number, 0 or more, from a schedule of at least one step", rate)
	}
	if !batch.filler && (batch.Next.Epoch != r.cursor.Epoch || batch.Next.Examples <= r.cursor.Examples) {
		return invalid.Argument("the batch's Next cursor is %+v, which does not follow %+v; a source must set it, so that the job can resume", batch.Next, r.cursor)
	}
	if processes := consensus.Of(r.job.Device); processes != nil {
		return consensus.Agree(s.Context(), processes, "the learning rate", fmt.Sprint(rate), nil)
	}
	return nil
}

// compute takes each micro-batch's fields in turn and then the learning rate. It updates the variables, and returns the
// step's outcome as one vector.
func (r *run) compute(s *ops.Scope, inputs []ops.Handle) []ops.Handle {
	if s.Err() != nil {
		return inputs[len(inputs)-1:]
	}
	starts, fields := []int{0}, r.fields
	for part := range slices.Chunk(inputs[:len(inputs)-1], fields) {
		starts = append(starts, starts[len(starts)-1]+parallel.Rows(part[0]))
	}
	reports, examples := r.metrics.collect(s), starts[len(starts)-1]
	loss, gradients := autodiff.Accumulate(s, len(starts)-1, func(s *ops.Scope, part int) ops.Handle {
		rows := starts[part+1] - starts[part]
		reports.field = inputs[part*fields]
		losses := measure(s.Part(starts[part], starts[part+1]), r.job.Loss, inputs[part*fields:][:fields:fields])
		sum := parallel.Sum(s, losses)
		return ops.Div(s, sum, ops.Scalar(s, sum, float64(losses.Len())*float64(examples)/float64(rows)))
	}, r.job.Optimizer.Parameters()...)

	totals := reports.totals(s) // here, so that its all-reduce can join that of the gradients
	checked := slices.DeleteFunc(slices.Clone(gradients), ops.Handle.IsZero)
	if len(checked) == 0 {
		s.Fail("Gradient", invalid.Argument("the loss depends on none of the optimizer's parameters; give it those of this model"))
	}
	norm := ops.Fill(s, tensor.Float64, 0)
	if r.job.MaxGradientNorm > 0 {
		gradients, norm = ClipNorm(s, gradients, r.job.MaxGradientNorm)
		checked = append(checked[:0], norm) // which is finite only if they all are
	}
	finite := ops.Cast(s, ops.AllFinite(s, checked...), tensor.Float64)
	if finite.Type().Kind == customdevice.PerDevice {
		finite = parallel.AllReduce(s, finite, collective.Min)
	}
	r.job.Optimizer.Update(s, gradients, inputs[len(inputs)-1])

	outcome := append([]ops.Handle{lossAt: ops.Cast(s, loss, tensor.Float64), finiteAt: finite, normAt: norm}, totals...)
	for i, h := range outcome {
		outcome[i] = ops.Reshape(s, h, 1)
	}
	return []ops.Handle{ops.Concat(s, 0, outcome...)}
}

func (r *run) checkFinite(outcome []float64) error {
	const remedy = "lower the learning rate, or look for such values in the data and the weights"
	loss := outcome[lossAt]
	switch lossIsFinite := !math.IsNaN(loss) && !math.IsInf(loss, 0); {
	case lossIsFinite && outcome[finiteAt] == 1:
		return nil
	case r.job.SkipNonFinite:
		return errSkipped
	case lossIsFinite:
		return tensor.Errorf(tensor.OutOfRange, "a gradient is not finite; "+remedy)
	}
	return tensor.Errorf(tensor.OutOfRange, "the loss is %v; "+remedy, loss)
}

// measure refuses a value that has been reduced already, which would weigh replicas and not examples.
func measure(s *ops.Scope, m Measure, fields []ops.Handle) ops.Handle {
	if s.Err() != nil {
		return s.Fail("Measure", s.Err())
	}
	return unreduced(s, "Measure", m(s, slices.Clone(fields)), fields[0])
}

// unreduced checks that each replica has the same number of values for each of its rows of the field.
func unreduced(s *ops.Scope, name string, values, field ops.Handle) ops.Handle {
	t := values.Type()
	fits, each := len(t.Shape()) > 0 && t.Kind == customdevice.PerDevice, values.Len()/parallel.Rows(field)
	for replica := range customdevice.Replicas(field.Device()) {
		fits = fits && t.ShapeOn(replica).Len() == each*field.Type().ShapeOn(replica)[0]
	}
	if values.Err() == nil && !fits {
		return s.Fail(name, invalid.Argument("the values are a %v %v for %d examples; give the same number for each example, without reducing them", t.Kind, t, parallel.Rows(field)))
	}
	return values
}

func readNumbers(ctx context.Context, x ops.Handle) ([]float64, error) {
	t, err := x.Read(ctx)
	if err != nil {
		return nil, err
	}
	return tensor.View[float64](t)
}
