package train

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/invalid"
	jobs "github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

func (r *run) metadata(ctx context.Context) (map[string]string, error) {
	cursors, err := jobs.Gather(ctx, jobs.Processes(r.job.Device), jobs.Cursors, r.cursor, nil)
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(cursors, func(c dataset.Cursor) bool { return !reflect.DeepEqual(c, cursors[0]) }) {
		cursors = nil
	}
	saved := state{
		Seed: r.job.Seed, Examples: r.Examples, Skipped: r.Skipped, Cursor: r.cursor, Cursors: cursors, Settings: r.job.Settings,
		LastEpoch: r.Epoch, LastLoss: fmt.Sprint(r.Loss), LastMetrics: asText(r.Metrics), Averaged: r.averaged,
		ReducerState: namesOf(r.job.reducerState()), Copies: r.job.suffixes(), Result: r.resultSuffix(),
	}
	if r.Validation.Step > 0 {
		saved.Validation = &validationState{r.job.Validation.goal(), stateOf(r.Validation), stateOf(r.Best), r.plateau}
	}
	text, err := json.Marshal(saved)
	metadata := map[string]string{}
	maps.Copy(metadata, r.job.Metadata)
	metadata[stateKey] = string(text)
	return metadata, err
}

func (r *run) resume(ctx context.Context) (found bool, err error) {
	if r.job.Checkpoints == nil {
		return false, nil
	}
	if err := cmp.Or(checkText("setting", r.job.Settings), checkText("metadata", r.job.Metadata)); err != nil {
		return false, err
	}
	var saved state
	var checkpoint variable.Checkpoint
	check := variable.WithCheck(func(c variable.Checkpoint) error {
		saved = state{}
		if err := json.Unmarshal([]byte(c.Metadata[stateKey]), &saved); err != nil {
			return tensor.Errorf(tensor.FailedPrecondition, "train.Fit did not save it; load its weights with variable.LoadWeights, and save elsewhere")
		}
		return r.job.contradicts(saved, c)
	})
	err = Retry(ctx, r.job.Device, nil, r.job.Logger, func() (err error) { // it replaces whatever is lost
		checkpoint, err = r.job.Checkpoints.Restore(ctx, r.saved, check)
		return err
	})
	if errors.Is(err, variable.ErrNoCheckpoint) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("resuming: %w", err)
	}
	r.adopt(saved, checkpoint.Step)
	return true, nil
}

func checkText(what string, texts map[string]string) error {
	for name, value := range texts {
		if !utf8.ValidString(name) || !utf8.ValidString(value) {
			return invalid.Argument("the %s %q: %.80q is not UTF-8; encode it, as with strconv.Quote", what, name, value)
		}
	}
	return nil
}

// adopt puts the run where a checkpoint was saved.
func (r *run) adopt(saved state, step int) {
	r.Progress = Progress{Steps: step, Skipped: saved.Skipped, ResumedAt: step, Examples: saved.Examples, Epoch: saved.LastEpoch, Metrics: asNumbers(saved.LastMetrics)}
	r.Loss, _ = strconv.ParseFloat(saved.LastLoss, 64) // it is only shown
	r.savedAt, r.savedResult, r.unsaved = step, saved.Result, false
	r.cursor, r.averaged = saved.Cursor, saved.Averaged
	if saved.Cursors != nil {
		r.cursor = saved.Cursors[jobs.Processes(r.job.Device).Rank()]
	}
	r.plateau = plateau{RateFactor: 1}
	if saved.Validation != nil {
		r.Validation = saved.Validation.Last.evaluation()
	}
	if v := saved.Validation; v != nil && v.Goal == r.job.Validation.goal() {
		r.Best, r.plateau = v.Best.evaluation(), v.plateau
		r.OutOfPatience = r.isOutOfPatience()
	}
}

func (job *Job) contradicts(saved state, c variable.Checkpoint) error {
	var problems []string
	if saved.Seed != job.Seed {
		problems = append(problems, fmt.Sprintf("the seed was %d and is now %d", saved.Seed, job.Seed))
	}
	problems = append(problems, differences("%s was %s and is now %s", quotedUnlessEmpty(saved.Settings), quotedUnlessEmpty(job.Settings))...)
	for _, key := range keysOf(c.Metadata, job.Metadata) {
		if key != stateKey && c.Metadata[key] != job.Metadata[key] {
			problems = append(problems, fmt.Sprintf("its metadata %q has changed", key))
		}
	}
	compare := func(had, has bool, ifRemoved, ifAdded string) {
		switch {
		case had && !has:
			problems = append(problems, ifRemoved)
		case has && !had:
			problems = append(problems, ifAdded)
		}
	}
	compare(len(saved.ReducerState) > 0, len(job.reducerState()) > 0, "it had a Reducer with state and now has none", "it had no Reducer with state and now has one")
	compare(slices.Contains(saved.Copies, averageSuffix), job.Average != Average{}, "it averaged its weights and now does not", "it did not average its weights and now does")
	compare(slices.Contains(saved.Copies, bestSuffix), job.Validation.KeepBest, "it kept its best weights and now does not", "it did not keep its best weights and now does")
	if v := saved.Validation; v != nil && v.Goal != job.Validation.goal() && (job.Validation.KeepBest || v.RateFactor != 1) {
		problems = append(problems, fmt.Sprintf("its validations were to %s and are now to %s", v.Goal, cmp.Or(job.Validation.goal(), "be left out")))
	}
	if processes := jobs.Processes(job.Device); saved.Cursors != nil && (processes == nil || processes.Size() != len(saved.Cursors)) {
		problems = append(problems, fmt.Sprintf("it had %d processes, each at its own place in its own data", len(saved.Cursors)))
	}
	if job.Steps > 0 && c.Step > job.Steps || job.Epochs > 0 && saved.LastEpoch >= job.Epochs {
		problems = append(problems, fmt.Sprintf("it is of step %d in epoch %d, which is past the end of this job", c.Step, saved.LastEpoch+1))
	}
	if problems != nil {
		return tensor.Errorf(tensor.FailedPrecondition, "%s; go back to its settings, or save this job elsewhere", strings.Join(problems, ", "))
	}
	return nil
}
