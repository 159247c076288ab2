package train

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// Evaluate returns the mean of a measure over one epoch of the data, with true as 1 and false as 0. It counts each
// example exactly once, whatever the batch size and the number of replicas.
func Evaluate(ctx context.Context, device customdevice.Device, data dataset.Source, m Measure) (float64, error) {
	if data == nil || m == nil {
		return 0, invalid("Evaluate needs data and a measure")
	}
	total, count := 0.0, 0
	for batch, err := range data.Epoch(ctx, 0) {
		if err != nil {
			return 0, err
		}
		err = ops.Run(ctx, device, func(s *ops.Scope) error {
			values := ops.Cast(s, measure(s, m, shard(s, batch)), tensor.Float64)
			sum, err := readNumber(ctx, parallel.Sum(s, values))
			total, count = total+sum, count+values.Len()
			return err
		})
		if err != nil {
			return 0, err
		}
	}
	if count == 0 {
		return 0, invalid("there are no examples to evaluate")
	}
	return total / float64(count), nil
}

// Correct reports for each example whether its largest logit is at its label. Its mean is the accuracy.
func Correct(s *ops.Scope, logits, labels ops.Handle) ops.Handle {
	predicted, wanted := ops.ArgMax(s, logits, -1), ops.Cast(s, labels, tensor.Int64)
	if s.Err() == nil && (!labels.DType().IsInteger() || !predicted.Type().Fits(wanted.Type())) {
		return s.Fail("Correct", invalid("the labels are %v, but logits %v need one integer class number for each row", labels.Type(), logits.Type()))
	}
	return ops.Equal(s, predicted, wanted)
}
