package main

import (
	"archive/zip"
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/opencl"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

type named = map[string]*tensor.Tensor

func dataFile(t *testing.T, arrays named) string {
	path := filepath.Join(t.TempDir(), "data.safetensors")
	kit.OK(t, os.WriteFile(path, kit.Safetensors(arrays), 0o600))
	return path
}

// archiveFile writes an .npz file of float32 arrays, in which a nil stands for an array of strings.
func archiveFile(t *testing.T, arrays named) string {
	var out bytes.Buffer
	archive := zip.NewWriter(&out)
	for name, x := range arrays {
		kind, shape, data := "|S1", "1,", []byte("a")
		if x != nil {
			kind, shape, data = "<f4", "", x.Bytes()
			for _, length := range x.Shape() {
				shape += fmt.Sprint(length, ",")
			}
		}
		header := fmt.Sprintf("{'descr': '%s', 'fortran_order': False, 'shape': (%s)}", kind, shape)
		kit.Must(fmt.Fprintf(kit.Must(archive.Create(name+".npy")), "\x93NUMPY\x01\x00%c\x00%s%s", len(header), header, data))
	}
	kit.OK(t, archive.Close())
	path := filepath.Join(t.TempDir(), "data.npz")
	kit.OK(t, os.WriteFile(path, out.Bytes(), 0o600))
	return path
}

func readFile(path string) named { return kit.Must(dataset.ReadFile(path, dataset.ReadSafetensors)) }

// modelFile returns one that takes x of [examples, 3] and gives 3 logits, which the last layers are then given.
func modelFile(t *testing.T, last ...nn.Layer) string {
	layers, variables, err := nn.Build(t.Context(), kit.CPU(t, 0), 1, func(b *nn.Builder) nn.Layer {
		return append(nn.Sequential{nn.NewDense(b, "hidden", 3, 8), nn.GELU(), nn.NewDense(b, "head", 8, 3)}, last...)
	})
	kit.OK(t, err)
	defer kit.Destroy(t, variables...)
	path := filepath.Join(t.TempDir(), "model.onnx")
	kit.OK(t, onnx.Export(t.Context(), path, onnx.Program{
		Forward:   func(s *ops.Scope, in []ops.Handle) []ops.Handle { return []ops.Handle{layers.Forward(s, in[0])} },
		Variables: variables, Inputs: []onnx.Value{{Name: "x", DType: tensor.Float32, Shape: tensor.Shape{-1, 3}}}, Outputs: []string{"y"},
	}))
	return path
}

// points returns 50 of them, each with the place of its largest coordinate as a label and one-hot.
func points() (x, labels, oneHot *tensor.Tensor) {
	random := rand.New(rand.NewPCG(1, 2))
	var rows, hot [][]float32
	var places []int
	for i := range 50 {
		row := []float32{random.Float32(), random.Float32(), random.Float32()}
		rows, places, hot = append(rows, row), append(places, slices.Index(row, slices.Max(row))), append(hot, make([]float32, 3))
		hot[i][places[i]] = 1
	}
	return kit.Must(tensor.From(rows)), kit.Must(tensor.From(places)), kit.Must(tensor.From(hot))
}

// pointsJob has four steps an epoch, the last with an empty shard.
func pointsJob(t *testing.T) []string {
	x, labels, _ := points()
	data := dataFile(t, named{"x": x, "label": labels})
	return []string{"--model", modelFile(t), "--data", data, "--validation", data, "--replicas", "3", "--batch", "16", "--optimizer", "adam", "--steps", "6"}
}

func trained(t *testing.T, job []string, args ...string) trainResult {
	t.Helper()
	result, _ := trainJSON(t, slices.Concat(job, args)...)
	result.SamplesPerSecond, result.ResumedAtStep = 0, 0
	return result
}

func runModel(t *testing.T, args ...string) (outputs named, log string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "outputs")
	out, log, status := lockstep(t, append([]string{"run", "--json", "--out", path}, args...)...)
	var result runResult
	if status != 0 || json.Unmarshal([]byte(out), &result) != nil {
		t.Fatal(out, log)
	}
	outputs = readFile(path)
	for name, y := range outputs {
		kit.Equal(t, result.Outputs[name], y.Shape())
	}
	return outputs, log
}

func accuracyOf(logits, labels *tensor.Tensor) float64 {
	correct, all := 0, numbers(labels)
	for i, row := range slices.Collect(slices.Chunk(numbers(logits), logits.Shape()[1])) {
		if slices.Index(row, slices.Max(row)) == int(all[i]) {
			correct++
		}
	}
	return float64(correct) / float64(len(all))
}

