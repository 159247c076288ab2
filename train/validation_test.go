package train_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// walkingJob moves w from 0 up by the rate in each step, of which an epoch has two. Its validation measures the distance from a goal.
func walkingJob(d customdevice.Device, goal float32) (train.Job, *variable.Variable) {
	w := kit.Must(variable.New(context.Background(), d, "w", float32(0)))
	goals := kit.Must(dataset.NewTable([]any{[]float32{goal, goal, goal}}, 2))
	return train.Job{
		Data: goals, Optimizer: kit.Must(train.NewSGD(context.Background(), []*variable.Variable{w})), Schedule: train.Constant(1), Epochs: 10,
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			distance := ops.Abs(s, ops.Sub(s, in[0], w.Read(s)))
			train.Report(s, "distance", distance)
			train.Report(s, "closeness", ops.Neg(s, distance))
			return ops.Sub(s, in[0], w.Read(s))
		},
		Validation: train.Validation{Data: goals, Minimize: "distance"},
	}, w
}

// told collects a job's events of one kind.
func told[T any](job *train.Job, kind train.EventKind, describe func(train.Event) T) *[]T {
	all := new([]T)
	job.Monitors = append(job.Monitors, func(e train.Event) error {
		if e.Kind == kind {
			*all = append(*all, describe(e))
		}
		return nil
	})
	return all
}

func distances(job *train.Job) *[]string {
	return told(job, train.Validated, func(e train.Event) string {
		return fmt.Sprintf("%d: %v", e.Validation.Step, e.Validation.Metrics["distance"])
	})
}

func TestAJobIsValidatedAtIntervalsOrEpochsAndAtItsEnd(t *testing.T) {
	for every, want := range map[int][]string{0: {"2: 2", "4: 0", "6: 2", "7: 3"}, 3: {"3: 1", "6: 2", "7: 3"}, 7: {"7: 3"}, 9: {"7: 3"}} {
		job, w := walkingJob(kit.Over(t, cpu.Devices(3)...), 4)
		job.Steps, job.Validation.Every = 7, every
		got := distances(&job)
		p := kit.Must(train.Fit(t.Context(), job))
		kit.Equal(t, *got, want)
		kit.Equal(t, p.Validation, train.Evaluation{Step: 7, Metrics: map[string]float64{"loss": -3, "distance": 3, "closeness": -3}})
		kit.Equal(t, scalarOf(w), 7)
	}
}

func TestAJobEndsWithItsBestWeightsWhenItsPatienceRunsOut(t *testing.T) {
	for name, c := range map[string]struct {
		edit        func(*train.Job)
		steps, best int
		finished    bool
	}{
		"minimized":         {func(*train.Job) {}, 8, 4, true},
		"maximized":         {func(j *train.Job) { j.Validation.Minimize, j.Validation.Maximize = "", "closeness" }, 8, 4, true},
		"at each step":      {func(j *train.Job) { j.Validation.Every = 1 }, 6, 4, true},
		"by a margin":       {func(j *train.Job) { j.Validation.MinImprovement = 2 }, 6, 2, true},
		"the loss":          {func(j *train.Job) { j.Validation.Minimize = "" }, 20, 20, false},
		"best at the end":   {func(j *train.Job) { j.Steps = 3 }, 3, 3, false},
		"worse at the end":  {func(j *train.Job) { j.Steps = 7 }, 7, 4, false},
		"stopped by a hook": {func(j *train.Job) { j.AfterStep = stopAt(5) }, 5, 4, false},
	} {
		t.Run(name, func(t *testing.T) {
			job, w := walkingJob(cpu.New(0), 4)
			job.Validation.KeepBest, job.Validation.Patience = true, 2
			c.edit(&job)
			folder := t.TempDir()
			job = inFolder(job, folder)
			job.CheckpointEvery = 1
			p := kit.Must(train.Fit(t.Context(), job))
			kit.Equal(t, []any{p.Steps, p.Best.Step, p.OutOfPatience, scalarOf(w)}, []any{c.steps, c.best, c.finished, float32(c.best)})

			loaded, restored := kit.Variable(t, w.Device(), "w", float32(0)), kit.Variable(t, w.Device(), "w", float32(0))
			newest := kit.Must(job.Checkpoints.Restore(t.Context(), []*variable.Variable{restored}, variable.WithOthersIgnored()))
			kit.OK(t, variable.LoadWeights(t.Context(), filepath.Join(folder, newest.Name), []*variable.Variable{loaded}))
			kit.Equal(t, []float32{scalarOf(loaded), scalarOf(restored)}, []float32{scalarOf(w), scalarOf(w)})
		})
	}
}

