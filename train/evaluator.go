package train

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/internal/txn"
	"github.com/lockstep/lockstep/ops"
)

// lossName is that of the job's own loss among the metrics of an evaluation.
const lossName = "loss"

// Evaluate runs the job's loss in inference mode over one epoch of the data, and changes no variable. It returns the mean loss as
// "loss", and each metric that the loss reports. Each is that of all the examples together, whatever the batch size and the
// number of replicas. A mean that has no weight at all is left out, or is an error if it is the loss.
//
// Of the job it needs only the loss, and the Device or the Optimizer. It heeds MicroBatch.
func (job Job) Evaluate(ctx context.Context, data dataset.Source) (map[string]float64, error) {
	if err := job.checkLoss(); err != nil {
		return nil, err
	}
	if job.Device == nil && job.Optimizer != nil && len(job.Optimizer.Parameters()) > 0 {
		job.Device = job.Optimizer.Parameters()[0].Device()
	}
	if job.Device == nil || job.MicroBatch < 0 {
		return nil, invalid.Argument("to evaluate, a job needs a Device or an Optimizer, and a MicroBatch that is not negative")
	}
	return newEvaluator(&job).evaluate(ctx, data)
}

// An evaluator adds up a job's loss and metrics over one pass through some data.
type evaluator struct {
	job      *Job
	prepare  func(*ops.Scope) // may assign other weights for one step; or nil
	metrics  metrics
	totals   []float64 // as a tally has them
	rankings map[string]*ranking
}

func newEvaluator(job *Job) *evaluator {
	return &evaluator{job: job, metrics: metrics{weightedOnly: job.WeightedLoss != nil, evaluating: true}, rankings: map[string]*ranking{}}
}

func (e *evaluator) evaluate(ctx context.Context, data dataset.Source) (map[string]float64, error) {
	if err := e.run(ctx, data, allBatches); err != nil {
		return nil, err
	}
	values := e.metrics.means(e.totals)
	if _, found := values[lossName]; !found {
		return nil, invalid.Argument("no value has any weight, so there is no mean; check the mask and the ignored label")
	}
	for name, r := range e.rankings {
		if area, defined := r.area(); defined {
			values[name] = area
		}
	}
	return values, nil
}

func (e *evaluator) names() (names []string) {
	for _, m := range e.metrics.known {
		names = append(names, m.name)
	}
	slices.Sort(names)
	return names
}

// run adds up to the given number of batches.
func (e *evaluator) run(ctx context.Context, data dataset.Source, batches int) error {
	return infer(ctx, e.job.Device, data, batches, func(s *ops.Scope, b batch) error {
		defer txn.Discard((*step.Scope)(s)) // also whatever the loss assigns, or the job would depend on when it is validated
		if e.prepare != nil {
			e.prepare(s)
		}
		count := b.parts(e.job.MicroBatch)
		if count == 1 {
			return e.add(s, b.shard(s))
		}
		b, parts, err := b.split(s, count)
		if err != nil {
			return err
		}
		for p := range parts {
			s.Tidy(func(s *ops.Scope) []ops.Handle {
				err = e.add(p.scope(s), b.shardPart(s, p))
				return nil
			})
			if err != nil {
				break
			}
		}
		return err
	})
}

func (e *evaluator) add(s *ops.Scope, fields []ops.Handle) error {
	if s.Err() != nil {
		return s.Err()
	}
	reports := e.metrics.collect(s, fields[0])
	losses, weights := e.job.measureLoss(s, fields)
	reports.addMean(s, metric{lossName, ownLoss}, losses, weights)
	totals, err := readNumbers(s.Context(), vectorOf(s, reports.addTo(s, nil).totals(s)))
	if err != nil {
		return err
	}
	for i, total := range totals {
		if i == len(e.totals) {
			e.totals = append(e.totals, 0)
		}
		e.totals[i] += total
	}
	for _, scored := range reports.takeScores() {
		if e.rankings[scored.name] == nil {
			e.rankings[scored.name] = &ranking{}
		}
		if err == nil {
			err = e.rankings[scored.name].add(s.Context(), scored)
		}
		scored.release()
	}
	return err
}
