package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// A llama is the decoder of Touvron et al. (2023), with the parameters' names that transformers gives it.
type llama struct {
	config
	embedding *nn.Embedding
	blocks    []*block
	norm      *nn.RMSNorm
	head      *nn.Dense
	variables []*variable.Variable
}

// A block is attention and then a gated feed-forward network. Each reads the normalized stream, and adds to it.
type block struct {
	attentionNorm, networkNorm *nn.RMSNorm
	attention                  *nn.GroupedAttention
	gate, up, down             *nn.Dense
}

// states maps tokens [examples, positions] to what the head reads. It takes a cache for each block, or none.
func (m *llama) states(s *ops.Scope, tokens ops.Handle, caches map[*block]*nn.KVCache) ops.Handle {
	x := m.embedding.Forward(s, tokens)
	for _, b := range m.blocks {
		h := b.attentionNorm.Forward(s, x)
		x = ops.Add(s, x, b.attention.AttendWith(s, h, h, nn.WithCache(caches[b])))
		h = b.networkNorm.Forward(s, x)
		x = ops.Add(s, x, b.down.Forward(s, ops.Mul(s, ops.SiLU(s, b.gate.Forward(s, h)), b.up.Forward(s, h))))
	}
	return m.norm.Forward(s, x)
}

// load reads a Hugging Face folder. With a rank above 0 its weights are frozen, and the blocks get adapters.
func load(ctx context.Context, device customdevice.Device, folder string, rank int) (*llama, error) {
	c, err := readConfig(folder)
	if err == nil && c.Tied {
		err = checkTie(folder, c)
	}
	if err != nil {
		return nil, err
	}
	skipSpare := variable.WithRenaming(func(name string) string {
		if strings.HasSuffix(name, ".rotary_emb.inv_freq") || c.Tied && name == "lm_head.weight" {
			return ""
		}
		return name
	})
	m, variables, err := nn.Load(ctx, device, 0, folder, func(b *nn.Builder) *llama {
		if rank == 0 {
			return newLlama(b, c)
		}
		m := newLlama(b.Frozen(tensor.Float32), c)
		for _, layer := range m.projections() {
			layer.AddLoRA(b, rank, float64(rank))
		}
		return m
	}, skipSpare, variable.WithMissingAllowed(isAdapter))
	if err != nil {
		return nil, err
	}
	m.variables = variables
	return m, nil
}

func isAdapter(name string) bool { return strings.Contains(name, ".lora_") }

func newLlama(b *nn.Builder, c config) *llama {
	m := &llama{config: c, embedding: nn.NewEmbedding(b, "model.embed_tokens", c.Vocabulary, c.Width)}
	m.embedding.Padding = c.Padding
	for i := range c.Blocks {
		m.blocks = append(m.blocks, newBlock(b, fmt.Sprintf("model.layers.%d.", i), c))
	}
	m.norm = nn.NewRMSNorm(b, "model.norm", c.Width, c.Epsilon)
	if c.Tied {
		m.head = &nn.Dense{Weight: m.embedding.Weight}
	} else {
		m.head = nn.NewDense(b.WithoutBias(), "lm_head", c.Width, c.Vocabulary)
	}
	return m
}

func newBlock(b *nn.Builder, prefix string, c config) *block {
	biased := map[bool]*nn.Builder{true: b, false: b.WithoutBias()}
	attention := nn.NewGroupedAttention(biased[c.AttentionBias], prefix+"self_attn", c.Width, c.Heads, c.KeyHeads, c.HeadSize)
	attention.Causal, attention.Rotary, attention.Dropout = true, c.rotary, c.Dropout
	return &block{
		attentionNorm: nn.NewRMSNorm(b, prefix+"input_layernorm", c.Width, c.Epsilon),
		attention:     attention,
		networkNorm:   nn.NewRMSNorm(b, prefix+"post_attention_layernorm", c.Width, c.Epsilon),
		gate:          nn.NewDense(biased[c.NetworkBias], prefix+"mlp.gate_proj", c.Width, c.Hidden),
		up:            nn.NewDense(biased[c.NetworkBias], prefix+"mlp.up_proj", c.Width, c.Hidden),
		down:          nn.NewDense(biased[c.NetworkBias], prefix+"mlp.down_proj", c.Hidden, c.Width),
	}
}

// projections returns the dense layers of all blocks.
func (m *llama) projections() (layers []*nn.Dense) {
	for _, b := range m.blocks {
		layers = append(layers, b.attention.Query, b.attention.Key, b.attention.Value, b.attention.Out, b.gate, b.up, b.down)
	}
	return layers
}