func stopAt(step int) func(train.Progress) error {
	return func(p train.Progress) error {
		if p.Steps == step {
			return train.ErrStop
		}
		return nil
	}
}

func TestANaNIsNeverTheBest(t *testing.T) {
	job, w := walkingJob(cpu.New(0), 4)
	job.Validation.Data = kit.Must(dataset.NewTable([]any{[]float32{float32(math.NaN())}}, 1))
	job.Validation.KeepBest, job.Validation.Patience = true, 2
	p := kit.Must(train.Fit(t.Context(), job))
	kit.Equal(t, []any{p.Steps, p.Best.Step, scalarOf(w)}, []any{4, 0, float32(4)})
}

func TestTheRateFallsOnAPlateau(t *testing.T) {
	job, _ := walkingJob(cpu.New(0), 2)
	job.Steps, job.Validation.Every, job.Validation.Plateau = 10, 1, train.Plateau{Patience: 2, Factor: 0.5, MinRate: 0.2}
	rates := told(&job, train.Stepped, func(e train.Event) float64 { return e.Rate })
	kit.Must(train.Fit(t.Context(), job))
	kit.Equal(t, *rates, []float64{1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.2, 0.2})
}

func TestAJobOutOfPatienceStaysFinished(t *testing.T) {
	for _, every := range []int{0, 2} {
		folder := t.TempDir()
		run := func(store variable.Store, patience int) []any {
			job, w := walkingJob(cpu.New(0), 4)
			job.Checkpoints, job.CheckpointEvery = variable.NewCheckpoints(store), 2
			job.Validation.Every, job.Validation.KeepBest, job.Validation.Patience = every, true, patience
			validations := distances(&job)
			p := kit.Must(train.Fit(t.Context(), job))
			return []any{p.Steps, p.OutOfPatience, p.Best.Step, scalarOf(w), len(*validations)}
		}
		kit.Equal(t, run(variable.Folder(folder), 2), []any{8, true, 4, float32(4), 4})
		kit.Equal(t, run(readOnlyStore{variable.Folder(folder)}, 2), []any{8, true, 4, float32(4), 0})
		kit.Equal(t, run(variable.Folder(folder), 3), []any{10, true, 4, float32(4), 1})
	}
}

func TestTheAverageIsValidatedAndIsWhatTheJobEndsWith(t *testing.T) {
	for average, want := range map[train.Average]float32{ // of w = 1, 2, 3, 4, 5, 6
		{Decay: 1}:                     3.5,
		{Decay: 1, After: 3}:           5,
		{Decay: 1, After: 1, Every: 2}: 4,
		{Decay: 0.5}:                   5.03125, // 1, 1.5, 2.25, 3.125, 4.0625
		{Decay: 0.5, After: 6}:         6,
	} {
		for _, eager := range []bool{false, true} {
			job, w := walkingJob(kit.Over(t, cpu.Devices(2)...), 0)
			job.Steps, job.Average, job.Eager = 6, average, eager
			p := kit.Must(train.Fit(t.Context(), job))
			kit.Equal(t, []float64{float64(scalarOf(w)), p.Validation.Metrics["distance"], p.Loss}, []float64{float64(want), float64(want), -5})
		}
	}
}

