package train

import (
	"cmp"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/elementary"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// Report has the mean of some values appear among the metrics of a step or an evaluation, with true as 1 and false as 0. Call it
// in a job's Loss, with a value for each example. A WeightedLoss must use [ReportWeighted] instead, so that no metric counts
// padding by oversight. Anywhere else it does nothing.
func Report(s *ops.Scope, name string, values ops.Handle) {
	r := reportsOf(s)
	switch {
	case r == nil:
	case r.metrics.weightedOnly:
		s.Fail("Report", invalid.Argument("the loss has weights and the metric %q has none; give train.ReportWeighted nn.Weigh of its values "+
			"and a mask, the loss's Weights, or ops.Const(s, 1) for their plain mean", name))
	default:
		r.addMean(s, metric{name, plainMean}, values, ops.Handle{})
	}
}

// ReportWeighted is [Report] for a mean over weights, in a Loss or a WeightedLoss. If the values have no weight at all, the
// metric is left out.
func ReportWeighted(s *ops.Scope, name string, values nn.Weighted) {
	if r := reportsOf(s); r != nil {
		r.addMean(s, metric{name, weightedMean}, values.Terms(), values.Weights())
	}
}

// ReportPerplexity is [ReportWeighted] for e to the power of the mean. Give it the cross-entropy of each token, as
// [nn.WeightedCrossEntropy] returns it without label smoothing.
func ReportPerplexity(s *ops.Scope, name string, crossEntropy nn.Weighted) {
	if r := reportsOf(s); r != nil {
		r.addMean(s, metric{name, perplexity}, crossEntropy.Terms(), crossEntropy.Weights())
	}
}

// metrics numbers those that a run or an evaluation has reported.
type metrics struct {
	known        []metric
	weightedOnly bool
	evaluating   bool
}

type metric struct {
	name string
	kind metricKind
}

// A metricKind says how a metric is reported, in words for an error.
type metricKind string

const (
	plainMean      metricKind = "without weights"
	weightedMean   metricKind = "with weights"
	perplexity     metricKind = "as a perplexity"
	areaUnderCurve metricKind = "as an AUC"
	ownLoss        metricKind = "as the job's own loss"
)

// reports are those of one call of the loss.
type reports struct {
	metrics *metrics
	field   ops.Handle
	watch   *span.Watch // nil unless the fields are a part that must not be spanned

	mu     sync.Mutex // guards the rest, and the metrics that are known
	all    []report
	scores []scored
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

// addMean takes a zero Handle as the weights of a plain mean.
func (r *reports) addMean(s *ops.Scope, m metric, terms, weights ops.Handle) {
	added := report{sum: r.keptTotal(s, terms), count: terms.Len()}
	if !weights.IsZero() {
		added.weight = r.keptTotal(s, weights)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	added.index = r.indexOf(s, m)
	r.all = append(r.all, added)
}

// indexOf makes a metric known. It needs the mutex.
func (r *reports) indexOf(s *ops.Scope, m metric) int {
	index := slices.IndexFunc(r.metrics.known, func(other metric) bool { return other.name == m.name })
	if index < 0 {
		index, r.metrics.known = len(r.metrics.known), append(r.metrics.known, m)
	}
	if known := r.metrics.known[index]; known != m {
		s.Fail("Report", invalid.Argument("the metric %q is reported both %s and %s; give them different names", m.name, known.kind, m.kind))
	}
	return index
}

// takeScores leaves it to the caller to release them.
func (r *reports) takeScores() (scores []scored) {
	scores, r.scores = r.scores, nil
	return scores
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
	for _, scores := range r.takeScores() {
		scores.release()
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
		switch sum, denominator := totals[2*i], totals[2*i+1]; {
		case denominator > 0 && known.kind == perplexity:
			means[known.name] = elementary.Exp(sum / denominator)
		case denominator > 0:
			means[known.name] = sum / denominator
		}
	}
	return means
}
