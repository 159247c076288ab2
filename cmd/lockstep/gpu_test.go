package main

import (
	"encoding/json"
	"io"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/opencl"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

func TestOpenCLTrainsBothModelsToTheWeightsOfTheCPU(t *testing.T) {
	kit.GPU(t, opencl.New)
	for model := range models {
		for _, replicas := range []string{"1", "3"} {
			args := []string{"--model", model, "--replicas", replicas, "--steps", "8", "--batch", "100"}
			want, _ := trainJSON(t, args...)
			got, _ := trainJSON(t, append(args, "--device", "opencl")...)
			want.Kernels, want.SamplesPerSecond = "opencl", got.SamplesPerSecond
			kit.Equal(t, got, want)
		}
	}
}

func TestEachGPUHasOneReplicaByDefault(t *testing.T) {
	kit.GPU(t, opencl.New)
	got, _ := trainJSON(t, "--device", "opencl", "--steps", "2")
	want, _ := trainJSON(t, "--replicas", strconv.Itoa(len(kit.Must(opencl.List()))), "--steps", "2")
	kit.Equal(t, got.WeightsSHA256, want.WeightsSHA256)
}

func TestAMixOfOpenCLAndTheCPUTrainsToTheWeightsOfTheCPU(t *testing.T) {
	for model := range models {
		hash := func(devices ...customdevice.Device) string {
			tr, training, _ := trainerOn(t, model, 8, 100, devices...)
			kit.OK(t, tr.fit(t.Context(), training, io.Discard))
			kit.OK(t, tr.save(t.Context()))
			return tr.result.WeightsSHA256
		}
		want, twice := hash(cpu.Devices(3)...), kit.GPU(t, opencl.New)
		kit.Equal(t, hash(kit.GPU(t, opencl.New), cpu.New(0), cpu.New(1)), want)
		kit.Equal(t, hash(twice, cpu.New(0), twice), want)
	}
}

func TestASteadyStepOnOpenCLIsOneGraphAndOneDownload(t *testing.T) {
	for model := range models {
		for _, others := range []int{0, 1} {
			traffic := kit.WatchTraffic(kit.GPU(t, opencl.New))
			tr, training, _ := trainerOn(t, model, 0, 32, append([]customdevice.Device{traffic.Device}, cpu.Devices(others)...)...)
			traffic.CheckSteady(t, func(steps int) {
				tr.steps = steps
				kit.OK(t, tr.fit(t.Context(), training, io.Discard))
			})
		}
	}
}

func TestAJobMovesBetweenOpenCLAndTheCPU(t *testing.T) {
	kit.GPU(t, opencl.New)
	job := []string{"train", "--json", "--replicas", "3", "--batch", "100", "--steps", "4"}
	hashOf := func(args ...string) string {
		result, _ := trainJSON(t, slices.Concat(job[2:], args)...)
		return result.WeightsSHA256
	}
	want := hashOf()
	t.Run("by a checkpoint", func(t *testing.T) {
		folder := t.TempDir()
		hashOf("--checkpoint", folder, "--steps", "2", "--device", "opencl")
		kit.Equal(t, hashOf("--checkpoint", folder), want)
	})
	t.Run("eagerly, with a timeline", func(t *testing.T) {
		kit.Equal(t, hashOf("--device", "opencl", "--eager", "--trace", filepath.Join(t.TempDir(), "trace.json")), want)
	})
	t.Run("on workers of both kinds", func(t *testing.T) {
		first, _ := startWorker(t, nil, "--listen", kit.Loopback(), "--device", "opencl")
		second, _ := startWorker(t, nil, "--listen", kit.Loopback(), "--devices", "1")
		result, log := trainJSON(t, slices.Concat(job[2:], patiently, []string{"--workers", first + "," + second})...)
		kit.Equal(t, []any{result.WeightsSHA256, result.Kernels, strings.Contains(log, "round")}, []any{want, cpu.Kernels() + "+opencl", false})
	})
	t.Run("on ranks", func(t *testing.T) {
		out, log, err := onRanks(t, kit.MPIs["Open MPI"], 2, append(job, "--mpi", "--device", "opencl")...)
		if err != nil {
			t.Fatal(err, log)
		}
		kit.Equal(t, outcome(t, out).WeightsSHA256, want)
	})
}

func TestDevicesListsThoseOfOpenCL(t *testing.T) {
	kit.GPU(t, opencl.New)
	out, _, _ := lockstep(t, "devices", "--json")
	for line := range strings.Lines(out) {
		var row deviceRow
		kit.OK(t, json.Unmarshal([]byte(line), &row))
		if row.Name.Short() == "OPENCL:0" && row.Kernels == "opencl" && row.Model != "" && row.MemoryLimit > 0 {
			return
		}
	}
	t.Errorf("the devices are %s", out)
}

func TestAGPUThatIsMissingIsOneClearLine(t *testing.T) {
	t.Setenv("LOCKSTEP_OPENCL", filepath.Join(t.TempDir(), "none.so"))
	t.Setenv("LOCKSTEP_CUDA", filepath.Join(t.TempDir(), "none.so"))
	for args, want := range map[string]string{
		"train --device opencl": "ocl-icd-libopencl1", "worker --device cuda": "install", "train --cublas tf32": "add --device cuda",
		"train --device cuda --cublas half": "float32, tf32 or bfloat16",
	} {
		if out, log, status := lockstep(t, strings.Fields(args)...); status == 0 || out != "" || strings.Count(log, "\n") != 1 || !strings.Contains(log, want) {
			t.Errorf("%s: status %d, output %q, error %q", args, status, out, log)
		}
	}
	if out, log, status := lockstep(t, "devices"); status != 0 || !strings.Contains(out, "CPU:0") || !strings.Contains(log, "none.so") {
		t.Errorf("devices: status %d, output %q, warnings %q", status, out, log)
	}
}

func TestDevicesSaysWhyTheNamedPlatformIsNotListed(t *testing.T) {
	kit.GPU(t, opencl.New)
	t.Setenv("LOCKSTEP_OPENCL_PLATFORM", "Nobody")
	if out, log, status := lockstep(t, "devices"); status != 0 || strings.Contains(out, "OPENCL") || !strings.Contains(log, "Nobody") {
		t.Errorf("status %d, output %q, warnings %q", status, out, log)
	}
}
