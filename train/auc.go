package train

import (
	"context"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// ReportAUC has the area under the ROC curve appear among the metrics of a [Validation] or of [Job.Evaluate]. Call it in the job's
// loss, with a score for each label; in a training step, and anywhere else, it does nothing. The scores may be logits or
// probabilities. A label is 0 or 1, or [nn.IgnoredLabel] to leave it out.
//
// The area is exact: it is the share of all pairs of a 1 and a 0 in which the 1 has the higher score, with a tie as half. For that,
// each process holds all the scores, at 8 bytes each. If the labels are all the same there is no area, and the metric is left out.
func ReportAUC(s *ops.Scope, name string, scores, labels ops.Handle) {
	r := reportsOf(s)
	if r == nil || !r.metrics.evaluating {
		return
	}
	scores, labels = unreduced(s, "ReportAUC", scores, r.field), unreduced(s, "ReportAUC", labels, r.field)
	if s.Err() == nil && scores.Len() != labels.Len() {
		s.Fail("ReportAUC", invalid.Argument("the scores are %v and the labels %v; give one score for each label, that of class 1", scores.Type(), labels.Type()))
	}
	gathered := func(x ops.Handle) ops.Handle { return s.Keep(parallel.AllGather(s, ops.Cast(s, x, tensor.Float64))) }
	added := scored{name, gathered(scores), gathered(labels)}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.indexOf(s, metric{name, areaUnderCurve})
	r.scores = append(r.scores, added)
}

// scored are the kept operands of one [ReportAUC], from all replicas.
type scored struct {
	name           string
	scores, labels ops.Handle
}

func (s scored) release() {
	s.scores.Release()
	s.labels.Release()
}

// A ranking has the scores of an evaluation, by their labels.
type ranking struct {
	negatives, positives []float64
	hasNaN               bool
}

func (r *ranking) add(ctx context.Context, s scored) error {
	scores, err := readNumbers(ctx, s.scores)
	if err != nil {
		return err
	}
	labels, err := readNumbers(ctx, s.labels)
	if err != nil {
		return err
	}
	for i, label := range labels {
		switch label {
		case nn.IgnoredLabel:
			continue
		case 0:
			r.negatives = append(r.negatives, scores[i])
		case 1:
			r.positives = append(r.positives, scores[i])
		default:
			return invalid.Argument("the metric %q has the label %v; an AUC takes labels of 0 and 1", s.name, label)
		}
		r.hasNaN = r.hasNaN || math.IsNaN(scores[i])
	}
	return nil
}

func (r *ranking) area() (_ float64, defined bool) {
	if len(r.negatives) == 0 || len(r.positives) == 0 {
		return 0, false
	}
	if r.hasNaN {
		return math.NaN(), true
	}
	slices.Sort(r.negatives)
	slices.Sort(r.positives)
	var halves uint64       // two for each pair that is in order, and one for a tie
	below, notAbove := 0, 0 // negatives, beside the current positive
	for _, score := range r.positives {
		for below < len(r.negatives) && r.negatives[below] < score {
			below++
		}
		for notAbove < len(r.negatives) && r.negatives[notAbove] <= score {
			notAbove++
		}
		halves += uint64(below + notAbove)
	}
	return float64(halves) / (2 * float64(len(r.negatives)) * float64(len(r.positives))), true
}