func TestASkippedStepIsNotAveragedAndAMaskStaysInfinite(t *testing.T) {
	job, w := walkingJob(cpu.New(0), 0)
	mask := kit.Must(variable.New(t.Context(), w.Device(), "mask", float32(math.Inf(-1)), variable.WithoutTraining()))
	job.Data = kit.Must(dataset.NewTable([]any{[]float32{0, float32(math.NaN()), 0}}, 1))
	job.Epochs, job.SkipNonFinite, job.Average, job.Variables = 1, true, train.Average{Decay: 1}, []*variable.Variable{mask}
	kit.Must(train.Fit(t.Context(), job))
	kit.Equal(t, []float32{scalarOf(w), scalarOf(mask)}, []float32{1.5, float32(math.Inf(-1))})
}

// watchedJob is fullJob with all that a validation can do. It overfits, so its best weights are not its last.
func watchedJob(t *testing.T, d customdevice.Device, every int) train.Job {
	job := fullJob(t, d, true)
	job.Epochs, job.Schedule, job.Average, job.CheckpointEvery = 30, train.Constant(0.2), train.Average{Decay: 0.7, After: 1}, 2
	job.Metadata = map[string]string{"words": "a b c"}
	job.Validation = train.Validation{
		Data: kit.Must(dataset.NewTable([]any{[][]float32{{1}, {-1}, {2}}}, 2)), Every: every,
		KeepBest: true, Patience: 3, Plateau: train.Plateau{Patience: 2, Factor: 0.5},
	}
	return job
}

// cancellingAt is a source that ends a context as it begins its nth epoch.
type cancellingAt struct {
	dataset.Source
	n      *int
	cancel func()
}

func (c cancellingAt) Epoch(ctx context.Context, from dataset.Cursor) iter.Seq2[dataset.Batch, error] {
	*c.n--
	if *c.n == 0 {
		c.cancel()
	}
	return c.Source.Epoch(ctx, from)
}

func TestHoweverAValidatedJobIsBrokenOffItEndsWithTheBitsOfAnUnbrokenOne(t *testing.T) {
	for _, every := range []int{0, 3} {
		end := func(folder string) ending {
			e := endingOf(inFolder(watchedJob(t, kit.Parallel(t, 2), every), folder))
			p := e.Progress
			e.Progress = train.Progress{Steps: p.Steps, Loss: p.Loss, Validation: p.Validation, Best: p.Best, OutOfPatience: p.OutOfPatience}
			return e
		}
		want := end(t.TempDir())
		if p := want.Progress; !p.OutOfPatience || p.Best.Step < 2 {
			t.Fatalf("the job is to improve and then run out of patience, but ends with %+v", p)
		}
		best, last := want.Progress.Best.Step, want.Progress.Steps
		for _, step := range kit.Size([]int{1, best, best + 1, last - 1}, []int{best}) {
			for how, edit := range map[string]func(job *train.Job, cancel func()){
				"shorter": func(job *train.Job, _ func()) { job.Steps = step },
				"stopped": func(job *train.Job, _ func()) { job.AfterStep = stopAt(step) },
				"crashed": func(job *train.Job, _ func()) {
					job.AfterStep = func(p train.Progress) error { return map[int]error{step: errors.New("crash")}[p.Steps] }
				},
				"interrupted while validating": func(job *train.Job, cancel func()) {
					job.Validation.Data = cancellingAt{job.Validation.Data, new(1 + step/3), cancel}
				},
			} {
				ctx, cancel := context.WithCancel(t.Context())
				folder := t.TempDir()
				job := inFolder(watchedJob(t, kit.Parallel(t, 2), every), folder)
				edit(&job, cancel)
				_, err := train.Fit(ctx, job)
				cancel()
				if strings.HasPrefix(how, "interrupted") && step >= 3 {
					kit.Error(t, err, context.Canceled, "validating after step", "is saved")
				}
				kit.Equal(t, end(folder), want)
			}
		}
	}
}

