package train

import (
	"context"
	"math"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/internal/invalid"
	jobs "github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// Evaluate returns the mean of a measure over one epoch of the data, with true as 1 and false as 0. It counts each
// example exactly once, whatever the batch size and the number of replicas. For several metrics, or for weights, use [Job.Evaluate].
func Evaluate(ctx context.Context, device customdevice.Device, data dataset.Source, m Measure) (float64, error) {
	total, count := 0.0, 0
	err := inferAll(ctx, device, data, m, func(s *ops.Scope, values ops.Handle, _ batch) error {
		sum, err := readNumbers(s.Context(), parallel.Sum(s, ops.Cast(s, values, tensor.Float64)))
		if err == nil {
			total, count = total+sum[0], count+values.Len()
		}
		return err
	})
	if err == nil && count == 0 {
		err = invalid.Argument("the measure gave no values to take the mean of")
	}
	if err != nil {
		return 0, err
	}
	return total / float64(count), nil
}

// Predict returns what predict gives for every example of one epoch of the data, in the data's order along axis 0.
func Predict(ctx context.Context, device customdevice.Device, data dataset.Source, predict Measure) (*tensor.Tensor, error) {
	var parts []*tensor.Tensor
	rows := 0
	err := inferAll(ctx, device, data, predict, func(s *ops.Scope, values ops.Handle, batch batch) error {
		if batch.Next.Order != "" {
			return invalid.Argument("the data is %s, so the predictions would not be in the examples' order; leave out dataset.WithShuffle", batch.Next.Order)
		}
		part, err := parallel.AllGather(s, values).Read(s.Context())
		if err != nil {
			return err
		}
		parts, rows = append(parts, part), rows+batch.examples
		if shape := part.Shape(); shape[0] != batch.examples || part.DType() != parts[0].DType() || !shape[1:].Equal(parts[0].Shape()[1:]) {
			return invalid.Argument("the function gave %v for %d examples; it must give a row of one type and shape for each", customdevice.TypeOf(part), batch.examples)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	all, err := tensor.Zeros(parts[0].DType(), slices.Concat([]int{rows}, parts[0].Shape()[1:])...)
	rest := all.Bytes()
	for _, part := range parts {
		rest = rest[copy(rest, part.Bytes()):]
	}
	return all, err
}

// inferAll is infer for all batches, and for a function of the user's.
func inferAll(ctx context.Context, device customdevice.Device, data dataset.Source, m Measure, use func(s *ops.Scope, values ops.Handle, b batch) error) error {
	if m == nil {
		return errCannotInfer
	}
	return infer(ctx, device, data, allBatches, func(s *ops.Scope, b batch) error { return use(s, measure(s, m, b.shard(s)), b) })
}

const allBatches = math.MaxInt

var errCannotInfer = invalid.Argument("evaluating and predicting need a context, data and a function")

// An interruption is the end of some process's context, of which all have learned.
type interruption struct{ error }

func (i interruption) Unwrap() error { return i.error }

// infer runs a step in inference mode for each batch of the first epoch, up to a number of them.
func infer(ctx context.Context, device customdevice.Device, data dataset.Source, batches int, use func(*ops.Scope, batch) error) error {
	if ctx == nil || data == nil {
		return errCannotInfer
	}
	steps, stepCtx := 0, steady(ctx, device)
	for batch, err := range epochOf(ctx, device, jobs.Evaluating, data, dataset.Cursor{}) {
		switch {
		case interrupts(err):
			return interruption{err}
		case err != nil:
			return err
		case batch.Lossy:
			return invalid.Argument("the data may leave out its last examples; make a source without dataset.WithoutShortBatch for this")
		}
		steps++
		err = ops.Run(stepCtx, device, func(s *ops.Scope) error { return use(s.In(ops.Inference), batch) }, ops.WithSeed(0, uint64(steps)))
		if cancellation.Only(stepCtx, err) {
			return interruption{err}
		}
		if err != nil || steps == batches {
			return err
		}
	}
	if steps == 0 {
		return invalid.Argument("the data has no examples")
	}
	return nil
}
