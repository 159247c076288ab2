package onnx_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

// A model that is written in Go goes out, and comes back to be trained on three replicas.
func Example() {
	ctx := context.Background()
	folder, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(folder) //nolint:errcheck // it is temporary
	device, err := parallel.New(cpu.Devices(3))
	if err != nil {
		log.Panic(err)
	}
	defer device.Close()
	path, trained := filepath.Join(folder, "model.onnx"), filepath.Join(folder, "trained.onnx")
	points := [][]float32{{2, 1}, {3, 0}, {-1, 2}, {0, 3}, {1, -1}}
	data, err := dataset.NewTable([]any{points, []int{0, 0, 1, 1, 0}}, 5)
	if err := errors.Join(err, export(ctx, device, path), fineTune(ctx, device, path, data, trained)); err != nil {
		log.Panic(err)
	}

	served, err := onnx.Load(ctx, device, trained, onnx.WithoutTraining())
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(served.Inputs()[0], served.Outputs()[0])
	fmt.Println(ops.Eval(ctx, device, func(s *ops.Scope) ops.Handle { return ops.ArgMax(s, served.Forward(s, ops.Const(s, points)), 1) }))
	// Output:
	// float32[?,2] float32[?,2]
	// [0, 0, 1, 1, 0] <nil>
}

func export(ctx context.Context, device customdevice.Device, path string) error {
	layers, variables, built := nn.Build(ctx, device, 0, func(b *nn.Builder) nn.Layer {
		return nn.Sequential{nn.NewDense(b, "hidden", 2, 16), nn.ReLU(), nn.NewDense(b, "out", 16, 2)}
	})
	if built != nil {
		return built
	}
	err := onnx.Export(ctx, path, onnx.Program{
		Forward:   func(s *ops.Scope, in []ops.Handle) []ops.Handle { return []ops.Handle{layers.Forward(s, in[0])} },
		Variables: variables,
		Inputs:    []onnx.Value{{Name: "x", DType: tensor.Float32, Shape: tensor.Shape{-1, 2}}},
		Outputs:   []string{"logits"},
	})
	return err
}

func fineTune(ctx context.Context, device customdevice.Device, path string, data dataset.Source, trained string) error {
	model, err := onnx.Load(ctx, device, path)
	if err != nil {
		return err
	}
	optimizer, err := train.NewAdam(ctx, model.Variables())
	if err != nil {
		return err
	}
	_, err = train.Fit(ctx, train.Job{
		Data: data, Optimizer: optimizer, Schedule: train.Constant(0.01), Epochs: 20, Variables: model.Variables(),
		Loss: func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			return ops.CrossEntropy(s, model.Call(s, fields[0])[0], fields[1])
		},
	})
	if err != nil {
		return err
	}
	return model.Save(ctx, trained)
}

func ExampleWithOperator() {
	ctx, device := context.Background(), cpu.New(0)
	defer device.Close() //nolint:errcheck // which cannot fail
	file := modelOf(20, "x float32 ? -> y", "y = com.example.Square x")
	square := onnx.WithOperator(onnx.Operator{
		Domain: "com.example", Name: "Square", PerExample: true,
		Compute: func(s *ops.Scope, _ onnx.Node, in []ops.Handle) []ops.Handle {
			return []ops.Handle{ops.Mul(s, in[0], in[0])}
		},
	})
	model, err := onnx.Parse(ctx, device, file.bytes(), square)
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(ops.Eval(ctx, device, func(s *ops.Scope) ops.Handle { return model.Forward(s, ops.Const(s, []float32{1, 2, 3})) }))
	// Output: [1, 4, 9] <nil>
}
