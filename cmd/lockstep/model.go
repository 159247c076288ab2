package main

import (
	"context"
	"fmt"
	"hash/crc32"
	"io"
	"os"

	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// A model is that of a run, built in or loaded.
type model struct {
	inputs      []onnx.Value
	variables   []*variable.Variable
	forward     function.Body // its first result is the prediction
	metadata    map[string]string
	save        func(ctx context.Context, path string, metadata map[string]string) error
	fingerprint string // tells it from other models
}

func (t *trainer) openModel(ctx context.Context) (model, error) {
	if isONNX(t.model) {
		return t.loadModel(ctx)
	}
	layers, variables, err := nn.Build(ctx, t.device, t.seed, models[t.model])
	program := onnx.Program{
		Forward:   func(s *ops.Scope, in []ops.Handle) []ops.Handle { return []ops.Handle{layers.Forward(s, in[0])} },
		Variables: variables,
		Inputs:    []onnx.Value{{Name: "image", DType: tensor.Uint8, Shape: tensor.Shape{-1, imageSide, imageSide}}},
		Outputs:   []string{"logits"},
	}
	save := func(ctx context.Context, path string, metadata map[string]string) error {
		program.Metadata = metadata
		return onnx.Export(ctx, path, program)
	}
	return model{program.Inputs, variables, program.Forward, nil, save, t.model}, err
}

func (t *trainer) loadModel(ctx context.Context) (model, error) {
	var options []onnx.Option
	if t.eager {
		options = append(options, onnx.WithoutTracing())
	}
	m, err := onnx.Load(ctx, t.device, t.model, options...)
	if err != nil {
		return model{}, err
	}
	checksum, err := checksumOf(t.model)
	forward := func(s *ops.Scope, in []ops.Handle) []ops.Handle { return m.Call(s, in...) }
	save := func(ctx context.Context, path string, metadata map[string]string) error {
		for key, value := range metadata {
			if err := m.SetMetadata(key, value); err != nil {
				return err
			}
		}
		return m.Save(ctx, path)
	}
	return model{m.Inputs(), m.Variables(), forward, m.Metadata(), save, fmt.Sprintf("an ONNX file with CRC %08x", checksum)}, err
}

func checksumOf(path string) (uint32, error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer file.Close() //nolint:errcheck // it is only read
	hash := crc32.NewIEEE()
	_, err = io.Copy(hash, file)
	return hash.Sum32(), err
}

var models = map[string]func(*nn.Builder) nn.Layer{"mlp": mlp, "cnn": cnn}

func mlp(b *nn.Builder) nn.Layer {
	return nn.Sequential{
		nn.Func(scalePixels), nn.Flatten(),
		nn.NewDense(b, "fc1", imageSide*imageSide, 256), nn.ReLU(),
		nn.NewDense(b, "fc2", 256, 128), nn.ReLU(),
		nn.NewDense(b, "fc3", 128, 100), nn.ReLU(),
		nn.NewDense(b, "fc4", 100, classes),
	}
}

func cnn(b *nn.Builder) nn.Layer {
	return nn.Sequential{
		nn.Func(scalePixels), nn.Func(oneChannel),
		nn.NewConv2D(b, "conv1", 1, 16, 3, ops.WithPadding(1)), nn.ReLU(), nn.MaxPool2D(2),
		nn.NewConv2D(b, "conv2", 16, 32, 3, ops.WithPadding(1)), nn.ReLU(), nn.MaxPool2D(2),
		nn.ChannelsFirst(), nn.Flatten(),
		nn.NewDense(b, "fc1", 32*(imageSide/4)*(imageSide/4), 128), nn.ReLU(),
		nn.NewDense(b, "fc2", 128, classes),
	}
}

func oneChannel(s *ops.Scope, images ops.Handle) ops.Handle { return ops.ExpandDims(s, images, -1) }

// scalePixels runs on the replicas, so that images travel to them as bytes.
func scalePixels(s *ops.Scope, images ops.Handle) ops.Handle {
	return ops.Div(s, ops.Cast(s, images, tensor.Float32), ops.Fill(s, tensor.Float32, 255))
}
