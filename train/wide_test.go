package train_test

import (
	"fmt"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

// trainWide builds 16 dense layers, and trains them with Adam at a batch of 64. It returns by how many times their size
// the process grew.
func trainWide(t testing.TB, width, replicas int, clip float64) float64 {
	const layers, batch, steps = 16, 64, 4
	values := make([]float32, batch*width)
	for i := range values {
		values[i] = float32(i%17) / 17
	}
	data := kit.Must(dataset.NewTable([]any{kit.Must(tensor.Wrap(values, batch, width))}, batch))
	growth := kit.Growth(func() {
		device := kit.Must(parallel.New(cpu.Devices(replicas)))
		defer device.Close()
		network, parameters, err := nn.Build(t.Context(), device, 0, func(b *nn.Builder) nn.Layer {
			var all nn.Sequential
			for i := range layers {
				all = append(all, nn.NewDense(b, fmt.Sprint("fc", i), width, width), nn.ReLU())
			}
			return all
		})
		kit.OK(t, err)
		optimizer := kit.Must(train.NewAdam(t.Context(), parameters))
		defer func() { // or they would count against the next run's start
			for _, v := range append(optimizer.State(), parameters...) {
				v.Destroy(t.Context())
			}
		}()
		kit.Must(train.Fit(t.Context(), train.Job{
			Data: data, Optimizer: optimizer, Schedule: train.Constant(1e-3), Steps: steps, MaxGradientNorm: clip,
			Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
				return nn.SquaredError(s, network.Forward(s, in[0]), in[0])
			},
		}))
	})
	return float64(growth) / float64(layers*width*width*4)
}

// The weights, Adam's two averages and one gradient are four times the model.
func TestAdamNeedsOneCopyOfItsStateOnAnyNumberOfReplicas(t *testing.T) {
	for _, replicas := range []int{1, 16} {
		t.Run(fmt.Sprint(replicas), func(t *testing.T) {
			kit.Alone(t, func() {
				if times := trainWide(t, 1024, replicas, 1); times > 5.5 {
					t.Errorf("the process grew by %.1f times the model", times)
				}
			})
		})
	}
}

func BenchmarkLargeModel(b *testing.B) {
	for _, replicas := range []int{2, 16} {
		b.Run(fmt.Sprint(replicas, "-replicas"), func(b *testing.B) {
			times := 0.0
			for b.Loop() {
				times = max(times, trainWide(b, 2048, replicas, 0))
			}
			b.ReportMetric(times, "memory/model")
		})
	}
}
