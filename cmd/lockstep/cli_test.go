package main

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func lockstep(t *testing.T, args ...string) (stdout, stderr string, status int) {
	var out, log strings.Builder
	status = run(t.Context(), args, &out, &log)
	return out.String(), log.String(), status
}

func trainJSON(t *testing.T, args ...string) (result trainResult, log string) {
	t.Helper()
	out, log, status := lockstep(t, append([]string{"train", "--json"}, args...)...)
	if status != 0 {
		t.Fatal(log)
	}
	kit.OK(t, json.Unmarshal([]byte(out), &result))
	return result, log
}

// dataCopy unzips the sample into a folder, passing the file of the given name through change.
func dataCopy(t *testing.T, name string, change func([]byte) []byte) string {
	folder := t.TempDir()
	for _, entry := range kit.Must(sample.ReadDir("sample")) {
		data := kit.Must(io.ReadAll(kit.Must(gzip.NewReader(bytes.NewReader(kit.Must(sample.ReadFile("sample/" + entry.Name())))))))
		if strings.HasPrefix(entry.Name(), name) {
			data = change(data)
		}
		if data != nil {
			kit.OK(t, os.WriteFile(filepath.Join(folder, strings.TrimSuffix(entry.Name(), ".gz")), data, 0o600))
		}
	}
	return folder
}

func TestTrainingOnTheSampleLearns(t *testing.T) {
	result, log := trainJSON(t, "--epochs", "4", "--batch", "64", "--schedule", "cosine")
	if result.Steps != 4*32 || *result.TestAccuracy < 0.6 || *result.Loss > 1.5 || result.SamplesPerSecond <= 0 {
		t.Errorf("got %+v", result)
	}
	if lines := strings.Split(strings.TrimSpace(log), "\n"); len(lines) != 4 || !strings.HasPrefix(lines[3], "epoch 4/4  loss ") {
		t.Errorf("the log is %q", log)
	}
}

func TestOneSeedAndReplicaCountGiveOneHash(t *testing.T) {
	kit.SkipIfShort(t)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	hash := func(procs int, args ...string) string {
		runtime.GOMAXPROCS(procs)
		result, _ := trainJSON(t, append(args, "--steps", "3", "--batch", "32", "--replicas", "3")...)
		return result.WeightsSHA256
	}
	want := hash(1)
	kit.Equal(t, hash(8), want)
	kit.Equal(t, hash(2, "--data", dataCopy(t, "", bytes.Clone)), want)
	for _, flag := range []string{"--seed=1", "--shuffle=false", "--lr=0.1", "--momentum=0", "--schedule=cosine"} {
		if hash(2, flag) == want {
			t.Errorf("%s changes nothing", flag)
		}
	}
}

func TestUnevenAndEmptyShardsGiveTheWeightsOfOneReplica(t *testing.T) {
	weights := func(replicas string) map[string]*tensor.Tensor {
		path := filepath.Join(t.TempDir(), "weights")
		trainJSON(t, "--steps", "5", "--batch", "7", "--replicas", replicas, "--out", path)
		return kit.Must(dataset.ReadSafetensors(bytes.NewReader(kit.Must(os.ReadFile(path)))))
	}
	want := weights("1")
	kit.Equal(t, want["fc1.weight"].Shape(), tensor.Shape{256, 784})
	for _, replicas := range []string{"3", "9"} {
		for name, got := range weights(replicas) {
			near := func(a, b float32) bool { return max(a-b, b-a) < 1e-6 }
			if !slices.EqualFunc(kit.Must(tensor.View[float32](got)), kit.Must(tensor.View[float32](want[name])), near) {
				t.Errorf("%s differs on %s replicas", name, replicas)
			}
		}
	}
}

func TestSavedWeightsLoadAgainAndHaveTheReportedHash(t *testing.T) {
	path := filepath.Join(t.TempDir(), "weights.safetensors")
	saved, _ := trainJSON(t, "--steps", "2", "--batch", "32", "--out", path)
	kit.Equal(t, fmt.Sprintf("%x", sha256.Sum256(kit.Must(os.ReadFile(path)))), saved.WeightsSHA256)
	loaded, _ := trainJSON(t, "--steps", "0", "--seed", "5", "--init", path)
	kit.Equal(t, loaded, trainResult{TestAccuracy: saved.TestAccuracy, WeightsSHA256: saved.WeightsSHA256, Kernels: saved.Kernels})
}

