package images_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/images"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

func augmented(folder *images.Folder, side, batchSize int, options ...dataset.Option) *images.Source {
	return kit.Must(images.NewSource(folder, images.Config{
		Transforms: []images.Transform{images.RandomCrop(side, side, side/8), images.RandomHorizontalFlip()},
		Mean:       []float64{0.5}, Deviation: []float64{0.25},
	}, batchSize, append(options, dataset.WithShuffle(1))...))
}

func classifying(d customdevice.Device, data dataset.Source, define func(*nn.Builder) nn.Layer) train.Job {
	model, variables, err := nn.Build(context.Background(), d, 0, define)
	return train.Job{
		Data: data, Variables: kit.Must(variables, err), Schedule: train.Constant(0.01),
		Optimizer: kit.Must(train.NewSGD(context.Background(), variables, train.WithMomentum(0.9))),
		Loss: func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			return nn.CrossEntropy(s, model.Forward(s, fields[0]), fields[1])
		},
	}
}

func TestTrainingHasTheSameBitsAfterAResumeAndInProcesses(t *testing.T) {
	t.Parallel()
	folder := photos(t, 22, 8) // so the last batch has one image, and the second process none
	digestsAfter := func(d customdevice.Device, steps int, checkpoints *variable.Checkpoints, options ...dataset.Option) (string, error) {
		job := classifying(d, augmented(folder, 8, 7, options...), func(b *nn.Builder) nn.Layer {
			return nn.Sequential{nn.NewConv2D(b, "conv", 3, 4, 3), nn.ReLU(), nn.Flatten(), nn.NewDense(b, "out", 6*6*4, 10)}
		})
		job.Steps, job.Checkpoints = steps, checkpoints
		if _, err := train.Fit(t.Context(), job); err != nil {
			return "", err
		}
		var digests strings.Builder
		err := variable.WriteDigests(t.Context(), &digests, 0, job.Variables)
		return digests.String(), err
	}
	three := kit.Over(t, cpu.Devices(3)...)
	want := kit.Must(digestsAfter(three, 10, nil))

	checkpoints := variable.NewCheckpoints(variable.Folder(t.TempDir()))
	for _, steps := range []int{2, 4, 7} {
		if kit.Must(digestsAfter(three, steps, checkpoints)) == want {
			t.Fatalf("training changed nothing after step %d", steps)
		}
	}
	kit.Equal(t, kit.Must(digestsAfter(three, 10, checkpoints, dataset.WithWorkers(5))), want)

	var processes errgroup.Group
	var got [2]string
	for process, transport := range testutil.MemoryTransports(2) {
		processes.Go(func() error {
			d, err := parallel.Join(t.Context(), transport, cpu.Devices(1+process))
			if err != nil {
				return err
			}
			defer d.Close() //nolint:errcheck // the job has ended
			start, stop := customdevice.Span(d)
			got[process], err = digestsAfter(d, 10, nil, dataset.WithPartition(start, stop, 3))
			return err
		})
	}
	kit.OK(t, processes.Wait())
	kit.Equal(t, got[0], want)
}

func resNet20(b *nn.Builder) nn.Layer {
	count := 0
	conv := func(inputs, outputs, size, stride int) nn.Layer {
		count++
		return nn.Sequential{
			nn.NewConv2D(b.WithBias(false), fmt.Sprint("conv", count), inputs, outputs, size, ops.WithStride(stride), ops.WithPadding(size/2)),
			nn.NewBatchNorm(b, fmt.Sprint("norm", count), outputs),
		}
	}
	model, inputs := nn.Sequential{conv(3, 16, 3, 1), nn.ReLU()}, 16
	for block := range 9 {
		outputs := 16 << (block / 3)
		body, shortcut := nn.Sequential{conv(inputs, outputs, 3, outputs/inputs), nn.ReLU(), conv(outputs, outputs, 3, 1)}, nn.Sequential{}
		if outputs > inputs {
			shortcut = append(shortcut, conv(inputs, outputs, 1, 2))
		}
		sum := func(s *ops.Scope, x ops.Handle) ops.Handle {
			return ops.Add(s, body.Forward(s, x), shortcut.Forward(s, x))
		}
		model, inputs = append(model, nn.Func(sum), nn.ReLU()), outputs
	}
	return append(model, nn.GlobalAveragePool(), nn.NewDense(b, "out", inputs, 10))
}

// BenchmarkResNetFromFiles reports the speed from augmented JPEG files as a share of that from memory. Give it -benchtime 7x.
func BenchmarkResNetFromFiles(b *testing.B) {
	const batchSize, warmUp, steps = 64, 5, 35
	folder, d := photos(b, 60*batchSize, 32), kit.Over(b, cpu.Devices(2)...) // enough for reading ahead to the last step
	all, _, err := fieldsOf(augmented(folder, 32, folder.Len()), dataset.Cursor{})
	kit.OK(b, err)
	turn := func(data dataset.Source) func() float64 {
		job := classifying(d, data, resNet20)
		job.Steps = steps
		return func() float64 { return kit.StepsPerSecond(b, job, warmUp) }
	}
	table := kit.Must(dataset.NewTable([]any{all[0][0], all[0][1]}, batchSize, dataset.WithShuffle(1)))
	b.ReportMetric(kit.Ratios(b, turn(table), turn(augmented(folder, 32, batchSize)))[1], "files/memory")
	b.ReportMetric(0, "ns/op")
}

// BenchmarkLoading has an image of the benchmark above for each iteration.
func BenchmarkLoading(b *testing.B) {
	source := augmented(photos(b, 1280, 32), 32, 64)
	b.ReportAllocs()
	b.ResetTimer()
	for loaded := 0; loaded < b.N; {
		for batch, err := range source.Epoch(b.Context(), dataset.Cursor{}) {
			loaded += kit.Must(batch, err).Len()
		}
	}
}
