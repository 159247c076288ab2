package main

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

// savedWithEncoding trains on a table, and returns the job's flags with the trained model in them.
func savedWithEncoding(t *testing.T, text string, args ...string) (job []string, model string) {
	data, model := textFile(t, "data.csv", text), filepath.Join(t.TempDir(), "trained.onnx")
	job = append(pointsJob(t), "--data", data, "--validation", data)
	trained(t, job, append(args, "--out", model)...)
	return append(job, "--model", model), model
}

func TestWeightsAreNotGivenTheEncodingOfAnotherModelUnannounced(t *testing.T) {
	job, _ := savedWithEncoding(t, pointsCSV(pointRows()), "--standardize")
	relearned, ofArrays := filepath.Join(t.TempDir(), "relearned"), filepath.Join(t.TempDir(), "of arrays")
	want := trained(t, job, "--relearn", "--out", relearned)
	got, log := trainJSON(t, slices.Concat(job, []string{"--init", relearned, "--steps", "0"})...)
	kit.Equal(t, got.TestLoss, want.TestLoss)
	kit.Equal(t, strings.Contains(log, "--relearn"), false)

	trained(t, pointsJob(t), "--out", ofArrays)
	_, log = trainJSON(t, slices.Concat(job, []string{"--init", ofArrays, "--steps", "0"})...)
	kit.Equal(t, strings.Contains(log, "that of --model is used"), true)
}

func TestASavedEncodingRefusesWhatItCannotFollow(t *testing.T) {
	job, model := savedWithEncoding(t, "a,b,c,kind,label\n1,2,3,0,1\n4,5,6,1,0\n", "--label", "kind", "--ignore", "label")
	train, run := slices.Concat([]string{"train"}, job), []string{"run", "--model", model, "--out", filepath.Join(t.TempDir(), "out.csv")}
	gap := textFile(t, "gap.csv", "a,b,c,kind\n1,2,3,0\n4,,6,1\n")
	fails(t, slices.Concat(train, []string{"--label", "label"}), `targets are column "kind"`)
	fails(t, slices.Concat(train, []string{"--data", gap, "--missing", "0"}), "line 3", "again with --relearn and --missing")
	fails(t, slices.Concat(run, []string{"--data", gap, "--missing", "0"}), "line 3", "again with --relearn and --missing")
	fails(t, slices.Concat(run, []string{"--data", textFile(t, "empty.csv", "a,b,c\n")}), "no rows")
}

func TestAColumnOfUnseenCategoriesIsWarnedOf(t *testing.T) {
	const text = "size,city,label\n0,Oslo,0\n0,Rome,1\n1,Oslo,0\n"
	job, model := savedWithEncoding(t, text)
	for table, isUnseen := range map[string]bool{text: false, strings.Replace(text, "Rome", "Bern", 1): false, strings.ToUpper(text): true} {
		data := textFile(t, "new.csv", table)
		_, runLog := runModel(t, "--model", model, "--data", data)
		_, trainLog := trainJSON(t, slices.Concat(job, []string{"--relearn", "--stream", "--validation", data})...)
		for _, log := range []string{runLog, trainLog} {
			kit.Equal(t, strings.Contains(log, "check their spelling"), isUnseen)
			kit.Equal(t, strings.Contains(log, "column=city"), isUnseen)
		}
	}
}
