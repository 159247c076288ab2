package tensorboard_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/train/tensorboard"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var saving, ended = train.Event{Kind: train.Saving}, train.Event{Kind: train.Ended}

func started(step, validation int) train.Event {
	return train.Event{Kind: train.Started, Progress: train.Progress{Steps: step, Validation: train.Evaluation{Step: validation}}}
}

func stepped(step int, loss float64) train.Event {
	return train.Event{Kind: train.Stepped, Progress: train.Progress{Steps: step, Loss: loss, Rate: loss, BatchSize: 8}}
}

func validated(step int, loss float64) train.Event {
	result := train.Evaluation{Step: step, Metrics: map[string]float64{"loss": loss}}
	return train.Event{Kind: train.Validated, Progress: train.Progress{Steps: step, Validation: result}}
}

func tell(t testing.TB, monitor train.Monitor, events ...train.Event) {
	t.Helper()
	for _, e := range events {
		kit.OK(t, monitor(e))
	}
}

func files(folder, run string) []string {
	return kit.Must(filepath.Glob(filepath.Join(folder, run, "*")))
}

func TestTagsKeepUsersNamesApartFromOurs(t *testing.T) {
	folder := t.TempDir()
	step, validation := stepped(1, 0), validated(1, 2)
	step.GradientNorm, step.Metrics = 3, map[string]float64{"learning_rate": 4, "a\xff\n": 5, "größe": 6}
	validation.Validation.Metrics["größe"] = 7
	tell(t, tensorboard.Curves(folder), started(0, 0), step, train.Event{Kind: 99}, validation, ended)
	kit.Equal(t, read(t, folder), curves{
		"train/loss": {{1, 0}}, "train/learning_rate": {{1, 0}}, "train/gradient_norm": {{1, 3}},
		"train/metrics/learning_rate": {{1, 4}}, `train/metrics/"a\xff\n"`: {{1, 5}}, "train/metrics/größe": {{1, 6}},
		"validation/loss": {{1, 2}}, "validation/metrics/größe": {{1, 7}},
	})
}

func TestSpeedIsTheBatchOverTheStepsTime(t *testing.T) {
	folder, slow := t.TempDir(), stepped(2, 1)
	slow.StepTime = 2 * time.Second
	tell(t, tensorboard.Curves(folder), started(0, 0), stepped(1, 1), slow, ended) // the first was too quick for the clock
	kit.Equal(t, read(t, folder)["train/examples_per_second"], []point{{2, 4}})
}

func TestPointsReachTheFileSoonAndAtEachSave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		folder := t.TempDir()
		monitor := tensorboard.Curves(folder)
		tell(t, monitor, started(0, 0))
		for step := 1; step <= 2; step++ {
			tell(t, monitor, stepped(step, 1))
			kit.Equal(t, len(read(t, folder)["train/loss"]), step-1)
			time.Sleep(2 * time.Second)
			kit.Equal(t, len(read(t, folder)["train/loss"]), step)
		}
		kit.Equal(t, len(files(folder, "validation")), 0)
		tell(t, monitor, stepped(3, 1), validated(3, 1), saving)
		kit.Equal(t, len(read(t, folder)["train/loss"]), 3)
		kit.Equal(t, len(read(t, folder)["validation/loss"]), 1)
		tell(t, monitor, ended)
	})
}

// A history leaves files in a folder, and returns the curves that they must show.
type history func(t *testing.T, folder string) curves

func showing(steps, validations []point) curves {
	c := curves{"train/loss": steps, "train/learning_rate": steps}
	if validations != nil {
		c["validation/loss"] = validations
	}
	return c
}

// firstRun has a checkpoint at step 2.
func firstRun(t *testing.T, monitor train.Monitor) {
	tell(t, monitor, started(0, 0), stepped(1, 1), validated(1, 1), stepped(2, 1), saving, stepped(3, 1), validated(3, 1), stepped(4, 1))
}

