package train_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

// normedConv is a convolution with no bias that keeps the images' size but for its stride, and a batch norm.
func normedConv(b *nn.Builder, name string, inputs, outputs, size int, options ...ops.WindowOption) nn.Layer {
	conv := nn.NewConv2D(b.WithBias(false), name+".conv", inputs, outputs, size, append(options, ops.WithPadding(size/2))...)
	return nn.Sequential{conv, nn.NewBatchNorm(b, name+".norm", outputs)}
}

func residual(body, shortcut nn.Sequential) nn.Layer {
	return nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
		return ops.Add(s, body.Forward(s, x), shortcut.Forward(s, x))
	})
}

// resnet is ResNet-20.
func resnet(b *nn.Builder) nn.Layer {
	layers, before := nn.Sequential{normedConv(b, "stem", 3, 16, 3), nn.ReLU()}, 16
	for i, width := range []int{16, 16, 16, 32, 32, 32, 64, 64, 64} {
		name, stride := fmt.Sprint("block", i), ops.WithStride(width/before)
		body := nn.Sequential{normedConv(b, name+".first", before, width, 3, stride), nn.ReLU(), normedConv(b, name+".second", width, width, 3)}
		var shortcut nn.Sequential
		if width != before {
			shortcut = nn.Sequential{normedConv(b, name+".shortcut", before, width, 1, stride)}
		}
		layers, before = append(layers, residual(body, shortcut), nn.ReLU()), width
	}
	return append(layers, nn.GlobalAveragePool(), nn.NewDense(b, "out", before, 10))
}

// mobilenet has the inverted residuals of MobileNetV2.
func mobilenet(b *nn.Builder) nn.Layer {
	layers, before := nn.Sequential{normedConv(b, "stem", 3, 16, 3, ops.WithStride(2)), nn.ReLU6()}, 16
	for i, width := range []int{24, 24, 32, 32, 64, 64} {
		name, wide, stride := fmt.Sprint("block", i), 6*before, 2-i%2
		body := nn.Sequential{
			normedConv(b, name+".expand", before, wide, 1), nn.ReLU6(),
			normedConv(b, name+".depthwise", wide, wide, 3, ops.WithStride(stride), ops.WithGroups(wide)), nn.ReLU6(),
			normedConv(b, name+".project", wide, width, 1),
		}
		if stride == 1 {
			body = nn.Sequential{residual(body, nil)}
		}
		layers, before = append(layers, body), width
	}
	return append(layers, nn.GlobalAveragePool(), nn.NewDense(b, "out", before, 10))
}

// convnetJob trains a model with Adam on random images of 3 channels.
func convnetJob(t testing.TB, d customdevice.Device, define func(*nn.Builder) nn.Layer, examples, batch, side int) train.Job {
	random, pixels, labels := rand.New(rand.NewPCG(1, 2)), make([]float32, examples*side*side*3), make([]int, examples)
	for i := range pixels {
		pixels[i] = 4*random.Float32() - 2
	}
	for i := range labels {
		labels[i] = random.IntN(10)
	}
	model, variables, err := nn.Build(context.Background(), d, 0, define)
	kit.OK(t, err)
	kit.Destroy(t, variables...)
	return train.Job{
		Data:      kit.Must(dataset.NewTable([]any{kit.Must(tensor.New(pixels, examples, side, side, 3)), labels}, batch)),
		Optimizer: kit.Must(train.NewAdam(context.Background(), variables)), Schedule: train.Constant(1e-3), Variables: variables,
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			return ops.CrossEntropy(s, model.Forward(s, in[0]), in[1])
		},
	}
}

// smallConvnet has a layer of each kind that has kernels of its own.
func smallConvnet(b *nn.Builder) nn.Layer {
	return nn.Sequential{
		normedConv(b, "stem", 3, 18, 3, ops.WithDilation(2)), nn.ReLU6(), normedConv(b, "depthwise", 18, 18, 3, ops.WithStride(2), ops.WithGroups(18)),
		nn.NewConvTranspose2D(b, "up", 18, 4, 2, ops.WithStride(2), ops.WithGroups(2)), nn.NewGroupNorm(b, "groups", 2, 4), nn.ReLU(),
		nn.GlobalAveragePool(), nn.NewDense(b, "out", 4, 10),
	}
}

// Its batches have 7 and 3 examples, which leaves replicas empty, and more so in parts.
func TestAConvnetTrainsToTheSameBitsEagerTracedWrappedAndInProcesses(t *testing.T) {
	for _, microBatch := range []int{0, 4} {
		trained := func(d customdevice.Device, eager bool) string {
			job := convnetJob(t, d, smallConvnet, 10, 7, 7)
			job.Steps, job.Eager, job.MicroBatch = 3, eager, microBatch
			return finished(t, job)
		}
		want := trained(kit.Parallel(t, 4), true)
		kit.Equal(t, trained(kit.Parallel(t, 4), false), want)
		kit.Equal(t, trained(kit.Over(t, kit.Parallel(t, 2), kit.CPU(t, 2), kit.Failing(kit.CPU(t, 3), "none", nil)), false), want)
		kit.Equal(t, inProcesses(t, []int{1, 3}, func(_ int, d customdevice.Device) string { return trained(d, false) }), want)
	}
}

// Give the steps as in -benchtime 20x.
func BenchmarkConvnet(b *testing.B) {
	for _, c := range []struct {
		name        string
		define      func(*nn.Builder) nn.Layer
		batch, side int
	}{{"resnet", resnet, 64, 32}, {"mobilenet", mobilenet, 32, 96}} {
		b.Run(c.name, func(b *testing.B) {
			job := convnetJob(b, kit.Parallel(b, 2), c.define, 4*c.batch, c.batch, c.side)
			defer destroy(job)
			kit.ReportExamplesPerSecond(b, job, c.batch)
		})
	}
}
