package train

import (
	"cmp"
	"context"
	"errors"
	"math"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/invalid"
	jobs "github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

var errSkipped = errors.New("the step is skipped")

func (r *run) step(ctx context.Context, batch batch) error {
	rate, parts := r.rate(), batch.parts(r.job.MicroBatch)
	averages := r.job.Average.includes(r.Steps + 1)
	checked := r.mustCheck(batch, parts)
	if checked {
		r.work.recheck()
	}
	var outcome []float64
	err := ops.Run(ctx, r.job.Device, func(s *ops.Scope) (err error) {
		if err := r.checkStep(batch, rate); err != nil {
			return err
		}
		result := r.work.issue(s.In(ops.Training), batch, parts, rate)
		if averages {
			r.updateAverage(s)
		}
		if checked && s.Err() == nil {
			if err := r.work.verify(ctx); err != nil {
				return err
			}
		}
		if outcome, err = readNumbers(ctx, result); err != nil {
			return err
		}
		return cmp.Or(r.checkAllSaved(s), r.checkFinite(outcome))
	}, ops.WithSeed(r.job.Seed, uint64(r.Steps)))
	if !r.work.eager && isUntraceable(err) {
		if err := r.verify(ctx); err != nil {
			return err
		}
		r.work.stopTracing()
		return r.step(ctx, batch)
	}
	switch {
	case errors.Is(err, errSkipped):
		r.Skipped++
	case err != nil:
		return err
	case averages:
		r.averaged++
	}
	if r.taken == 0 && r.job.Sparse && !r.work.hasTables && jobs.IsFirst(jobs.Processes(r.job.Device)) {
		r.logger().WarnContext(ctx, "no gradient is sparse: a parameter gets one only if the loss does nothing with it but look up rows")
	}
	r.taken++
	r.Rate = rate
	r.Steps, r.Examples, r.Epoch, r.BatchSize, r.cursor = r.Steps+1, r.Examples+batch.examples, r.cursor.Epoch, batch.examples, batch.Next
	r.Loss, r.Weight, r.GradientNorm, r.Metrics = outcome[lossAt], outcome[weightAt], outcome[normAt], r.work.metrics.means(outcome[metricsAt:])
	return nil
}

// isUntraceable goes by the text, which is all that the other processes get of an error. They must turn eager too.
func isUntraceable(err error) bool {
	return err != nil && strings.Contains(err.Error(), function.ErrUntraceable.Error())
}

// mustCheck reports whether the next step is to compare all traces with the loss. Go values tend to change between
// epochs. A step that is saved or ends the job checks before AfterStep, which may then change them without harm.
func (r *run) mustCheck(b batch, parts int) bool {
	next, every := r.Steps+1, r.job.CheckpointEvery
	if r.cursor.Examples == 0 || next == r.job.Steps || every > 0 && next%every == 0 {
		return true
	}
	// A step of several parts makes many calls, so its traces would not notice by themselves that it is the second.
	if parts > 1 && r.taken < 2 {
		return true
	}
	data, known := r.job.Data.(interface{ Len() int })
	if !known || r.cursor.Epoch != r.job.Epochs-1 {
		return false
	}
	left := data.Len() - b.Next.Examples
	return left == 0 || b.Lossy && left < b.Next.Examples-r.cursor.Examples
}

// verify fails in every process if a step so far may have run a stale trace in one.
func (r *run) verify(ctx context.Context) error {
	return jobs.Agree(ctx, jobs.Processes(r.job.Device), jobs.Traces, "", r.work.verify(ctx))
}

func (r *run) checkStep(batch batch, rate float64) error {
	if !isFiniteAndNotNegative(rate) {
		return invalid.Argument("the schedule gives a learning rate of %v; it must be a finite number, 0 or more, from a schedule of at least one step", rate)
	}
	if !batch.filler && (batch.Next.Epoch != r.cursor.Epoch || batch.Next.Examples <= r.cursor.Examples) {
		return invalid.Argument("the batch's Next cursor is %+v, which does not follow %+v; a source must set it, so that the job can resume", batch.Next, r.cursor)
	}
	jobs.Of(r.job.Device).Claim(jobs.LearningRate, strconv.FormatFloat(rate, 'g', -1, 64))
	return nil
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

func readNumbers(ctx context.Context, x ops.Handle) ([]float64, error) {
	t, err := x.Read(ctx)
	if err != nil {
		return nil, err
	}
	return tensor.View[float64](t)
}