var histories = map[string]history{
	"going back": func(t *testing.T, folder string) curves {
		monitor := tensorboard.Curves(folder)
		firstRun(t, monitor)
		tell(t, monitor, started(2, 1), validated(2, 2), stepped(3, 2), ended)
		return showing([]point{{1, 1}, {2, 1}, {3, 2}}, []point{{1, 1}, {2, 2}})
	},
	"no step after a resume": func(t *testing.T, folder string) curves {
		monitor := tensorboard.Curves(folder)
		firstRun(t, monitor)
		tell(t, monitor, ended, started(2, 1), ended)
		return showing([]point{{1, 1}, {2, 1}}, []point{{1, 1}})
	},
	"made longer": func(t *testing.T, folder string) curves {
		tell(t, tensorboard.Curves(folder), started(0, 0), stepped(1, 1), saving, validated(1, 1), ended)
		tell(t, tensorboard.Curves(folder), started(1, 0), stepped(2, 2), validated(2, 2), ended)
		return showing([]point{{1, 1}, {2, 2}}, []point{{2, 2}})
	},
	"another job": func(t *testing.T, folder string) curves {
		monitor := tensorboard.Curves(folder)
		firstRun(t, monitor)
		tell(t, monitor, ended, started(0, 0), stepped(1, 2), ended)
		return showing([]point{{1, 2}}, nil)
	},
	"the old files deleted": func(t *testing.T, folder string) curves {
		monitor := tensorboard.Curves(folder)
		firstRun(t, monitor)
		tell(t, monitor, ended, started(0, 0), stepped(1, 2), ended)
		kit.OK(t, os.Remove(files(folder, "train")[0]))
		kit.OK(t, os.Remove(files(folder, "validation")[0]))
		return showing([]point{{1, 2}}, nil)
	},
	"names that sort late": func(t *testing.T, folder string) curves {
		monitor := tensorboard.Curves(folder)
		firstRun(t, monitor)
		tell(t, monitor, ended)
		kit.OK(t, os.Rename(files(folder, "train")[0], filepath.Join(folder, "train", "events.out.tfevents.9999999999.zebra")))
		kit.OK(t, os.Rename(files(folder, "validation")[0], filepath.Join(folder, "validation", "my.tfevents")))
		for loss := range 12 {
			tell(t, monitor, started(2, 1), stepped(3, float64(loss)), validated(3, float64(loss)), ended)
		}
		return showing([]point{{1, 1}, {2, 1}, {3, 11}}, []point{{1, 1}, {3, 11}})
	},
	"after a writer that has no START": func(t *testing.T, folder string) curves {
		monitor := tensorboard.Curves(folder)
		tell(t, monitor, started(0, 0), stepped(1, 1), stepped(2, 1), ended)
		first := files(folder, "train")[0]
		data := kit.Must(os.ReadFile(first))
		all, framing := records(t, data), 16
		version, start := framing+len(all[0]), framing+len(all[1])
		kit.OK(t, os.WriteFile(first, slices.Delete(data, version, version+2*start), 0o600))
		tell(t, monitor, started(1, 0), stepped(2, 2), ended)
		return showing([]point{{1, 1}, {2, 2}}, nil)
	},
	"killed at every byte": killedAtEveryByte,
}

// killedAtEveryByte follows a first run with all the beginnings of a second one's file, and then with a whole third.
func killedAtEveryByte(t *testing.T, folder string) curves {
	monitor := tensorboard.Curves(folder)
	firstRun(t, monitor)
	tell(t, monitor, started(2, 1), stepped(3, 2), validated(3, 2), ended)
	for _, run := range []string{"train", "validation"} {
		second := files(folder, run)[1]
		data := kit.Must(os.ReadFile(second))
		for size := range data {
			kit.OK(t, os.WriteFile(fmt.Sprintf("%s.%04d", second, size), data[:size], 0o600))
		}
	}
	tell(t, monitor, started(2, 1), stepped(3, 3), stepped(4, 3), validated(4, 3), ended)
	return showing([]point{{1, 1}, {2, 1}, {3, 3}, {4, 3}}, []point{{1, 1}, {4, 3}})
}

