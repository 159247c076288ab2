package tensorflow_test

import (
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/train"
)

func residentMiB() float64 {
	debug.FreeOSMemory()
	var size, pages int
	kit.Must(fmt.Sscan(string(kit.Must(os.ReadFile("/proc/self/statm"))), &size, &pages))
	return float64(pages*os.Getpagesize()) / (1 << 20)
}

// BenchmarkResidentMemory trains a small convolutional model on two devices for 10,000 steps.
func BenchmarkResidentMemory(b *testing.B) {
	d := kit.Over(b, open(b, 2)...)
	model, parameters, err := nn.Build(b.Context(), d, 0, func(b *nn.Builder) nn.Layer {
		return nn.Sequential{nn.NewConv2D(b, "conv", 1, 4, 3), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten(), nn.NewDense(b, "out", 36, 10)}
	})
	kit.OK(b, err)
	job := train.Job{
		Device: d, Data: kit.Must(dataset.NewTable([]any{[100][8][8][1]float32{}, [100]int{}}, 16)), Steps: 10_000,
		Optimizer: kit.Must(train.NewSGD(b.Context(), parameters, train.WithMomentum(0.9))), Schedule: train.Constant(0.01),
		Loss: func(s *ops.Scope, in []handle) handle { return ops.CrossEntropy(s, model.Forward(s, in[0]), in[1]) },
		AfterStep: func(p train.Progress) error {
			if slices.Contains([]int{1000, 5000, 10_000}, p.Steps) {
				b.ReportMetric(residentMiB(), fmt.Sprint("MiB@", p.Steps))
			}
			return nil
		},
	}
	for b.Loop() {
		kit.Must(train.Fit(b.Context(), job))
	}
}
