package train

import (
	"cmp"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// Report has the mean of some values over the step's whole batch appear in [Progress.Metrics], with true as 1 and false
// as 0. Call it in a job's Loss, with a value for each example. Anywhere else it does nothing.
func Report(s *ops.Scope, name string, values ops.Handle) {
	r := step.Attach[reports]((*step.Scope)(s))
	if r == nil || r.metrics == nil {
		return
	}
	r.watch.Use(step.Handle(values))
	sum := s.Keep(ops.Sum(s, ops.Cast(s, unreduced(s, "Report", values, r.field), tensor.Float64)))
	r.mu.Lock()
	defer r.mu.Unlock()
	index := slices.Index(r.metrics.names, name)
	if index < 0 {
		index, r.metrics.names = len(r.metrics.names), append(r.metrics.names, name)
	}
	r.all = append(r.all, report{index, sum, values.Len()})
}

// metrics numbers the names that a run has reported.
type metrics struct{ names []string }

// reports are those of one call of the loss.
type reports struct {
	metrics *metrics
	field   ops.Handle
	watch   *span.Watch // nil unless the fields are a part that must not be spanned

	mu  sync.Mutex // guards all, and the metrics' names
	all []report
}

type report struct {
	index int
	sum   ops.Handle // on each replica
	count int
}

// collect has the step's reports be of the given field from here on.
func (m *metrics) collect(s *ops.Scope, field ops.Handle) *reports {
	r := cmp.Or(step.Attach[reports]((*step.Scope)(s)), &reports{})
	r.metrics, r.field, r.watch = m, field, nil
	return r
}

// Finish implements [step.Participant].
func (r *reports) Finish(error) {
	for _, report := range r.all {
		report.sum.Release()
	}
	r.all = nil
}

// A tally has each replica's sum and then the count, for each metric in turn.
type tally []ops.Handle

// addTo moves the reports into a copy of the tally.
func (r *reports) addTo(s *ops.Scope, t tally) tally {
	t = slices.Clone(t)
	for _, report := range r.all {
		for len(t) <= 2*report.index {
			t = append(t, parallel.Vary(s, ops.Fill(s, tensor.Float64, 0)), ops.Fill(s, tensor.Float64, 0))
		}
		sum, count := &t[2*report.index], &t[2*report.index+1]
		*sum = ops.Add(s, *sum, report.sum)
		*count = ops.Add(s, *count, ops.Fill(s, tensor.Float64, float64(report.count)))
		report.sum.Release()
	}
	r.all = nil
	return t
}

// totals returns the tally with its sums over all replicas.
func (t tally) totals(s *ops.Scope) []ops.Handle {
	var sums []ops.Handle
	for pair := range slices.Chunk(t, 2) {
		sums = append(sums, pair[0])
	}
	totals := slices.Clone(t)
	for i, sum := range parallel.AllReduceAll(s, sums, collective.Sum) {
		totals[2*i] = sum
	}
	return totals
}

func (m *metrics) means(totals []float64) map[string]float64 {
	if len(totals) == 0 {
		return nil
	}
	means := map[string]float64{}
	for i, name := range m.names[:len(totals)/2] {
		if sum, count := totals[2*i], totals[2*i+1]; count > 0 {
			means[name] = sum / count
		}
	}
	return means
}