func TestValidatingChangesNoBitOfTheTraining(t *testing.T) {
	digests := func(edit func(*train.Job)) *bytes.Buffer {
		var lines bytes.Buffer
		job := fullJob(t, kit.Parallel(t, 2), true)
		job.Digests = &lines
		edit(&job)
		kit.Must(train.Fit(t.Context(), job))
		return &lines
	}
	kit.Equal(t, digests(func(job *train.Job) { job.Validation = train.Validation{Data: job.Data, Every: 1, KeepBest: true} }).String(), digests(func(*train.Job) {}).String())
}

func TestTheBestWeightsIncludeRunningStatisticsAndCanBeExtracted(t *testing.T) {
	folder, extracted := t.TempDir(), filepath.Join(t.TempDir(), "weights.safetensors")
	job := inFolder(watchedJob(t, kit.Parallel(t, 2), 0), folder)
	p := kit.Must(train.Fit(t.Context(), job))
	kit.Equal(t, kit.Must(job.Evaluate(t.Context(), job.Validation.Data)), p.Best.Metrics)

	var want bytes.Buffer
	kit.OK(t, variable.WriteWeightsWith(t.Context(), &want, job.Variables, job.Metadata))
	kit.OK(t, variable.ExtractWeights(folder, extracted))
	kit.Equal(t, kit.Must(os.ReadFile(extracted)), want.Bytes())
	kit.Equal(t, kit.Must(variable.ReadMetadata(extracted)), job.Metadata)

	other := watchedJob(t, kit.Parallel(t, 2), 0)
	kit.OK(t, variable.LoadWeights(t.Context(), filepath.Join(folder, fmt.Sprintf("checkpoint-%09d.safetensors", p.Steps)), other.Variables))
	kit.Equal(t, kit.Must(other.Evaluate(t.Context(), job.Validation.Data)), p.Best.Metrics)
	kit.Equal(t, kit.Must(variable.ReadMetadata(folder))["words"], "a b c")
}

func TestFrozenWeightsAreNotCopied(t *testing.T) {
	folder := t.TempDir()
	model, variables, err := nn.Build(t.Context(), cpu.New(0), 0, func(b *nn.Builder) nn.Layer {
		return nn.Sequential{nn.NewDense(b.Frozen(tensor.Float32).WithBias(false), "base", 1, 1), nn.NewDense(b.WithBias(false), "head", 1, 1)}
	})
	kit.OK(t, err)
	data := kit.Must(dataset.NewTable([]any{[][]float32{{1}}}, 1))
	kit.Must(train.Fit(t.Context(), inFolder(train.Job{
		Data: data, Optimizer: kit.Must(train.NewSGD(t.Context(), variables)), Schedule: train.Constant(1), Steps: 1, Variables: variables,
		Loss:       func(s *ops.Scope, in []ops.Handle) ops.Handle { return model.Forward(s, in[0]) },
		Validation: train.Validation{Data: data, KeepBest: true}, Average: train.Average{Decay: 1},
	}, folder)))
	stored := kit.Must(dataset.ReadFile(filepath.Join(folder, "checkpoint-000000001.safetensors"), dataset.ReadSafetensors))
	for name, want := range map[string]bool{"head.weight.best": true, "head.weight.average": true, "base.weight.best": false, "base.weight.average": false} {
		kit.Equal(t, stored[name] != nil, want)
	}
}

