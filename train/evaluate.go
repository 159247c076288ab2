package train

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/invalid"
	jobs "github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// Evaluate returns the mean of a measure over one epoch of the data, with true as 1 and false as 0. It counts each
// example exactly once, whatever the batch size and the number of replicas.
func Evaluate(ctx context.Context, device customdevice.Device, data dataset.Source, m Measure) (float64, error) {
	total, count := 0.0, 0
	err := infer(ctx, device, data, m != nil, func(s *ops.Scope, fields []ops.Handle, _ batch) error {
		values := measure(s, m, fields)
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

// EvaluateWeighted is [Evaluate] for a mean over weights, which has one denominator for the whole epoch.
func EvaluateWeighted(ctx context.Context, device customdevice.Device, data dataset.Source, m WeightedMeasure) (float64, error) {
	total, weight := 0.0, 0.0
	err := infer(ctx, device, data, m != nil, func(s *ops.Scope, fields []ops.Handle, _ batch) error {
		values := measureWeighted(s, m, fields)
		own := ops.Concat(s, 0, ops.Reshape(s, ownTotal(s, values.Terms()), 1), ops.Reshape(s, ownTotal(s, values.Weights()), 1))
		sums, err := readNumbers(s.Context(), parallel.AllReduce(s, own, collective.Sum))
		if err == nil {
			total, weight = total+sums[0], weight+sums[1]
		}
		return err
	})
	if err == nil && weight == 0 {
		err = invalid.Argument("no value has any weight, so there is no mean; check the mask and the ignored label")
	}
	if err != nil {
		return 0, err
	}
	return total / weight, nil
}

// Predict returns what predict gives for every example of one epoch of the data, in the data's order along axis 0.
func Predict(ctx context.Context, device customdevice.Device, data dataset.Source, predict Measure) (*tensor.Tensor, error) {
	var parts []*tensor.Tensor
	rows := 0
	err := infer(ctx, device, data, predict != nil, func(s *ops.Scope, fields []ops.Handle, batch batch) error {
		values := measure(s, predict, fields)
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

// infer runs a step in inference mode for each batch of the first epoch.
func infer(ctx context.Context, device customdevice.Device, data dataset.Source, hasMeasure bool, use func(*ops.Scope, []ops.Handle, batch) error) error {
	if ctx == nil || data == nil || !hasMeasure {
		return invalid.Argument("evaluating and predicting need a context, data and a function")
	}
	steps := 0
	for batch, err := range epochOf(ctx, device, jobs.Evaluating, data, dataset.Cursor{}) {
		if steps++; err != nil {
			return err
		}
		if batch.Lossy {
			return invalid.Argument("the data may leave out its last examples; make a source without dataset.WithoutShortBatch for this")
		}
		err = ops.Run(steady(ctx, device), device, func(s *ops.Scope) error {
			return use(s.In(ops.Inference), batch.shard(s), batch)
		}, ops.WithSeed(0, uint64(steps)))
		if err != nil {
			return err
		}
	}
	if steps == 0 {
		return invalid.Argument("the data has no examples")
	}
	return nil
}

// Correct reports for each example whether its largest logit is at its label. Its mean is the accuracy. An ignored
// label is never correct, so leave those out with [nn.Weigh].
func Correct(s *ops.Scope, logits, labels ops.Handle) ops.Handle {
	predicted, wanted := ops.ArgMax(s, logits, -1), ops.Cast(s, labels, tensor.Int64)
	if s.Err() == nil && (!labels.DType().IsInteger() || !predicted.Type().Fits(wanted.Type())) {
		return s.Fail("Correct", invalid.Argument("the labels are %v, but logits %v need one integer class number for each row", labels.Type(), logits.Type()))
	}
	return ops.Equal(s, predicted, wanted)
}
