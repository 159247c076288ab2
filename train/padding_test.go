package train_test

import (
	"context"
	"io"
	"iter"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// A sentences reader gives the tagged tokens of some rows, without those whose tags are ignored.
type sentences []int

func (r *sentences) Read(context.Context) ([]any, error) {
	if len(*r) == 0 {
		return nil, io.EOF
	}
	row := (*r)[0]
	*r = (*r)[1:]
	length := slices.Index(append(slices.Clone(tags[row]), skip), skip)
	return []any{tokens[row][:length], tags[row][:length]}, nil
}

func padded(rows sentences, batch int, options ...dataset.Option) dataset.Source {
	return kit.Must(dataset.NewStream(func(context.Context, int) (dataset.Reader, error) { return new(rows), nil },
		batch, append(options, dataset.WithPadding(0, 4), dataset.WithPadding(1, skip), dataset.WithMask(0))...))
}

var allSentences = sentences{0, 1, 2, 3, 4, 5, 6}

func TestPaddingChangesNoResult(t *testing.T) {
	run := func(d customdevice.Device, data dataset.Source, microBatch int, checkpoints *variable.Checkpoints, steps int) ending {
		job := taggingJob(d, data)
		job.MicroBatch, job.Checkpoints, job.Steps = microBatch, checkpoints, steps
		e := endingOf(job)
		e.Progress.ResumedAt = 0
		return e
	}
	shuffled, three := dataset.WithShuffle(2), kit.Over(t, cpu.Devices(3)...)
	want := run(cpu.New(0), tagged(3, shuffled), 0, nil, 0)
	kit.Equal(t, run(cpu.New(0), padded(allSentences, 3, shuffled, dataset.WithPaddingToMultiple(4)), 0, nil, 0), want, toRounding)

	got := run(three, padded(allSentences, 3, shuffled), 2, nil, 0)
	kit.Equal(t, got, want, toRounding)
	checkpoints := variable.NewCheckpoints(variable.Folder(t.TempDir()))
	run(three, padded(allSentences, 3, shuffled), 2, checkpoints, 4)
	kit.Equal(t, run(three, padded(allSentences, 3, shuffled), 2, checkpoints, 0), got)
	kit.Equal(t, inProcesses(t, []int{1, 2}, func(_ int, d customdevice.Device) ending {
		start, stop := customdevice.Span(d)
		return run(d, padded(allSentences, 3, shuffled, dataset.WithPartition(start, stop, 3)), 2, nil, 0)
	}), got)
}

func TestProcessesWithDataOfTheirOwnPadToOneLength(t *testing.T) {
	// The first process has the shorter rows in the first batch, and none in the last.
	own, together := []sentences{{4, 0, 3, 1}, {6, 2, 4, 6, 5}}, sentences{4, 0, 6, 2, 3, 1, 4, 6, 5}
	want := endingOf(taggingJob(cpu.New(0), padded(together, 4)))
	for _, microBatch := range []int{0, 2} {
		kit.Equal(t, inProcesses(t, []int{1, 2}, func(process int, d customdevice.Device) ending {
			job := taggingJob(d, padded(own[process], 2, dataset.WithLocalData()))
			job.MicroBatch = microBatch
			return endingOf(job)
		}), want, toRounding)
	}
	kit.Equal(t, inProcesses(t, []int{1, 2}, func(process int, d customdevice.Device) float64 {
		job := train.Job{Device: d, WeightedLoss: func(s *ops.Scope, in []ops.Handle) nn.Weighted { return nn.Weigh(s, in[1], in[2]) }}
		return kit.Must(job.Evaluate(context.Background(), padded(own[process], 2, dataset.WithLocalData())))["loss"]
	}), (0+0+3+2+2+4)/12.0)
}

type oneBatch dataset.Batch

func (b oneBatch) Epoch(context.Context, dataset.Cursor) iter.Seq2[dataset.Batch, error] {
	return func(yield func(dataset.Batch, error) bool) { yield(dataset.Batch(b), nil) }
}

func TestPaddingThatDoesNotFitItsBatchIsRefused(t *testing.T) {
	evaluate := func(d customdevice.Device, b oneBatch) error {
		b.Fields = []*tensor.Tensor{kit.Must(tensor.From(tokens))}
		_, err := train.Evaluate(context.Background(), d, b, func(_ *ops.Scope, in []ops.Handle) ops.Handle { return in[0] })
		return err
	}
	kit.Error(t, evaluate(cpu.New(0), oneBatch{Padding: make([]*tensor.Tensor, 2)}), tensor.InvalidArgument, "for 2 of its 1 fields")
	kit.Error(t, evaluate(cpu.New(0), oneBatch{Padding: []*tensor.Tensor{tensor.Scalar(0.5)}}), tensor.InvalidArgument, "one value of its type")
	kit.Error(t, inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) error {
		return evaluate(d, oneBatch{Partial: true, Padding: [][]*tensor.Tensor{nil, {tensor.Scalar[int64](0)}}[process]})
	}), tensor.InvalidArgument, "process 1 pads fields [0]")
}
