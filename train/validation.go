package train

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/invalid"
)

// Validation has a job evaluate itself as it trains, as [Job.Evaluate] does, and act on one of the metrics. The zero value
// means no validation.
//
// A job that ends between two validations has one more. That may find the best weights, but it does not count toward any
// patience. So a job that is then made longer has the bits of one that never ended.
//
// A validation that fails, as on a damaged file, ends the job. A job with Checkpoints first saves its last step.
type Validation struct {
	// Data has the fields of the job's own. Its first epoch is used each time.
	Data dataset.Source
	// Every is the number of steps from one validation to the next. With 0, there is one after each epoch.
	Every int

	// Minimize or Maximize names the metric that says whether the model has improved. The default is to minimize "loss".
	Minimize, Maximize string
	// MinImprovement is a margin: an improvement must beat the best value by more than this. A NaN is never an improvement.
	MinImprovement float64

	// KeepBest has the job end with the weights of its best validation, in place of its last. It holds a copy of them.
	KeepBest bool
	// Patience ends the job after so many validations in a row without improvement. Unlike a job that [ErrStop] has ended, it stays
	// finished when it is run again, unless its Patience has been raised.
	Patience int
	// Plateau lowers the learning rate when the model stops improving.
	Plateau Plateau

	_ [0]func() // so that it is not comparable, and may gain any field
}

// A Plateau multiplies the rates of a job's Schedule by a factor whenever the model has not improved for a while. The zero
// value never does.
type Plateau struct {
	Patience int     // the validations without improvement, since the best one or the last cut, that lead to a cut
	Factor   float64 // above 0 and below 1; the default is 0.1
	MinRate  float64 // no cut takes the rate below it
}

const defaultPlateauFactor = 0.1

// An Evaluation is the result of one validation.
type Evaluation struct {
	Step    int                // the steps that the job had taken; 0 if there has been no validation
	Metrics map[string]float64 // "loss", and those that the loss has reported
}

func (v Validation) check() error {
	factor := cmp.Or(v.Plateau.Factor, defaultPlateauFactor)
	switch {
	case v.Data == nil && !reflect.ValueOf(v).IsZero():
		return invalid.Argument("the job's Validation has no Data; give it examples that the job does not train on")
	case v.Minimize != "" && v.Maximize != "":
		return invalid.Argument("the Validation is to minimize %q and to maximize %q; choose one", v.Minimize, v.Maximize)
	case v.Every < 0 || v.Patience < 0 || v.Plateau.Patience < 0:
		return invalid.Argument("the Validation's Every is %d, its Patience %d and its Plateau's %d; none may be negative", v.Every, v.Patience, v.Plateau.Patience)
	case !isFiniteAndNotNegative(v.MinImprovement) || !isFiniteAndNotNegative(v.Plateau.MinRate):
		return invalid.Argument("MinImprovement is %v and MinRate %v; each must be a finite number, 0 or more", v.MinImprovement, v.Plateau.MinRate)
	case !(factor > 0 && factor < 1):
		return invalid.Argument("the Plateau's Factor is %v; it must be above 0 and below 1", factor)
	case v.Plateau.Patience == 0 && v.Plateau != Plateau{}:
		return invalid.Argument("the Plateau has no Patience; say after how many validations without improvement the rate is to fall")
	}
	return nil
}

func (v Validation) watched() string { return cmp.Or(v.Maximize, v.Minimize, lossName) }

// goal says what counts as an improvement. Checkpoints hold it.
func (v Validation) goal() string {
	switch {
	case v.Data == nil:
		return ""
	case v.Maximize != "":
		return "maximize " + v.Maximize
	}
	return "minimize " + v.watched()
}

// improves reports whether an evaluation beats the best so far.
func (v Validation) improves(e, best Evaluation) bool {
	value := e.Metrics[v.watched()]
	if best.Step == 0 {
		return !math.IsNaN(value)
	}
	gain := best.Metrics[v.watched()] - value
	if v.Maximize != "" {
		gain = -gain
	}
	return gain > v.MinImprovement
}

// A plateau is what a job's validations have left for later steps, besides the evaluations in its Progress. Checkpoints hold it.
type plateau struct {
	SinceBest  int     `json:"since_best"` // validations
	SinceCut   int     `json:"since_cut"`  // of those, the ones since the rate was last cut
	RateFactor float64 `json:"rate_factor"`
}

func (p *plateau) count(improved bool, rule Plateau) {
	if improved {
		p.SinceBest, p.SinceCut = 0, 0
		return
	}
	p.SinceBest++
	p.SinceCut++
	if rule.Patience > 0 && p.SinceCut >= rule.Patience {
		p.SinceCut = 0
		p.RateFactor *= cmp.Or(rule.Factor, defaultPlateauFactor)
	}
}

