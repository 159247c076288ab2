package train

import (
	"cmp"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/steps"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// Report has the mean of some values over the step's whole batch appear in [Progress.Metrics], with true as 1 and false
// as 0. Call it in a job's Loss, with a value for each example. Anywhere else it does nothing.
func Report(s *ops.Scope, name string, values ops.Handle) {
	r := steps.Attach[reports](s)
	if r == nil || r.metrics == nil {
		return
	}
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

// reports are those of one step.
type reports struct {
	metrics *metrics
	field   ops.Handle // of the current micro-batch
	mu      sync.Mutex
	all     []report
}

type report struct {
	index int
	sum   ops.Handle // on each replica
	count int
}

func (m *metrics) collect(s *ops.Scope) *reports {
	r := cmp.Or(steps.Attach[reports](s), &reports{})
	r.metrics = m
	return r
}

// Finish implements [steps.Participant].
func (r *reports) Finish(error) error {
	for _, report := range r.all {
		report.sum.Release()
	}
	return nil
}

// totals returns the sum and the count of each metric in turn.
func (r *reports) totals(s *ops.Scope) (totals []ops.Handle) {
	sums, counts := make([]ops.Handle, len(r.metrics.names)), make([]int, len(r.metrics.names))
	for i := range sums {
		sums[i] = parallel.Vary(s, ops.Fill(s, tensor.Float64, 0))
	}
	for _, report := range r.all {
		sums[report.index] = ops.Add(s, sums[report.index], report.sum)
		counts[report.index] += report.count
	}
	for i, sum := range parallel.AllReduceAll(s, sums, collective.Sum) {
		totals = append(totals, sum, ops.Fill(s, tensor.Float64, float64(counts[i])))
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