func TestAValidatedJobHasTheSameBitsInSeveralProcessesAndSharded(t *testing.T) {
	run := func(d customdevice.Device) ending {
		job := kit.Must(faultedJob{sparse: true}.job(context.Background(), d))
		job.Variables, job.CheckpointEvery, job.MicroBatch, job.Average = job.Optimizer.Parameters(), 0, 3, train.Average{Decay: 0.5}
		job.Validation = train.Validation{Data: job.Data, Every: 2, Maximize: "loss", KeepBest: true, Plateau: train.Plateau{Patience: 1}}
		return endingOf(job)
	}
	want := run(kit.Over(t, cpu.Devices(3)...))
	kit.Equal(t, []int{want.Progress.Best.Step, want.Progress.Validation.Step}, []int{2, 6})
	for _, sharded := range []bool{false, true} {
		kit.Equal(t, inProcesses(t, []int{2, 1}, func(_ int, d customdevice.Device) ending { return run(d) }, shardingIf(sharded)), want)
	}
	kit.Equal(t, run(kit.Over(t, &kit.CopyOnly{}, cpu.New(1))), want, testutil.TensorsWithin(1e-4, 1e-6))
}

func TestMistakesInAValidationShowBeforeTheFirstStep(t *testing.T) {
	for words, spoil := range map[string]func(*train.Job){
		"has no Data":                       func(j *train.Job) { j.Validation.Data = nil },
		"choose one":                        func(j *train.Job) { j.Validation.Maximize = "closeness" },
		"none may be negative":              func(j *train.Job) { j.Validation.Patience = -1 },
		"MinImprovement is NaN":             func(j *train.Job) { j.Validation.MinImprovement = math.NaN() },
		"Factor is 1":                       func(j *train.Job) { j.Validation.Plateau = train.Plateau{Patience: 1, Factor: 1} },
		"Plateau has no Patience":           func(j *train.Job) { j.Validation.Plateau.Factor = 0.5 },
		"Decay is 0":                        func(j *train.Job) { j.Average.After = 3 },
		"After is -1":                       func(j *train.Job) { j.Average = train.Average{Decay: 1, After: -1} },
		`has the key "train"`:               func(j *train.Job) { j.Metadata = map[string]string{"train": "x"} },
		`are ["closeness" "distance" "loss`: func(j *train.Job) { j.Validation.Minimize = "error" },
		"no examples":                       func(j *train.Job) { j.Validation.Data = kit.Must(dataset.NewTable([]any{[]float32{}}, 1)) },
		"WithoutShortBatch": func(j *train.Job) {
			j.Validation.Data = kit.Must(dataset.NewTable([]any{[]float32{1}}, 1, dataset.WithoutShortBatch()))
		},
		"as the job's own loss": func(j *train.Job) {
			loss := j.Loss
			j.Loss = func(s *ops.Scope, in []ops.Handle) ops.Handle {
				train.Report(s, "loss", in[0])
				return loss(s, in)
			}
		},
	} {
		job, w := walkingJob(cpu.New(0), 4)
		spoil(&job)
		_, err := train.Fit(t.Context(), job)
		kit.Error(t, err, tensor.InvalidArgument, words)
		kit.Equal(t, scalarOf(w), 0)
	}
}

func TestAResumeRefusesWhatWouldLoseTheValidationsWork(t *testing.T) {
	folder := t.TempDir()
	run := func(edit func(*train.Job)) error {
		job, _ := walkingJob(cpu.New(0), 4)
		job.Epochs, job.Validation.KeepBest, job.Metadata = 2, true, map[string]string{"words": "a b"}
		edit(&job)
		_, err := train.Fit(t.Context(), inFolder(job, folder))
		return err
	}
	kit.OK(t, run(func(*train.Job) {}))
	for words, edit := range map[string]func(*train.Job){
		"kept its best weights and now does not":                func(j *train.Job) { j.Validation.KeepBest = false },
		"did not average":                                       func(j *train.Job) { j.Average.Decay = 1 },
		"were to minimize distance and are now to minimize los": func(j *train.Job) { j.Validation.Minimize = "" },
		`metadata "words" has changed`:                          func(j *train.Job) { j.Metadata = nil },
	} {
		kit.Error(t, run(edit), tensor.FailedPrecondition, words)
	}
}

