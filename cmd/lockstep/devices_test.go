package main

import (
	"bytes"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/plugin"
	"github.com/lockstep/lockstep/device/tensorflow"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

func tensorFlowCPUs(t testing.TB, count int) []customdevice.Device {
	devices, err := tensorflow.Open(tensorflow.WithCPUs(count))
	kit.Need(t, !errors.Is(err, tensor.NotFound), "libtensorflow, as LOCKSTEP_TENSORFLOW")
	kit.OK(t, err)
	t.Cleanup(func() { kit.OK(t, closeAll(devices)) })
	return devices[:count]
}

func samplePlugin(t *testing.T) string {
	return kit.SharedLibrary(t, "../../device/plugin/sample/sample.c", "-I../../device/plugin")
}

func TestDevicesListsOursTensorFlowsAndAPlugIns(t *testing.T) {
	tensorFlowCPUs(t, 1)
	out, _, _ := lockstep(t, "devices", "--plugin", samplePlugin(t))
	for _, words := range []string{"device:CPU:0  " + cpu.Kernels(), "device:TF_CPU:0  tensorflow", "device:SAMPLE:1  plugin"} {
		if !strings.Contains(out, words) {
			t.Errorf("%q does not say %q", out, words)
		}
	}
}

func TestADeviceThatIsMissingIsOneClearLine(t *testing.T) {
	t.Setenv("LOCKSTEP_TENSORFLOW", filepath.Join(t.TempDir(), "none.so"))
	for want, args := range map[string]string{
		"conda-forge": "train --device tensorflow", "LOCKSTEP_TENSORFLOW": "devices", "cpu, cuda, opencl or tensorflow": "worker --device abacus", "check the path": "train --plugin none.so",
	} {
		if out, log, status := lockstep(t, strings.Fields(args)...); status == 0 || out != "" || strings.Count(log, "\n") != 1 || !strings.Contains(log, want) {
			t.Errorf("%s: status %d, output %q, error %q", args, status, out, log)
		}
	}
}

func TestTheMLPOnTensorFlowEndsNearTheCPUsWeights(t *testing.T) {
	tensorFlowCPUs(t, 1)
	weights := func(device, kernels string) map[string]*tensor.Tensor {
		path := filepath.Join(t.TempDir(), "weights")
		result, _ := trainJSON(t, "--steps", "20", "--replicas", "2", "--device", device, "--out", path)
		kit.Equal(t, result.Kernels, kernels)
		return kit.Must(dataset.ReadSafetensors(bytes.NewReader(kit.Must(os.ReadFile(path)))))
	}
	want, furthest := weights("cpu", cpu.Kernels()), float32(0)
	for name, got := range weights("tensorflow", "tensorflow") {
		for i, value := range kit.Must(tensor.View[float32](got)) {
			other := kit.Must(tensor.View[float32](want[name]))[i]
			furthest = max(furthest, value-other, other-value)
		}
	}
	if t.Log("the weights differ by up to", furthest); !(furthest < 1e-4) {
		t.Fail()
	}
}

func (e examples) fields() []any { return asFields(e.tensors) }

func sampleExamples(t testing.TB) (training, test examples) {
	first, second, err := readFolder("")
	kit.OK(t, err)
	inputs := []onnx.Value{{Name: "image"}}
	return kit.Must(first.examples(inputs, "label", crossEntropy)), kit.Must(second.examples(inputs, "label", crossEntropy))
}

// trainerOn prepares the command's job on any devices.
func trainerOn(t testing.TB, model string, steps, batch int, devices ...customdevice.Device) (_ *trainer, training, test examples) {
	training, test = sampleExamples(t)
	flags := &trainFlags{model: model, optimizer: "sgd", loss: crossEntropy, steps: steps, batch: batch, rate: 0.05, momentum: 0.9, shuffle: true}
	tr := &trainer{trainFlags: flags, device: kit.Over(t, devices...)}
	kit.OK(t, tr.prepare(t.Context(), true))
	return tr, training, test
}

func TestBothModelsTrainOnTensorFlowWithNoFallbackButCollectives(t *testing.T) {
	kit.SkipIfShort(t)
	for model := range models {
		devices := tensorFlowCPUs(t, 2)
		counted := kit.Must(customdevice.NewFallback(devices[1]))
		tr, training, test := trainerOn(t, model, 40, 32, devices[0], counted)
		kit.OK(t, errors.Join(tr.fit(t.Context(), training, io.Discard), tr.evaluate(t.Context(), test), variable.CheckMirrored(t.Context(), tr.network.variables)))
		kit.Equal(t, []any{slices.Collect(maps.Keys(counted.Counts().OnHost)), len(counted.Counts().Decomposed)}, []any{[]string{"AllReduce"}, 0})
		if *tr.result.TestAccuracy < 0.3 {
			t.Errorf("the %s reached an accuracy of %v", model, *tr.result.TestAccuracy)
		}
	}
}

func TestAMixOfDevicesTrains(t *testing.T) {
	plugged := kit.Must(plugin.Open(samplePlugin(t)))
	kit.OK(t, plugged[1].Close())
	tr, training, test := trainerOn(t, "mlp", 40, 32, cpu.New(0), tensorFlowCPUs(t, 1)[0], plugged[0])
	kit.OK(t, errors.Join(tr.fit(t.Context(), training, io.Discard), tr.evaluate(t.Context(), test), variable.CheckMirrored(t.Context(), tr.network.variables)))
	if *tr.result.TestAccuracy < 0.3 {
		t.Errorf("it reached an accuracy of %v", *tr.result.TestAccuracy)
	}
}
