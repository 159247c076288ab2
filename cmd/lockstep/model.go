package main

import (
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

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
