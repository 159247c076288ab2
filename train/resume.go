package train

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/invalid"
	jobs "github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/internal/txn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// stateKey is where a checkpoint's metadata has the job's state.
const stateKey = "train"

// state is what a job needs to resume, besides its variables. Its JSON is part of the checkpoint format.
type state struct {
	Seed        uint64            `json:"seed,string"`
	Examples    int               `json:"examples"`
	Skipped     int               `json:"skipped"`
	Cursor      dataset.Cursor    `json:"cursor"`
	Cursors     []dataset.Cursor  `json:"cursors,omitempty"` // of each process, if they differ
	Settings    map[string]string `json:"settings,omitempty"`
	LastEpoch   int               `json:"last_epoch"`
	LastLoss    string            `json:"last_loss"` // as text, since it may not be finite
	LastMetrics map[string]string `json:"last_metrics,omitempty"`

	ReducerState []string `json:"reducer_state,omitempty"` // the variables' names, which variable.ExtractWeights reads too
}

// save checks the weights, and writes a checkpoint if the job has any.
func (r *run) save(ctx context.Context, inBackground bool) error {
	if r.job.SaveInBackground { // the last may have failed in only some processes
		if err := jobs.Agree(ctx, jobs.Processes(r.job.Device), jobs.Saved, "", r.awaitSave(ctx)); err != nil {
			return err
		}
	}
	if r.Steps == r.savedAt {
		return nil
	}
	if err := r.checkOverflow(ctx); err != nil || r.job.Checkpoints == nil {
		return err
	}
	if inBackground {
		return r.startSave(ctx)
	}
	return r.write(ctx)
}

// checkWritable asks a store that refuses the test file for a checkpoint, since it may take nothing else.
func (r *run) checkWritable(ctx context.Context) error {
	if r.job.Checkpoints == nil {
		return nil
	}
	err := r.job.Checkpoints.CheckWritable(ctx, r.saved)
	if errors.Is(err, tensor.DeadlineExceeded) { // which is no refusal, and may not have struck the other processes
		return err
	}
	if err == nil || r.write(ctx) == nil {
		return nil
	}
	return err
}

func (r *run) write(ctx context.Context) error {
	metadata, err := r.metadata(ctx)
	if err == nil {
		err = r.retry(ctx, func() error { return r.job.Checkpoints.Save(ctx, r.Steps, r.saved, metadata) })
	}
	if err == nil {
		r.savedAt = r.Steps
	}
	return err
}

func (r *run) metadata(ctx context.Context) (map[string]string, error) {
	cursors, err := jobs.Gather(ctx, jobs.Processes(r.job.Device), jobs.Cursors, r.cursor, nil)
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(cursors, func(c dataset.Cursor) bool { return !reflect.DeepEqual(c, cursors[0]) }) {
		cursors = nil
	}
	metrics := map[string]string{}
	for name, mean := range r.Metrics {
		metrics[name] = fmt.Sprint(mean)
	}
	text, err := json.Marshal(state{
		Seed: r.job.Seed, Examples: r.Examples, Skipped: r.Skipped, Cursor: r.cursor, Cursors: cursors, Settings: r.job.Settings,
		LastEpoch: r.Epoch, LastLoss: fmt.Sprint(r.Loss), LastMetrics: metrics, ReducerState: namesOf(r.job.reducerState()),
	})
	return map[string]string{stateKey: string(text)}, err
}

func (r *run) resume(ctx context.Context) (found bool, err error) {
	if r.job.Checkpoints == nil {
		return false, nil
	}
	for name, value := range r.job.Settings {
		if !utf8.ValidString(name) || !utf8.ValidString(value) {
			return false, invalid.Argument("the setting %q: %q is not UTF-8; encode it, as with strconv.Quote", name, value)
		}
	}
	var saved state
	var checkpoint variable.Checkpoint
	check := variable.WithCheck(func(c variable.Checkpoint) error {
		saved = state{}
		if err := json.Unmarshal([]byte(c.Metadata[stateKey]), &saved); err != nil {
			return tensor.Errorf(tensor.FailedPrecondition, "train.Fit did not save it; load its weights with variable.LoadWeights, and save elsewhere")
		}
		return r.job.contradicts(saved, c.Step)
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
	r.Progress = Progress{Steps: checkpoint.Step, Skipped: saved.Skipped, ResumedAt: checkpoint.Step, Examples: saved.Examples, Epoch: saved.LastEpoch}
	r.cursor, r.savedAt = saved.Cursor, checkpoint.Step
	r.Loss, _ = strconv.ParseFloat(saved.LastLoss, 64) // it is only shown
	for name, mean := range saved.LastMetrics {
		if r.Metrics == nil {
			r.Metrics = map[string]float64{}
		}
		r.Metrics[name], _ = strconv.ParseFloat(mean, 64)
	}
	if saved.Cursors != nil {
		r.cursor = saved.Cursors[jobs.Processes(r.job.Device).Rank()]
	}
	return true, nil
}

func (job *Job) contradicts(saved state, step int) error {
	var problems []string
	if saved.Seed != job.Seed {
		problems = append(problems, fmt.Sprintf("the seed was %d and is now %d", saved.Seed, job.Seed))
	}
	problems = append(problems, differences("%s was %s and is now %s", quotedUnlessEmpty(saved.Settings), quotedUnlessEmpty(job.Settings))...)
	switch had, has := len(saved.ReducerState) > 0, len(job.reducerState()) > 0; {
	case had && !has:
		problems = append(problems, "it had a Reducer with state and now has none")
	case has && !had:
		problems = append(problems, "it had no Reducer with state and now has one")
	}
	if processes := jobs.Processes(job.Device); saved.Cursors != nil && (processes == nil || processes.Size() != len(saved.Cursors)) {
		problems = append(problems, fmt.Sprintf("it had %d processes, each at its own place in its own data", len(saved.Cursors)))
	}
	if job.Steps > 0 && step > job.Steps || job.Epochs > 0 && saved.LastEpoch >= job.Epochs {
		problems = append(problems, fmt.Sprintf("it is of step %d in epoch %d, which is past the end of this job", step, saved.LastEpoch+1))
	}
	if problems != nil {
		return tensor.Errorf(tensor.FailedPrecondition, "%s; go back to its settings, or save this job elsewhere", strings.Join(problems, ", "))
	}
	return nil
}

// checkAllSaved refuses a step that changes a variable which a resumed job would have lost.
func (r *run) checkAllSaved(s *ops.Scope) error {
	if r.job.Checkpoints == nil {
		return nil
	}
	if r.isSaved == nil {
		r.isSaved = map[*txn.Cell]bool{}
		for _, v := range r.saved {
			r.isSaved[txn.CellOf(v)] = true
		}
	}
	assigned, _ := txn.Assignments((*step.Scope)(s))
	for _, cell := range assigned {
		if !r.isSaved[cell] {
			return invalid.Argument("the step changes variable %q, which checkpoints would lack; add it to the job's Variables", cell.Name)
		}
	}
	return nil
}