// rate returns that of the next step. A schedule that gives a bad one is left for the step to explain.
func (r *run) rate() float64 {
	scheduled := r.job.Schedule(r.Steps)
	if !isFiniteAndNotNegative(scheduled) {
		return scheduled
	}
	return max(scheduled*r.plateau.RateFactor, min(scheduled, r.job.Validation.Plateau.MinRate))
}

func (r *run) isOutOfPatience() bool {
	return r.job.Validation.Patience > 0 && r.plateau.SinceBest >= r.job.Validation.Patience
}

// isUnvalidated reports whether the job has a Validation that has not seen the last step.
func (r *run) isUnvalidated() bool {
	return r.job.Validation.Data != nil && r.Validation.Step != r.Steps
}

func (r *run) validationIsDue() bool {
	every := r.job.Validation.Every
	return every > 0 && r.Steps%every == 0 && r.isUnvalidated()
}

// tryValidation evaluates one batch, so that a mistake shows before the first step and not after the first epoch.
func (r *run) tryValidation(ctx context.Context) error {
	if r.job.Validation.Data == nil {
		return nil
	}
	e := r.newEvaluator()
	err := e.run(ctx, r.job.Validation.Data, 1)
	if err != nil {
		return fmt.Errorf("validating: %w", err)
	}
	if names := e.names(); !slices.Contains(names, r.job.Validation.watched()) {
		return invalid.Argument("the Validation is to %s, but the metrics are %q; name one of those, or have the loss call train.Report", r.job.Validation.goal(), names)
	}
	return nil
}

func (r *run) newEvaluator() *evaluator {
	e := newEvaluator(&r.job)
	if r.averaged > 0 {
		e.prepare = r.average.replaceOriginals
	}
	return e
}

// evaluate changes nothing. It also says whether the result is the best so far.
func (r *run) evaluate(ctx context.Context) (_ Evaluation, improved bool, _ error) {
	v, result := r.job.Validation, Evaluation{Step: r.Steps}
	err := r.retry(steady(ctx, r.job.Device), func() (err error) {
		result.Metrics, err = r.newEvaluator().evaluate(ctx, v.Data)
		return err
	})
	if _, found := result.Metrics[v.watched()]; err == nil && !found {
		err = invalid.Argument("the data give no value to %s, only to %q; a mean needs some weight, and an AUC needs labels of both 0 and 1",
			v.watched(), slices.Sorted(maps.Keys(result.Metrics)))
	}
	if err != nil {
		return result, false, r.validationFailed(ctx, err)
	}
	return result, v.improves(result, r.Best), nil
}

// validationFailed saves the last step, which is whole. Otherwise one bad example would cost all the training since the last checkpoint.
func (r *run) validationFailed(ctx context.Context, err error) error {
	err = fmt.Errorf("validating after step %d: %w", r.Steps, err)
	r.interrupted = errors.As(err, new(interruption)) // which finish saves
	if r.interrupted || r.job.Checkpoints == nil || errors.Is(err, ErrStateLost) || r.mayBeOutOfTouch(err) {
		return err
	}
	if saveErr := r.saveLast(ctx); saveErr != nil {
		r.warnUnsaved(ctx, saveErr)
		return err
	}
	return fmt.Errorf("%w; step %d is saved, and the job resumes from there", err, r.Steps)
}

// validate evaluates the last step and acts on the result, wholly or not at all.
func (r *run) validate(ctx context.Context) error {
	result, improved, err := r.evaluate(ctx)
	if err != nil {
		return err
	}
	if improved {
		if err := r.keepBest(ctx); err != nil {
			return fmt.Errorf("keeping the weights of step %d: %w", r.Steps, err)
		}
	}
	r.plateau.count(improved, r.job.Validation.Plateau)
	r.OutOfPatience, r.unsaved = r.isOutOfPatience(), true
	r.announce(ctx, result, improved)
	return nil
}

func (r *run) announce(ctx context.Context, result Evaluation, improved bool) {
	r.Validation = result
	if improved {
		r.Best = result
	}
	r.notify(ctx, Validated)
}

// settle ends a job that has finished. It validates the last step, saves, and gives the variables the weights that the job ends with.
// Of that validation the checkpoint has only which weights those are.
func (r *run) settle(ctx context.Context) (err error) {
	var last Evaluation
	if r.isUnvalidated() {
		last, r.lastIsBest, err = r.evaluate(ctx)
		if err != nil {
			return err
		}
	}
	if err := r.saveLast(ctx); err != nil {
		return err
	}
	if last.Step > 0 {
		r.announce(ctx, last, r.lastIsBest)
	}
	switch r.resultSuffix() {
	case bestSuffix:
		return r.change(ctx, r.best.replaceOriginals)
	case averageSuffix:
		return r.change(ctx, r.average.replaceOriginals)
	}
	return nil
}