func TestStartedTakesBackLaterSteps(t *testing.T) {
	for name, history := range histories {
		t.Run(name, func(t *testing.T) {
			folder := t.TempDir()
			want := history(t, folder)
			kit.Equal(t, read(t, folder).withoutSpeed(), want)
		})
	}
}

func TestTensorBoardsOwnReadersAgree(t *testing.T) {
	kit.SkipIfShort(t)
	python := cmp.Or(os.Getenv("LOCKSTEP_TEST_TENSORBOARD"), "python3")
	kit.Need(t, exec.Command(python, "-c", "import tensorboard").Run() == nil, "a Python with TensorBoard, as LOCKSTEP_TEST_TENSORBOARD")
	folder, want := t.TempDir(), curves{}
	for name, history := range histories {
		for curve, points := range history(t, filepath.Join(folder, name)) {
			want[name+"/"+curve] = points
		}
	}
	var log bytes.Buffer
	command := exec.CommandContext(t.Context(), python, "-B", "testdata/read.py", folder)
	command.Stderr = &log
	out, err := command.Output()
	if err != nil {
		t.Fatalf("%v:\n%s", err, &log)
	}
	var found map[string]curves
	kit.OK(t, json.Unmarshal(out, &found))
	for _, reader := range []string{"legacy", "plugin", "rust"} {
		t.Run(reader, func(t *testing.T) { kit.Equal(t, found[reader].withoutSpeed(), want) })
	}
}

func TestAClockThatHasGoneBackKeepsTheOrderAndTheFiles(t *testing.T) {
	folder := t.TempDir()
	tell(t, tensorboard.Curves(folder), started(0, 0), stepped(1, 1), stepped(2, 1), ended)
	first := files(folder, "train")[0]
	before := kit.Must(os.ReadFile(first))
	synctest.Test(t, func(t *testing.T) { tell(t, tensorboard.Curves(folder), started(1, 0), stepped(2, 2), ended) })
	kit.Equal(t, read(t, folder)["train/loss"], []point{{1, 1}, {2, 2}})
	kit.Equal(t, kit.Must(os.ReadFile(first)), before)
}

func TestABadFolderIsRefusedAtTheStart(t *testing.T) {
	for _, folder := range []string{"", "s3://bucket/runs"} {
		kit.Error(t, tensorboard.Curves(folder)(started(0, 0)), tensor.InvalidArgument, "local folder")
	}
	for _, run := range []string{"train", "validation"} {
		folder := t.TempDir()
		kit.OK(t, os.WriteFile(filepath.Join(folder, run), nil, 0o600))
		monitor := tensorboard.Curves(folder)
		kit.Error(t, monitor(started(0, 0)), tensor.FailedPrecondition, run, "give a folder")
		tell(t, monitor, ended)
	}
}

func BenchmarkStep(b *testing.B) {
	monitor := tensorboard.Curves(b.TempDir())
	e := stepped(0, 1)
	e.Metrics = map[string]float64{"accuracy": 1}
	tell(b, monitor, started(0, 0))
	for b.Loop() {
		e.Steps++
		if err := monitor(e); err != nil {
			b.Fatal(err)
		}
	}
	tell(b, monitor, ended)
}

func BenchmarkResumeAfterAMillionSteps(b *testing.B) {
	const steps = 1_000_000
	monitor := tensorboard.Curves(b.TempDir())
	tell(b, monitor, started(0, 0))
	for step := range steps {
		tell(b, monitor, stepped(step+1, 1))
	}
	tell(b, monitor, ended)
	for b.Loop() {
		tell(b, monitor, started(steps, 0), ended)
	}
}
