package main

import (
	"encoding/csv"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func predictions(t *testing.T, model, data string) (header []string, rows [][]string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "predictions.csv")
	_, log, status := lockstep(t, "run", "--model", model, "--data", data, "--out", path, "--batch", "2")
	if status != 0 {
		t.Fatal(log)
	}
	records := kit.Must(csv.NewReader(strings.NewReader(string(kit.Must(os.ReadFile(path))))).ReadAll())
	return records[0], records[1:]
}

func TestRunWritesTheClassesAndOutputsOfATableAsCSV(t *testing.T) {
	data, model := textFile(t, "shop.csv", strings.ReplaceAll(shopRows, ",no,", ",=no,")), filepath.Join(t.TempDir(), "trained.onnx")
	trained(t, nil, "--model", shopModel(t), "--data", data, "--label", "bought", "--loss", "binary-cross-entropy", "--standardize", "--missing", "mean",
		"--list-separator", "|", "--steps", "30", "--lr", "0.5", "--out", model)
	header, rows := predictions(t, model, data)
	kit.Equal(t, header, []string{"class", "logit", "its price", "its city", "its user", "its tags[0]", "its tags[1]", "its tags[2]"})
	var classes []string
	var logits []float32
	for _, row := range rows {
		classes = append(classes, row[0])
		logits = append(logits, float32(kit.Must(strconv.ParseFloat(row[1], 32))))
	}
	kit.Equal(t, classes, []string{"yes", "'=no", "yes", "'=no", "'=no"})
	outputs, _ := runModel(t, "--model", model, "--data", data, "--batch", "2")
	kit.Equal(t, logits, kit.Must(tensor.View[float32](outputs["logit"])))
	fails(t, []string{"run", "--model", model, "--data", data, "--out", filepath.Join(t.TempDir(), "out.parquet")}, "or a .csv file")
}

func TestRunNamesTheClassOfEachImage(t *testing.T) {
	folder, _, _ := colourFolder(t, "blue", "green", "red")
	reds, _, labels := colourFolder(t, "red")
	kit.OK(t, os.Rename(filepath.Join(reds, "red"), filepath.Join(reds, "unsorted")))
	untrained, model := colourModel(t, tensor.Float32, 3, 8, 8), filepath.Join(t.TempDir(), "trained.onnx")
	trained(t, nil, "--model", untrained, "--data", folder, "--steps", "20", "--batch", "4", "--image-mean", "0.4", "--image-std", "0.2", "--out", model)
	header, rows := predictions(t, model, filepath.Join(reds, "unsorted"))
	kit.Equal(t, header, []string{"file", "class", "y[0]", "y[1]", "y[2]"})
	kit.Equal(t, len(rows), labels.Shape()[0])
	for _, row := range rows {
		kit.Equal(t, []string{filepath.Dir(row[0]), row[1]}, []string{filepath.Join(reds, "unsorted"), "red"})
	}
	fails(t, []string{"run", "--model", untrained, "--data", reds, "--out", filepath.Join(t.TempDir(), "out.csv")}, "train it on a folder of images")
}
