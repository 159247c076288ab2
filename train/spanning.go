package train

import (
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/ops"
)

// measureWatched gives a part's losses, unless they or the metrics depend on a collective over its examples.
func (w *work) measureWatched(s *ops.Scope, reports *reports, fields []ops.Handle) (ops.Handle, *span.Doubt) {
	watch := span.Start(s, fields)
	defer watch.Stop()
	reports.watch = watch
	losses := measure(s, w.job.Loss, fields)
	watch.Use(losses)
	collective, doubt := watch.Result()
	if collective != "" {
		return s.Fail("MicroBatch", errSpans(collective)), nil
	}
	return losses, doubt
}

// settleDoubt fails the step if the loss has made constants of what Go learned about the part. To tell, it records
// the loss for twice the rows.
func (w *work) settleDoubt(s *ops.Scope, fields []ops.Handle) {
	doubt := w.doubt
	w.doubt = nil
	if doubt == nil || w.cleared[doubt.Cause] || s.Err() != nil {
		return
	}
	if doubt.OnlyRows {
		other, err := w.doubtForMoreRows(s, fields)
		w.cleared[doubt.Cause] = err == nil && doubt.SameConstants(other)
	}
	if !w.cleared[doubt.Cause] {
		s.Fail("MicroBatch", errSpans(doubt.Cause))
	}
}

func (w *work) doubtForMoreRows(s *ops.Scope, fields []ops.Handle) (doubt *span.Doubt, err error) {
	defer guard.Recover(&err) // a loss that is meant to run eagerly may not expect a read to fail
	_, err = function.New("more rows", func(s *ops.Scope, fields []ops.Handle) []ops.Handle {
		for i, field := range fields {
			fields[i] = ops.Concat(s, 0, field, field)
		}
		_, doubt = w.measureWatched(s, w.metrics.collect(s, fields[0]), fields)
		return nil
	}).Graph(s, fields...)
	return doubt, err
}

func errSpans(cause string) error {
	return invalid.Argument("the loss or a metric depends on %s, which spans one micro-batch and not the whole batch; "+
		"put such weights in a field of the data, raise MicroBatch to the batch's size, or set AllowPartStatistics if that is meant", cause)
}