func TestBadInputGivesOneClearLineAndWritesNothing(t *testing.T) {
	folder := t.TempDir()
	file := func(name string, tensors map[string]*tensor.Tensor, cut int) string {
		data := kit.Safetensors(tensors)
		kit.OK(t, os.WriteFile(filepath.Join(folder, name), data[:len(data)-cut], 0o600))
		return filepath.Join(folder, name)
	}
	small := map[string]*tensor.Tensor{"fc1.bias": tensor.Scalar[float32](1)}
	for want, args := range map[string][]string{
		"not a folder":                  {"--data", filepath.Join(folder, "none")},
		"has no t10k-labels-idx1-ubyte": {"--data", dataCopy(t, "t10k-labels", func([]byte) []byte { return nil })},
		"expected 1568016 bytes":        {"--data", dataCopy(t, "train-images", func(b []byte) []byte { return b[:1000] })},
		"need one uint8 label each":     {"--data", dataCopy(t, "train-labels", func(b []byte) []byte { b[7]--; return b[:len(b)-1] })},
		"of 28x28 pixels":               {"--data", dataCopy(t, "t10k-images", func(b []byte) []byte { b[11], b[15] = 14, 56; return b })},
		"example 1 the label 10":        {"--data", dataCopy(t, "train-labels", func(b []byte) []byte { b[9] = 10; return b })},
		"does not exist; check":         {"--init", filepath.Join(folder, "none")},
		"come with --checkpoint":        {"--checkpoint-every", "5"},
		"folder that can be made":       {"--checkpoint", file("plain", small, 0)},
		"is truncated":                  {"--init", file("cut", small, 10)},
		`"fc1.bias" is float32[]`:       {"--init", file("small", small, 0)},
		"folder does not exist":         {"--out", filepath.Join(folder, "none", "w")},
		"lower the learning rate":       {"--lr", "1e30", "--batch", "8"},
		"--replicas is":                 {"--replicas", "0"},
		"--batch is":                    {"--batch", "-1"},
		"--epochs is":                   {"--epochs", "0"},
		"--steps is":                    {"--steps", "-1"},
		"--lr is":                       {"--lr", "NaN"},
		"--momentum is":                 {"--momentum", "1"},
		"--schedule is":                 {"--schedule", "linear"},
		"must be cnn or mlp":            {"--model", "resnet"},
		"unknown flag":                  {"--speed"},
		"unknown command":               {"--shuffle", "false"},
	} {
		out := filepath.Join(t.TempDir(), "out")
		stdout, stderr, status := lockstep(t, append([]string{"train", "--json", "--out", out}, args...)...)
		if strings.HasPrefix(stderr, "epoch 1/") { // the progress of a run that got past its first step
			_, stderr, _ = strings.Cut(stderr, "\n")
		}
		if status == 0 || stdout != "" || strings.Count(stderr, "\n") != 1 || !strings.Contains(stderr, want) {
			t.Errorf("%v: status %d, output %q, error %q; want %q", args, status, stdout, stderr, want)
		}
		kit.Equal(t, len(kit.Must(os.ReadDir(filepath.Dir(out)))), 0)
	}
}

func TestDevicesListsOneCPUForEachCore(t *testing.T) {
	out, _, _ := lockstep(t, "devices", "--json")
	var first deviceRow
	kit.OK(t, json.NewDecoder(strings.NewReader(out)).Decode(&first))
	kit.Equal(t, []any{first.Name.Short(), strings.Count(out, `"type":"CPU"`)}, []any{"CPU:0", usableCores()})
}

func TestBenchPrintsTheKeysThatScriptsRead(t *testing.T) {
	out, log, _ := lockstep(t, "bench", "dispatch", "--json")
	var row map[string]any
	if json.Unmarshal([]byte(out), &row) != nil || row["peer"] != "lockstep" || row["ns_per_op"] == nil {
		t.Errorf("got %q and %q", out, log)
	}
	if _, log, status := lockstep(t, "bench", "nothing"); status == 0 || !strings.Contains(log, "matmul") {
		t.Errorf("got status %d and %q", status, log)
	}
}
