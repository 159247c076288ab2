package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/train"
)

// validationFlags say what a run measures as it trains, and what it does about that.
type validationFlags struct {
	metrics                          []string
	watch, tensorboard               string
	validateEvery, patience, plateau int
	plateauFactor, average           float64
	keepBest                         bool
}

// validationFlagNames are those that need test data.
var validationFlagNames = []string{"metrics", "validate-every", "watch", "keep-best", "patience", "plateau"}

// The names of metrics. That of a top-k accuracy is topPrefix and then k.
const (
	accuracy   = "accuracy"
	auc        = "auc"
	perplexity = "perplexity"
	topPrefix  = "top-"
)

func (f *validationFlags) addTo(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringSliceVar(&f.metrics, "metrics", nil, "`metrics` besides the loss and the accuracy, with commas between: auc, perplexity, or one such as top-5")
	flags.IntVar(&f.validateEvery, "validate-every", 0, "`steps` between validations (default one epoch)")
	flags.StringVar(&f.watch, "watch", "loss", "the `metric` that says whether the model has improved")
	flags.BoolVar(&f.keepBest, "keep-best", false, "end with the weights of the best validation, in place of the last step's")
	flags.IntVar(&f.patience, "patience", 0, "stop after so many `validations` in a row without improvement")
	flags.IntVar(&f.plateau, "plateau", 0, "lower the learning rate after so many `validations` without improvement")
	flags.Float64Var(&f.plateauFactor, "plateau-factor", 0.1, "what --plateau multiplies the rate by")
	flags.Float64Var(&f.average, "average", 0, "validate and end with a moving average of the weights that has this `decay`, such as 0.999")
	flags.StringVar(&f.tensorboard, "tensorboard", "", "`folder` to write curves of the loss, the rate, the speed and the metrics to")
}

func (f *trainFlags) validationRules() []rule {
	const choices = "loss; for a cross-entropy also accuracy or auc; and for one over classes also perplexity, or one such as top-5"
	return []rule{
		{"metrics", !slices.ContainsFunc(f.metrics, func(name string) bool { return !f.hasMetric(name) }), choices},
		{"watch", f.hasMetric(f.watch), choices},
		{"validate-every", f.validateEvery >= 1, "1 or more"},
		{"patience", f.patience >= 1, "1 or more"},
		{"plateau", f.plateau >= 1, "1 or more"},
		{"plateau-factor", f.plateau > 0 && 0 < f.plateauFactor && f.plateauFactor < 1, "above 0 and below 1, and come with --plateau"},
		{"average", 0 < f.average && f.average <= 1, "above 0 and at most 1"},
		{"tensorboard", f.tensorboard != "", "a folder"},
	}
}

func (f *trainFlags) hasMetric(name string) bool {
	switch name {
	case "loss":
		return true
	case accuracy, auc:
		return f.loss == crossEntropy || f.loss == binaryCrossEntropy
	}
	return f.loss == crossEntropy && (name == perplexity || topOf(name) > 0)
}

// topOf returns the k of a top-k accuracy, or 0.
func topOf(metric string) int {
	k, _ := strconv.Atoi(strings.TrimPrefix(metric, topPrefix))
	if metric != topPrefix+strconv.Itoa(k) {
		return 0
	}
	return k
}

// extraMetrics returns those that the flags ask for besides the loss and the accuracy, each once.
func (f *validationFlags) extraMetrics() []string {
	names := slices.Compact(slices.Sorted(slices.Values(append(slices.Clone(f.metrics), f.watch))))
	return slices.DeleteFunc(names, func(name string) bool { return name == "" || name == "loss" || name == accuracy })
}

// newValidation leaves the test set of IDX files for the end, unless some flag has a use for it before.
func (t *trainer) newValidation() (v train.Validation, err error) {
	isWanted := t.validation != "" || t.tensorboard != "" || t.keepBest || t.validateEvery > 0 || t.patience > 0 || t.plateau > 0
	if t.test.open == nil || !isWanted {
		return v, nil
	}
	v = train.Validation{Every: t.validateEvery, Maximize: t.watch, KeepBest: t.keepBest, Patience: t.patience}
	if t.watch == "loss" || t.watch == perplexity {
		v.Minimize, v.Maximize = t.watch, ""
	}
	if t.plateau > 0 {
		v.Plateau = train.Plateau{Patience: t.plateau, Factor: t.plateauFactor}
	}
	v.Data, err = t.testBatches(t.test)
	return v, err
}

// report gives the job its metrics. A training step has them only for curves, since they take some of its time.
func (t *trainer) report(s *ops.Scope, predictions, targets ops.Handle, mean func(comparison) nn.Weighted) {
	objective := objectives[t.loss]
	if objective.correct == nil || s.Mode() == ops.Training && t.tensorboard == "" {
		return
	}
	train.ReportWeighted(s, accuracy, mean(objective.correct))
	for _, name := range t.extraMetrics() {
		switch name {
		case perplexity:
			train.ReportPerplexity(s, name, mean(objective.loss))
		case auc:
			t.reportAUC(s, predictions, targets)
		default:
			train.ReportWeighted(s, name, mean(func(s *ops.Scope, logits, targets ops.Handle) ops.Handle {
				return train.CorrectInTop(s, logits, classesOf(s, targets), topOf(name))
			}))
		}
	}
}

func (t *trainer) reportAUC(s *ops.Scope, logits, targets ops.Handle) {
	shape, _ := logits.Shape()
	switch {
	case s.Err() != nil:
	case t.loss == binaryCrossEntropy:
		train.ReportAUC(s, auc, logits, isPositive(s, targets))
	case shape[len(shape)-1] == 2:
		train.ReportAUC(s, auc, ops.Sub(s, ops.Slice(s, logits, -1, 1, 2), ops.Slice(s, logits, -1, 0, 1)), classesOf(s, targets))
	default:
		s.Fail("auc", misfitError{fmt.Errorf("the model has %d classes, and an AUC needs two; choose another metric", shape[len(shape)-1])})
	}
}
