package main

import (
	"math"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

// misledJob is validated on wrong labels, so it gets worse as it trains.
func misledJob(t *testing.T) []string {
	x, labels, _ := points()
	wrong := kit.Must(tensor.View[int64](labels))
	for i := range wrong {
		wrong[i] = (wrong[i] + 1) % 3
	}
	return append(pointsJob(t), "--validation", dataFile(t, named{"x": x, "label": labels}), "--steps", "40")
}

func TestARunStopsEarlyWithItsBestWeightsAndStaysFinished(t *testing.T) {
	job, folder := misledJob(t), t.TempDir()
	watched := append(slices.Clone(job), "--keep-best", "--patience", "2", "--checkpoint", folder)
	got, log := trainJSON(t, watched...)
	if !got.StoppedEarly || got.Steps != got.BestStep+8 || strings.Count(log, "validation after step") != got.Steps/4 || !strings.Contains(log, "stopped early") {
		t.Fatalf("got %+v and %s", got, log)
	}
	shorter := trained(t, job, "--steps", strconv.Itoa(got.BestStep))
	kit.Equal(t, []any{got.WeightsSHA256, got.TestLoss}, []any{shorter.WeightsSHA256, shorter.TestLoss})

	again, _ := trainJSON(t, watched...)
	kit.Equal(t, []any{again.Steps, again.ResumedAtStep, again.WeightsSHA256}, []any{got.Steps, got.Steps, got.WeightsSHA256})
	kit.Equal(t, trained(t, watched, "--steps", "0").WeightsSHA256, got.WeightsSHA256)
}

func TestThePlateauAndTheAverageChangeARunAndSurviveAResume(t *testing.T) {
	job := misledJob(t)
	plain := trained(t, job)
	for _, flags := range [][]string{{"--plateau", "1", "--plateau-factor", "0.5", "--watch", "accuracy", "--validate-every", "3"}, {"--average", "0.9"}} {
		changed, folder := slices.Concat(job, flags), t.TempDir()
		want := trained(t, changed)
		if want.WeightsSHA256 == plain.WeightsSHA256 {
			t.Errorf("%q change nothing", flags)
		}
		trained(t, changed, "--checkpoint", folder, "--steps", "14")
		kit.Equal(t, trained(t, changed, "--checkpoint", folder), want)
	}
}

func TestFurtherMetricsAndCurvesChangeNoBit(t *testing.T) {
	job, folder := pointsJob(t), t.TempDir()
	got := trained(t, job, "--metrics", "top-1,top-3", "--watch", "perplexity", "--tensorboard", folder)
	kit.Equal(t, got.TestMetrics, map[string]float64{"top-1": *got.TestAccuracy, "top-3": 1, "perplexity": math.Exp(*got.TestLoss)}, testutil.TensorsWithin(1e-12, 0))
	kit.Equal(t, got.WeightsSHA256, trained(t, job).WeightsSHA256)
	kit.Equal(t, len(kit.Must(filepath.Glob(filepath.Join(folder, "*", "*tfevents*")))), 2)
}

func TestFlagsOfValidationAreChecked(t *testing.T) {
	job := pointsJob(t)
	for words, args := range map[string][]string{
		"given with --validation": slices.Concat(job[:4], []string{"--patience", "1"}),
		"an AUC needs two":        slices.Concat(job, []string{"--metrics", "auc"}),
		"one such as top-5":       {"--metrics", "top-0"},
		"also accuracy":           {"--loss", "squared-error", "--watch", "accuracy"},
		"come with --plateau":     {"--plateau-factor", "0.5"},
		"at most 1":               {"--average", "2"},
		"not a directory":         {"--tensorboard", filepath.Join(job[1], "curves")},
	} {
		fails(t, append([]string{"train"}, args...), words)
	}
}