func TestProcessesMustValidateAlike(t *testing.T) {
	for words, edit := range map[string]func(*train.Job){
		"the Validation is": func(j *train.Job) { j.Validation.Patience = 1 },
		"the Average is":    func(j *train.Job) { j.Average.Decay = 1 },
		"metadata words":    func(j *train.Job) { j.Metadata = map[string]string{"words": "a"} },
	} {
		kit.Error(t, inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) error {
			job, _ := walkingJob(d, 4)
			if process == 1 {
				edit(&job)
			}
			_, err := train.Fit(context.Background(), job)
			return err
		}), tensor.InvalidArgument, words)
	}
}

func TestMonitorsHearOfEverythingInOrderAndOnlyInTheFirstProcess(t *testing.T) {
	heard, folder := make([][]string, 2), t.TempDir()
	names := map[train.EventKind]string{train.Started: "start", train.Stepped: "step", train.Validated: "validate", train.Saving: "save", train.Ended: "end"}
	inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) train.Progress {
		job, _ := walkingJob(d, 4)
		job.Steps, job.CheckpointEvery = 3, 2
		job.Monitors = []train.Monitor{nil, func(e train.Event) error {
			heard[process] = append(heard[process], fmt.Sprintf("%s %d/%d/%d", names[e.Kind], e.Steps, e.EpochSteps, e.PlannedSteps))
			return nil
		}}
		return kit.Must(train.Fit(context.Background(), inFolder(job, folder)))
	})
	kit.Equal(t, heard, [][]string{{"start 0/2/3", "step 1/2/3", "step 2/2/3", "save 2/2/3", "validate 2/2/3", "step 3/2/3", "save 3/2/3", "validate 3/2/3", "end 3/2/3"}, nil})
}

func TestAStepsTimeLeavesOutAllThatComesBetweenSteps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		job, _ := walkingJob(kit.Before(cpu.New(0), "AllFinite", func(context.Context) error {
			time.Sleep(time.Second)
			return nil
		}), 4)
		job.Steps, job.Eager, job.AllowNonFiniteWeights = 3, true, true
		job.AfterStep = func(train.Progress) error {
			time.Sleep(time.Hour)
			return nil
		}
		times := told(&job, train.Stepped, func(e train.Event) time.Duration { return e.StepTime })
		kit.Must(train.Fit(t.Context(), job))
		kit.Equal(t, *times, []time.Duration{time.Second, time.Second, time.Second})
	})
}

func TestAMonitorThatFailsEndsAJobOnlyAtItsStart(t *testing.T) {
	full := errors.New("the disk is full")
	failingAt := func(kind train.EventKind, heard *[]train.EventKind) []train.Monitor {
		return []train.Monitor{func(e train.Event) error {
			*heard = append(*heard, e.Kind)
			return map[train.EventKind]error{kind: full}[e.Kind]
		}}
	}
	var heard []train.EventKind
	var log strings.Builder
	job, _ := walkingJob(cpu.New(0), 4)
	job.Monitors, job.Logger = failingAt(train.Stepped, &heard), slog.New(slog.NewTextHandler(&log, nil))
	kit.Equal(t, kit.Must(train.Fit(t.Context(), job)).Steps, 20)
	kit.Equal(t, heard, []train.EventKind{train.Started, train.Stepped, train.Ended})
	kit.Equal(t, strings.Count(log.String(), full.Error()), 1)

	errs := make([]error, 2)
	inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) bool {
		job, _ := walkingJob(d, 4)
		job.Monitors = failingAt(train.Started, &heard)
		_, errs[process] = train.Fit(context.Background(), job)
		return true
	})
	kit.Error(t, errs[0], full)
	kit.Error(t, errs[1], tensor.CodeOf(errs[1]), "process 0", full.Error())
}