func TestAModelIsTrainedWrittenAndRun(t *testing.T) {
	x, labels, oneHot := points()
	for loss, targets := range map[string]*tensor.Tensor{crossEntropy: labels, binaryCrossEntropy: oneHot, "squared-error": oneHot} {
		t.Run(loss, func(t *testing.T) {
			data, out := dataFile(t, named{"features": x, "Target": targets}), filepath.Join(t.TempDir(), "out.ONNX")
			result := trained(t, pointsJob(t), "--data", data, "--validation", data, "--label", "target", "--loss", loss, "--steps", "200", "--out", out)
			kit.Equal(t, result.TestAccuracy == nil, loss == "squared-error")
			inputs := dataFile(t, named{"x": x, "ids": labels})
			whole, log := runModel(t, "--model", out, "--data", inputs)
			if accuracy := accuracyOf(whole["y"], labels); accuracy < 0.9 || *result.TestLoss > 0.2 || !strings.Contains(log, "names=[ids]") {
				t.Errorf("the accuracy is %v, the loss %v and the log %q", accuracy, *result.TestLoss, log)
			}
			inBatches, _ := runModel(t, "--model", out, "--data", inputs, "--batch", "7")
			kit.Equal(t, inBatches, whole, testutil.TensorsWithin(1e-5, 1e-5))
		})
	}
}

func TestEachFlagOfTrainingTakesEffect(t *testing.T) {
	job := pointsJob(t)
	hashes := map[string]string{}
	for _, flag := range []string{"--optimizer=adam", "--optimizer=sgd", "--optimizer=adamw", "--weight-decay=0.1", "--clip=0.01", "--freeze=hidden"} {
		hash := trained(t, job, flag).WeightsSHA256
		if hashes[hash] != "" {
			t.Errorf("%s does what %s does", flag, hashes[hash])
		}
		hashes[hash] = flag
	}
	kit.Equal(t, *trained(t, job, "--micro-batch", "5").TestLoss, *trained(t, job).TestLoss, testutil.TensorsWithin(1e-5, 0))
}

func TestEveryFormOfTheLabelsGivesOneLoss(t *testing.T) {
	x, labels, oneHot := points()
	job := append(pointsJob(t), "--steps", "0")
	want := trained(t, job)
	column := kit.Must(tensor.WrapBytes(labels.DType(), tensor.Shape{50, 1}, labels.Bytes()))
	wide := kit.Must(converted(x, tensor.Float64))
	for _, targets := range []*tensor.Tensor{column, oneHot, kit.Must(converted(labels, tensor.Uint8)), kit.Must(converted(labels, tensor.Float64))} {
		kit.Equal(t, trained(t, job, "--validation", dataFile(t, named{"X": wide, "label": targets})), want, testutil.TensorsWithin(1e-6, 0))
	}

	// A second position that is ignored changes nothing, whether it comes before the classes or after them.
	var pairs [][]int
	for _, label := range numbers(labels) {
		pairs = append(pairs, []int{int(label), nn.IgnoredLabel})
	}
	data := dataFile(t, named{"x": x, "label": kit.Must(tensor.From(pairs))})
	for _, axis := range []int{1, 2} {
		model := modelFile(t, nn.Func(func(s *ops.Scope, y ops.Handle) ops.Handle { return ops.Stack(s, axis, y, ops.Neg(s, y)) }))
		kit.Equal(t, trained(t, job, "--model", model, "--data", data, "--validation", data), want, testutil.TensorsWithin(1e-6, 0))
	}
}

func TestAModelGetsTheSameWeightsWhereverItIsTrained(t *testing.T) {
	job := append(pointsJob(t), "--clip", "0.5", "--micro-batch", "9")
	want, out := trained(t, job), filepath.Join(t.TempDir(), "out.onnx")
	kit.Equal(t, trained(t, job, "--eager", "--out", out), want)
	written := kit.Must(os.ReadFile(out))
	checkWritten := func(t *testing.T) {
		if !bytes.Equal(kit.Must(os.ReadFile(out)), written) {
			t.Error("the file differs")
		}
		kit.OK(t, os.Remove(out))
	}
	job = append(job, "--out", out)
	t.Run("resumed", func(t *testing.T) {
		folder := t.TempDir()
		trained(t, job, "--checkpoint", folder, "--steps", "3")
		kit.Equal(t, trained(t, job, "--checkpoint", folder), want)
		checkWritten(t)
		_, log, _ := lockstep(t, slices.Concat([]string{"train"}, job, []string{"--checkpoint", folder, "--model", modelFile(t, nn.ReLU())})...)
		if !strings.Contains(log, "--model") {
			t.Errorf("another model resumes with %q", log)
		}
	})
	t.Run("workers", func(t *testing.T) {
		addresses, _ := startWorkers(t, 2)
		kit.Equal(t, trained(t, slices.Concat(job, patiently), "--workers", strings.Join(addresses, ",")), want)
		checkWritten(t)
	})
	t.Run("ranks", func(t *testing.T) {
		result, log, _ := onRanks(t, kit.MPIs["Open MPI"], 2, append([]string{"train", "--json", "--mpi"}, job...)...)
		kit.Equal(t, outcome(t, []byte(cmp.Or(string(result), log))), want)
		checkWritten(t)
	})
	t.Run("OpenCL", func(t *testing.T) {
		kit.GPU(t, opencl.New)
		kit.Equal(t, trained(t, job, "--device", "opencl").WeightsSHA256, want.WeightsSHA256)
		checkWritten(t)
	})
}

