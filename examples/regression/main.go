// Regression fits a line to some Go slices, on two devices.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

func main() {
	sizes, prices := [][]float32{{1}, {2}, {3}, {4}, {5}}, [][]float32{{5}, {8}, {11}, {14}, {17}}
	ctx, device := context.Background(), must(parallel.New(cpu.Devices(2)))
	defer device.Close()
	line, variables, err := nn.Build(ctx, device, 0, func(b *nn.Builder) nn.Layer { return nn.NewDense(b, "line", 1, 1) })
	if err != nil {
		log.Panic(err)
	}
	must(train.Fit(ctx, train.Job{
		Data: must(dataset.NewTable([]any{sizes, prices}, 4, dataset.WithShuffle(0))),
		Loss: func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			return nn.SquaredError(s, line.Forward(s, fields[0]), fields[1])
		},
		Optimizer: must(train.NewSGD(ctx, variables, train.WithMomentum(0.8))),
		Schedule:  train.Constant(0.01),
		Epochs:    300,
	}))
	unseen := must(dataset.NewTable([]any{[][]float32{{6}, {10}}}, 4))
	predicted := must(train.Predict(ctx, device, unseen, func(s *ops.Scope, fields []ops.Handle) ops.Handle {
		return line.Forward(s, fields[0])
	}))
	fmt.Printf("%.1f\n", must(tensor.Values[float32](predicted)))
}

func must[T any](result T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return result
}
