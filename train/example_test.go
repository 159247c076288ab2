package train_test

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

func must[T any](result T, err error) T {
	if err != nil {
		panic(err)
	}
	return result
}

func ExampleValidation() {
	ctx := context.Background()
	inputs, classes := [][]float32{{0, 0}, {0, 1}, {1, 0}, {1, 1}}, []int{0, 1, 1, 0}
	heldOut := must(dataset.NewTable([]any{[][]float32{{0.1, 0}, {0.1, 0.9}, {1, 0.1}, {0.9, 1}}, classes}, 4))
	model, variables, err := nn.Build(ctx, cpu.New(0), 0, func(b *nn.Builder) nn.Layer {
		return nn.Sequential{nn.NewDense(b, "hidden", 2, 16), nn.Tanh(), nn.NewDense(b, "out", 16, 2)}
	})
	if err != nil {
		panic(err)
	}
	job := train.Job{
		Data:      must(dataset.NewTable([]any{inputs, classes}, 4)),
		Optimizer: must(train.NewAdam(ctx, variables)),
		Schedule:  train.Constant(0.1),
		Epochs:    1000,
	}
	job.Loss = func(s *ops.Scope, fields []ops.Handle) ops.Handle {
		logits, labels := model.Forward(s, fields[0]), fields[1]
		train.Report(s, "accuracy", train.Correct(s, logits, labels))
		return nn.CrossEntropy(s, logits, labels)
	}
	job.Variables = variables
	job.Validation = train.Validation{Data: heldOut, Maximize: "accuracy", KeepBest: true, Patience: 20}
	job.Average = train.Average{Decay: 0.9}
	done := must(train.Fit(ctx, job))

	fmt.Println(done.OutOfPatience, done.Steps-done.Best.Step, must(job.Evaluate(ctx, heldOut))["accuracy"])
	// Output: true 20 1
}

func Example() {
	ctx, folder := context.Background(), must(os.MkdirTemp("", "checkpoints"))
	defer os.RemoveAll(folder) //nolint:errcheck // it is temporary
	inputs, labels := [][]float32{{0, 0}, {0, 1}, {1, 0}, {1, 1}}, []int{0, 1, 1, 0}

	device := must(parallel.New(cpu.Devices(2)))
	defer device.Close()
	model, variables, err := nn.Build(ctx, device, 0, func(b *nn.Builder) nn.Layer {
		return nn.Sequential{nn.NewDense(b, "hidden", 2, 16), nn.Tanh(), nn.NewDense(b, "out", 16, 2)}
	})
	if err != nil {
		panic(err)
	}
	job := train.Job{
		Data: must(dataset.NewTable([]any{inputs, labels}, 4, dataset.WithShuffle(0))),
		Loss: func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			return nn.CrossEntropy(s, model.Forward(s, fields[0]), fields[1]) // one for each example
		},
		Optimizer: must(train.NewAdam(ctx, variables)),
		Schedule:  train.Constant(0.05),
		Epochs:    100,
	}
	job.Checkpoints = variable.NewCheckpoints(variable.Folder(folder))
	job.CheckpointEvery, job.Variables = 1000, variables
	done := must(train.Fit(ctx, job))

	accuracy := must(train.Evaluate(ctx, device, job.Data, func(s *ops.Scope, fields []ops.Handle) ops.Handle {
		return train.Correct(s, model.Forward(s, fields[0]), fields[1])
	}))
	fmt.Println(done.Steps, accuracy)
	// Output: 100 1
}

func Example_ownLoop() {
	ctx, device := context.Background(), must(parallel.New(cpu.Devices(2)))
	defer device.Close()
	w := must(variable.New(ctx, device, "w", float32(0)))
	optimizer := must(train.NewSGD(ctx, []*variable.Variable{w}))
	for step := range uint64(50) {
		err := ops.Run(ctx, device, func(s *ops.Scope) error {
			s = s.In(ops.Training)
			x, y := parallel.Shard(s, []float32{1, 2, 3}), parallel.Shard(s, []float32{2, 4, 6})
			tape := autodiff.Record(s)
			loss := parallel.Mean(s, nn.SquaredError(s, ops.Mul(s, x, w.Read(s)), y))
			optimizer.Update(s, autodiff.Gradients(tape, loss, optimizer.Parameters()...), ops.Const(s, 0.1))
			return nil
		}, ops.WithSeed(0, step))
		if err != nil {
			panic(err)
		}
	}
	fmt.Printf("%.2f\n", must(tensor.Item[float32](must(ops.Eval(ctx, nil, w.Read)))))
	// Output: 2.00
}