func TestArraysOfStringsBesideTheDataChangeNothing(t *testing.T) {
	x, _, oneHot := points()
	job := pointsJob(t)
	clean := trained(t, job, "--data", archiveFile(t, named{"x": x, "label": oneHot}))
	data := archiveFile(t, named{"x": x, "label": oneHot, "files": nil})
	kit.Equal(t, trained(t, job, "--data", data).WeightsSHA256, clean.WeightsSHA256)
	if _, log := runModel(t, "--model", modelFile(t), "--data", data); !strings.Contains(log, "files") {
		t.Errorf("the log does not name the array that is left out: %q", log)
	}
}

func TestInitTakesAStateDictOfPyTorch(t *testing.T) {
	job, path := pointsJob(t), filepath.Join(t.TempDir(), "weights")
	want := trained(t, job, "--out", path)
	weights := readFile(path)
	weights["norm.num_batches_tracked"] = tensor.Scalar[int64](6)
	kit.Equal(t, trained(t, job, "--steps", "0", "--init", dataFile(t, weights)).WeightsSHA256, want.WeightsSHA256)
}

func TestTheBuiltInModelsAreWrittenAsTheyAreTested(t *testing.T) {
	_, test, err := readFolder("")
	kit.OK(t, err)
	for model := range models {
		out := filepath.Join(t.TempDir(), "out.onnx")
		result := trained(t, nil, "--model", model, "--steps", "5", "--batch", "32", "--out", out)
		outputs, _ := runModel(t, "--model", out, "--data", dataFile(t, test.byName))
		kit.Equal(t, accuracyOf(outputs["logits"], test.byName["label"]), *result.TestAccuracy, testutil.TensorsWithin(0, 0.003))
	}
}

func TestWhatDoesNotFitAModelIsOneClearLine(t *testing.T) {
	x, labels, oneHot := points()
	job := pointsJob(t)
	withLabels := func(targets any) string { return dataFile(t, named{"x": x, "label": kit.Must(tensor.From(targets))}) }
	centred := modelFile(t, nn.Func(func(s *ops.Scope, y ops.Handle) ops.Handle { return ops.Sub(s, y, ops.Mean(s, y, 0)) }))
	total := modelFile(t, nn.Func(func(s *ops.Scope, y ops.Handle) ops.Handle { return ops.Sum(s, y) }))
	for want, args := range map[string][]string{
		"name that of the targets with --label":    {"train", "--label", "class"},
		"the inputs and the targets":               {"train", "--data", dataFile(t, named{"x": x})},
		`none for the model's input "x"`:           {"train", "--data", dataFile(t, named{"a": x, "b": x, "label": labels})},
		"its shape is [50]":                        {"train", "--data", dataFile(t, named{"x": labels, "label": labels})},
		`array "X" of`:                             {"train", "--data", archiveFile(t, named{"X": nil, "other": x, "label": oneHot})},
		`array "label" of`:                         {"train", "--data", archiveFile(t, named{"x": x, "label": nil})},
		`array "features" of`:                      {"train", "--data", archiveFile(t, named{"features": nil, "label": oneHot})},
		`["features" "label" "weights"], and none`: {"train", "--data", archiveFile(t, named{"features": nil, "weights": x, "label": oneHot})},
		"all as many":                              {"train", "--data", withLabels([]int{0, 1})},
		"labels outside 0 to 2":                    {"train", "--validation", withLabels(slices.Repeat([]int{3}, 50))},
		"labels are whole numbers":                 {"train", "--data", withLabels(slices.Repeat([]float32{0.5}, 50))},
		"add up to 1":                              {"train", "--data", withLabels(x)},
		"values outside 0 to 1":                    {"train", "--loss", binaryCrossEntropy},
		"shape [3] and the targets []":             {"train", "--loss", "squared-error"},
		"leave out --micro-batch":                  {"train", "--model", centred, "--micro-batch", "4"},
		"no weights left":                          {"train", "--freeze", "hidden,head"},
		"only with --optimizer sgd":                {"train", "--momentum", "0.5"},
		"as torch.onnx.export writes":              {"train", "--model", "model.pt"},
		"give an ONNX one to --model":              {"train", "--init", total},
		"give them with --data":                    {"run", "--model", total},
		"leave out --batch":                        {"run", "--model", total, "--data", withLabels(oneHot), "--batch", "2"},
		"a safetensors file of its own":            {"run", "--model", total, "--out", total},
	} {
		out := filepath.Join(t.TempDir(), "out")
		command := []string{args[0], "--json", "--out", out}
		if args[0] == "train" {
			command = append(command, job...)
		}
		stdout, stderr, status := lockstep(t, append(command, args[1:]...)...)
		if status == 0 || stdout != "" || strings.Count(stderr, "\n") != 1 || !strings.Contains(stderr, want) {
			t.Errorf("%v: status %d, output %q, error %q; want %q", args, status, stdout, stderr, want)
		}
		kit.Equal(t, len(kit.Must(os.ReadDir(filepath.Dir(out)))), 0)
	}
}
