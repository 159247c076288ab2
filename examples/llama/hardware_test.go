package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/lockstep/lockstep/device/opencl"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/train"
)

const small, smallTokens = "testdata/stretched", "testdata/stretched/tokens.npy"

func TestOpenCLGivesTheWeightsAndTheTokensOfTheCPU(t *testing.T) {
	kit.GPU(t, opencl.New)
	outcome := func(device string, flags ...string) []any {
		out := t.TempDir()
		loss := trainFor(t, 4, small, smallTokens, append(flags, "--device", device, "--out", out)...)
		said := llamaSays(t, "generate", "--model", out, "--prompt", "1,2,3", "--tokens", "12", "--temperature", "1", "--device", device)
		return []any{loss, kit.Must(os.ReadFile(filepath.Join(out, "model.safetensors"))), said.Tokens}
	}
	for _, flags := range [][]string{{"--replicas", "1"}, {"--replicas", "4", "--lora", "2"}} {
		kit.Equal(t, outcome("opencl", flags...), outcome("cpu", flags...))
	}
}

func TestASteadyStepOnOpenCLIsOneGraphAndOneDownload(t *testing.T) {
	traffic := kit.WatchTraffic(kit.GPU(t, opencl.New))
	m, variables, err := load(t.Context(), traffic.Device, small, 0)
	kit.OK(t, err)
	job := train.Job{
		Data: kit.Must(readTokens(smallTokens, 3)), Loss: m.losses, Optimizer: kit.Must(train.NewAdam(t.Context(), variables)),
		Schedule: train.Constant(0.01), MaxGradientNorm: 1,
	}
	traffic.CheckSteady(t, func(steps int) {
		job.Steps = steps
		kit.Must(train.Fit(t.Context(), job))
	})
}
