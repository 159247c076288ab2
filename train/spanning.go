package train

import (
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
)

// measureWatched is measureLoss, but fails if the results or the metrics depend on an op that spans the part's examples.
func (w *work) measureWatched(s *ops.Scope, reports *reports, fields []ops.Handle) (losses, weights ops.Handle, _ *span.Doubt) {
	watch := span.Start((*step.Scope)(s), step.Handles(fields))
	defer watch.Stop()
	reports.watch = watch
	losses, weights = w.job.measureLoss(s, fields)
	watch.Use(step.Handle(losses))
	watch.Use(step.Handle(weights))
	cause, doubt := watch.Result()
	if cause != "" {
		return s.Fail("MicroBatch", errSpans(cause)), weights, nil
	}
	return losses, weights, doubt
}

// doubts are those that Go has made constants of what it learned about a part.
type doubts struct {
	latest  *span.Doubt     // about the part that the loss saw last
	first   *span.Doubt     // of those of this step that come from a read
	parts   int             // of this step
	repeats int             // how many of those have read what the first did
	cleared map[string]bool // the causes whose doubts were unfounded
}

func (d *doubts) begin(parts int) { d.latest, d.first, d.parts = nil, nil, parts }

// settleDoubt fails the step if the loss has made constants of what Go learned about the part.
func (w *work) settleDoubt(s *ops.Scope, fields []ops.Handle) {
	doubt := w.doubts.latest
	w.doubts.latest = nil
	if doubt == nil || s.Err() != nil {
		return
	}
	if doubt.OnlyRows && w.followsRows(s, doubt, fields) || !doubt.OnlyRows && w.doubts.followsRead(doubt) {
		s.Fail("MicroBatch", errSpans(doubt.Cause))
	}
}

// followsRead compares a part with the first of its step. If all have read the same, that cannot tell; then only a
// mean is sure to be the whole batch's.
func (d *doubts) followsRead(doubt *span.Doubt) bool {
	if d.first == nil || d.first.Cause != doubt.Cause {
		d.first, d.repeats = doubt, 0
	}
	if !doubt.SameConstants(d.first) {
		return true
	}
	if doubt.Read == d.first.Read {
		d.repeats++
	} else {
		d.cleared[doubt.Cause] = true
	}
	return d.repeats == d.parts && !doubt.OnlyMeans && !d.cleared[doubt.Cause]
}

// followsRows records the loss for twice the rows, and compares. A loss that can only run eagerly gives no evidence.
func (w *work) followsRows(s *ops.Scope, doubt *span.Doubt, fields []ops.Handle) bool {
	if !w.doubts.cleared[doubt.Cause] {
		other, err := w.doubtForMoreRows(s, fields)
		w.doubts.cleared[doubt.Cause] = err != nil || doubt.SameConstants(other)
	}
	return !w.doubts.cleared[doubt.Cause]
}

func (w *work) doubtForMoreRows(s *ops.Scope, fields []ops.Handle) (doubt *span.Doubt, err error) {
	defer guard.Recover(&err) // a loss that is meant to run eagerly may not expect a read to fail
	_, err = function.New("more rows", func(s *ops.Scope, fields []ops.Handle) []ops.Handle {
		for i, field := range fields {
			fields[i] = ops.Concat(s, 0, field, field)
		}
		_, _, doubt = w.measureWatched(s, w.metrics.collect(s, fields[0]), fields)
		return nil
	}).Graph(s, fields...)
	return doubt, err
}

func errSpans(cause string) error {
	return invalid.Argument("the loss or a metric depends on %w, which spans one micro-batch and not the whole batch; "+
		"for a mean over weights or a mask, give nn.Weigh of them to the job's WeightedLoss or to train.ReportWeighted; "+
		"otherwise put such values in a field of the data, raise MicroBatch to the batch's size, or set AllowPartStatistics if that is meant", span.Error{Cause: cause})
}
