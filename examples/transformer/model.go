package main

import (
	"fmt"

	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
)

const (
	window   = 32 // characters that the model sees
	features = 64
	heads    = 4
	blocks   = 2
)

// residual adds to its input what its layers make of it.
func residual(layers ...nn.Layer) nn.Layer {
	return nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Add(s, x, nn.Sequential(layers).Forward(s, x)) })
}

// transformer maps characters [examples, positions] to the logits of the character after each.
func transformer(b *nn.Builder, alphabet int) nn.Layer {
	positions := nn.NewEmbedding(b, "positions", window, features)
	model := nn.Sequential{
		nn.NewEmbedding(b, "characters", alphabet, features),
		nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
			return ops.Add(s, x, positions.Forward(s, ops.Iota(s, x.Dim(1))))
		}),
		nn.Dropout(0.05),
	}
	for i := range blocks {
		name := fmt.Sprintf("block%d.", i)
		model = append(model,
			residual(nn.NewLayerNorm(b, name+"norm1", features), nn.NewCausalAttention(b, name+"attention", features, heads)),
			residual(nn.NewLayerNorm(b, name+"norm2", features),
				nn.NewDense(b, name+"up", features, 4*features), nn.GELU(), nn.NewDense(b, name+"down", 4*features, features)))
	}
	return append(model, nn.NewLayerNorm(b, "norm", features), nn.NewDense(b, "head", features, alphabet))
}
