package train

import (
	"cmp"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// Report has the mean of some values over the step's whole batch appear in [Progress.Metrics], with true as 1 and false
// as 0. Call it in a job's Loss, with a value for each example. A WeightedLoss must use [ReportWeighted] instead, so that
// no metric counts padding by oversight. Anywhere else it does nothing.
func Report(s *ops.Scope, name string, values ops.Handle) {
	r := reportsOf(s)
	switch {
	case r == nil:
	case r.metrics.weightedOnly:
		s.Fail("Report", invalid.Argument("the loss has weights and the metric %q has none; give train.ReportWeighted nn.Weigh of its values "+
			"and a mask, the loss's Weights, or ops.Const(s, 1) for their plain mean", name))
	default:
		r.add(s, metric{name: name}, report{sum: r.keptTotal(s, values), count: values.Len()})
	}
}

// ReportWeighted is [Report] for a mean over weights, in a Loss or a WeightedLoss. A step in which the values have no
// weight at all leaves the metric out.
func ReportWeighted(s *ops.Scope, name string, values nn.Weighted) {
	if r := reportsOf(s); r != nil {
		r.add(s, metric{name: name, weighted: true}, report{sum: r.keptTotal(s, values.Terms()), weight: r.keptTotal(s, values.Weights())})
	}
}

// metrics numbers those that a run has reported.
type metrics struct {
	known        []metric
	weightedOnly bool
}

type metric struct {
	name     string
	weighted bool
}

// reports are those of one call of the loss.
type reports struct {
	metrics *metrics
	field   ops.Handle
	watch   *span.Watch // nil unless the fields are a part that must not be spanned

	mu  sync.Mutex // guards all, and the metrics that are known
	all []report
}

type report struct {
	index  int
	sum    ops.Handle // on each replica
	weight ops.Handle // on each replica, or zero if count is the denominator
	count  int
}

func (r report) release() {
	r.sum.Release()
	r.weight.Release()
}

// reportsOf returns nil outside a job's loss.
func reportsOf(s *ops.Scope) *reports {
	r := step.Attach[reports]((*step.Scope)(s))
	if r == nil || r.metrics == nil {
		return nil
	}
	return r
}

func (r *reports) keptTotal(s *ops.Scope, values ops.Handle) ops.Handle {
	r.watch.Use(step.Handle(values))
	return s.Keep(ownTotal(s, unreduced(s, "Report", values, r.field)))
}

func (r *reports) add(s *ops.Scope, m metric, added report) {
	r.mu.Lock()
	defer r.mu.Unlock()
	added.index = slices.IndexFunc(r.metrics.known, func(other metric) bool { return other.name == m.name })
	if added.index < 0 {
		added.index, r.metrics.known = len(r.metrics.known), append(r.metrics.known, m)
	}
	if r.metrics.known[added.index] != m {
		s.Fail("Report", invalid.Argument("the metric %q is reported both with weights and without; give them different names", m.name))
	}
	r.all = append(r.all, added)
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
		report.release()
	}
	r.all = nil
}

// A tally has each replica's sum and then the denominator, for each metric in turn. That is the whole batch's count, which
// is mirrored, or each replica's weight.
type tally []ops.Handle

// addTo moves the reports into a copy of the tally.
func (r *reports) addTo(s *ops.Scope, t tally) tally {
	t = slices.Clone(t)
	for _, report := range r.all {
		for len(t) <= 2*report.index {
			t = append(t, parallel.Vary(s, ops.Fill(s, tensor.Float64, 0)), ops.Fill(s, tensor.Float64, 0))
		}
		weight := report.weight
		if weight.IsZero() {
			weight = ops.Fill(s, tensor.Float64, float64(report.count))
		}
		sum, denominator := &t[2*report.index], &t[2*report.index+1]
		*sum = ops.Add(s, *sum, report.sum)
		*denominator = ops.Add(s, *denominator, weight)
		report.release()
	}
	r.all = nil
	return t
}

// totals returns the tally with its sums over all replicas.
func (t tally) totals(s *ops.Scope) []ops.Handle {
	var sums []ops.Handle
	var places []int
	for i, h := range t {
		if h.Type().Kind == customdevice.PerDevice {
			sums, places = append(sums, h), append(places, i)
		}
	}
	totals := slices.Clone(t)
	for i, sum := range parallel.AllReduceAll(s, sums, collective.Sum) {
		totals[places[i]] = sum
	}
	return totals
}

func (m *metrics) means(totals []float64) map[string]float64 {
	if len(totals) == 0 {
		return nil
	}
	means := map[string]float64{}
	for i, known := range m.known[:len(totals)/2] {
		if sum, denominator := totals[2*i], totals[2*i+1]; denominator > 0 {
			means[known.name] = sum / denominator
		}
	}
	return means
}
