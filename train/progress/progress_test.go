package progress

import (
	"math"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

// play tells a monitor of a job that has two steps an epoch, each of a second. It validates after step 4, for an hour.
func play(t *testing.T, monitor train.Monitor, e train.Event, last int) {
	tell := func(kind train.EventKind) {
		e.Kind = kind
		kit.OK(t, monitor(e))
	}
	tell(train.Started)
	for e.Steps < last {
		time.Sleep(time.Second)
		e.Epoch, e.BatchSize, e.Loss, e.Metrics = e.Steps/2, 3-2*(e.Steps%2), float64(e.Steps), map[string]float64{"a\nb": 0.5}
		e.Steps, e.StepTime = e.Steps+1, time.Second
		tell(train.Stepped)
		if e.Steps == 4 {
			time.Sleep(time.Hour)
			e.Validation = train.Evaluation{Step: 4, Metrics: map[string]float64{"loss": 2, "auc": 0.75}}
			e.Best = e.Validation
			tell(train.Validated)
		}
	}
	tell(train.Ended)
}

func TestALogGetsALineForEachEpochAndValidation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		play(t, Bar(&log), train.Event{PlannedSteps: 5, EpochSteps: 2}, 5)
		kit.Equal(t, log.String(), `epoch 1/3  loss 0.2500  "a\nb" 0.5000  2 samples/s
epoch 2/3  loss 2.2500  "a\nb" 0.5000  2 samples/s
validation after step 4  loss 2.0000  auc 0.7500  (best)
epoch 3/3  loss 4.0000  "a\nb" 0.5000  3 samples/s
`)
		log.Reset()
		play(t, Bar(&log), train.Event{Progress: train.Progress{Steps: 1, OutOfPatience: true, Best: train.Evaluation{Step: 1}}}, 3)
		kit.Equal(t, log.String(), `resumed after step 1
epoch 1  loss 1.0000  "a\nb" 0.5000  1 samples/s
epoch 2  loss 2.0000  "a\nb" 0.5000  3 samples/s
stopped early after step 3, with no improvement since step 1
`)
	})
}

func TestAnEndlessEpochGetsALineAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		monitor := Bar(&log)
		kit.OK(t, monitor(train.Event{Kind: train.Started}))
		for step := range 20 {
			kit.OK(t, monitor(train.Event{Kind: train.Stepped, Progress: train.Progress{Steps: step + 1, BatchSize: 11}, StepTime: 11 * time.Second}))
		}
		kit.Equal(t, log.String(), strings.Repeat("epoch 1  loss 0.0000  1 samples/s\n", 3))
	})
}

// onScreen returns the lines that a terminal is left with.
func onScreen(output string) (lines []string) {
	for line := range strings.Lines(output) {
		var shown []rune
		for part := range strings.SplitSeq(strings.TrimSuffix(line, "\n"), "\r") {
			shown = append([]rune(part), shown[min(len([]rune(part)), len(shown)):]...)
		}
		lines = append(lines, strings.TrimSpace(string(shown)))
	}
	return lines
}

func TestATerminalGetsABarBelowTheValidations(t *testing.T) {
	for planned, count := range map[int]string{5: "(5/5)", 9: "(5/9)", 0: "(5/-)"} {
		synctest.Test(t, func(t *testing.T) {
			var screen strings.Builder
			play(t, (&display{out: &screen, isTerminal: true}).show, train.Event{PlannedSteps: planned}, 5)
			lines := onScreen(screen.String())
			if len(lines) != 2 || lines[0] != "validation after step 4  loss 2.0000  auc 0.7500  (best)" || !strings.Contains(lines[1], "epoch 3  loss 4.0000") || !strings.Contains(lines[1], count) {
				t.Errorf("the screen has %q", lines)
			}
		})
	}
}

func TestABarNeedsAWriter(t *testing.T) {
	kit.Error(t, Bar(nil)(train.Event{Kind: train.Started}), tensor.InvalidArgument, "os.Stderr")
}

func TestASkippedStepIsLeftOutOfTheMeans(t *testing.T) {
	var log strings.Builder
	monitor := Bar(&log)
	for _, e := range []train.Event{
		{Kind: train.Started},
		{Kind: train.Stepped, Progress: train.Progress{Steps: 1, Skipped: 1, BatchSize: 1, Loss: math.NaN()}, StepTime: time.Second},
		{Kind: train.Stepped, Progress: train.Progress{Steps: 2, Skipped: 1, BatchSize: 1, Loss: 3}, StepTime: time.Second},
		{Kind: train.Ended},
	} {
		kit.OK(t, monitor(e))
	}
	kit.Equal(t, log.String(), "epoch 1  loss 3.0000  1 samples/s\n")
}