// clamping limits what one replica can add to each element of a gradient.
type clamping struct{ limit float64 }

func (clamping) State() []*variable.Variable { return nil }

func (c clamping) Reduce(s *ops.Scope, _ []*variable.Variable, gradients []ops.Handle) []ops.Handle {
	for i, g := range gradients {
		gradients[i] = ops.Clip(s, g, -c.limit, c.limit)
	}
	return parallel.AllReduceAll(s, gradients, collective.Sum)
}

func ExampleReducer() {
	ctx, device := context.Background(), must(parallel.New(cpu.Devices(2)))
	defer device.Close()
	w := must(variable.New(ctx, device, "w", float32(0)))
	must(train.Fit(ctx, train.Job{
		Data:      must(dataset.NewTable([]any{[]float32{1, 1000}}, 2)), // the replicas' own gradients are 0.5 and 500
		Loss:      func(s *ops.Scope, fields []ops.Handle) ops.Handle { return ops.Mul(s, fields[0], w.Read(s)) },
		Optimizer: must(train.NewSGD(ctx, []*variable.Variable{w})),
		Schedule:  train.Constant(1),
		Steps:     1,
		Reducer:   clamping{limit: 2},
	}))
	fmt.Println(must(tensor.Item[float32](must(ops.Eval(ctx, nil, w.Read)))))
	// Output: -2.5
}

func ExampleNewPowerSGD() {
	ctx, device := context.Background(), must(parallel.New(cpu.Devices(2)))
	defer device.Close()
	model, variables, err := nn.Build(ctx, device, 0, func(b *nn.Builder) nn.Layer {
		return nn.Sequential{nn.NewDense(b, "in", 2, 16), nn.Tanh(), nn.NewDense(b, "hidden", 16, 16), nn.Tanh(), nn.NewDense(b, "out", 16, 2)}
	})
	if err != nil {
		panic(err)
	}
	job := train.Job{
		Data: must(dataset.NewTable([]any{[][]float32{{0, 0}, {0, 1}, {1, 0}, {1, 1}}, []int{0, 1, 1, 0}}, 4)),
		Loss: func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			return nn.CrossEntropy(s, model.Forward(s, fields[0]), fields[1])
		},
		Optimizer: must(train.NewAdam(ctx, variables)),
		Schedule:  train.Constant(0.02),
		Steps:     100,
	}
	job.Reducer = must(train.NewPowerSGD(ctx, variables, 2))
	job.PlainSteps = 10
	fmt.Println(must(train.Fit(ctx, job)).Loss < 0.01)
	// Output: true
}

// A tagReader gives sentences of any length, with a tag for each token.
type tagReader struct{ tokens, tags [][]int }

func (r *tagReader) Read(context.Context) ([]any, error) {
	if len(r.tokens) == 0 {
		return nil, io.EOF
	}
	example := []any{r.tokens[0], r.tags[0]}
	r.tokens, r.tags = r.tokens[1:], r.tags[1:]
	return example, nil
}

func Example_padded() {
	ctx, device := context.Background(), must(parallel.New(cpu.Devices(2)))
	defer device.Close()
	model, variables, err := nn.Build(ctx, device, 0, func(b *nn.Builder) nn.Layer { return nn.NewEmbedding(b, "tags", 4, 2) })
	if err != nil {
		panic(err)
	}
	open := func(context.Context, int) (dataset.Reader, error) {
		return &tagReader{[][]int{{1, 2, 3}, {2}, {3, 1}}, [][]int{{0, 1, 0}, {1}, {0, 0}}}, nil
	}
	job := train.Job{Optimizer: must(train.NewAdam(ctx, variables)), Schedule: train.Constant(0.1), Epochs: 40}

	job.Data = must(dataset.NewStream(open, 32, // of tokens and labels; the mask is field 2
		dataset.WithPadding(0, 0), dataset.WithPadding(1, nn.IgnoredLabel), dataset.WithMask(0), dataset.WithPaddingToMultiple(8)))
	job.WeightedLoss = func(s *ops.Scope, fields []ops.Handle) nn.Weighted {
		logits, labels, mask := model.Forward(s, fields[0]), fields[1], fields[2]
		train.ReportWeighted(s, "accuracy", nn.Weigh(s, train.Correct(s, logits, labels), mask))
		return nn.WeightedCrossEntropy(s, logits, labels, nn.WithLabelSmoothing(0.1))
	}
	done := must(train.Fit(ctx, job))
	fmt.Println(done.Weight, done.Metrics)
	// Output: 6 map[accuracy:1]
}
