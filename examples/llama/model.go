package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/huggingface"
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
	adapters  *nn.Adapters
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

// losses gives that of predicting each token of a sequence but the first.
func (m *llama) losses(s *ops.Scope, fields []ops.Handle) ops.Handle {
	seen, next := ops.Slice(s, fields[0], 1, 0, -1), ops.Slice(s, fields[0], 1, 1, ops.End)
	return m.head.CrossEntropy(s, m.states(s, seen, nil), next)
}

// decoder gives the logits of the next token, and caches what it has made of those before.
func (m *llama) decoder(b *nn.Builder, positions int) nn.Func {
	caches := map[*block]*nn.KVCache{}
	for i, block := range m.blocks {
		caches[block] = nn.NewKVCache(b, fmt.Sprint("cache.", i), 1, positions, m.KeyHeads, m.HeadSize)
	}
	return func(s *ops.Scope, tokens ops.Handle) ops.Handle {
		return m.head.Forward(s, ops.Slice(s, m.states(s, tokens, caches), 1, -1, ops.End))
	}
}

// newLlama makes the model. With a rank above 0 its weights are frozen, and the blocks get adapters.
func newLlama(b *nn.Builder, c config, rank int) *llama {
	if rank != 0 {
		b = b.Frozen(tensor.Float32)
	}
	m := &llama{config: c, adapters: b.Adapters()}
	m.embedding = nn.NewEmbedding(b, "model.embed_tokens", c.Vocabulary, c.Width)
	m.embedding.Padding = c.Padding
	for i := range c.Blocks {
		block := newBlock(b, fmt.Sprintf("model.layers.%d.", i), c)
		if rank != 0 {
			block.addAdapters(b, rank)
		}
		m.blocks = append(m.blocks, block)
	}
	m.norm = nn.NewRMSNorm(b, "model.norm", c.Width, c.Epsilon)
	if c.Tied {
		m.head = &nn.Dense{Weight: m.embedding.Weight}
	} else {
		m.head = nn.NewDense(b.WithBias(false), "lm_head", c.Width, c.Vocabulary)
	}
	return m
}

func newBlock(b *nn.Builder, prefix string, c config) *block {
	attention := nn.NewGroupedAttention(b.WithBias(c.AttentionBias), prefix+"self_attn", c.Width, c.Heads, c.KeyHeads, c.HeadSize)
	attention.Causal, attention.Rotary, attention.Dropout = true, c.rotary, c.Dropout
	return &block{
		attentionNorm: nn.NewRMSNorm(b, prefix+"input_layernorm", c.Width, c.Epsilon),
		attention:     attention,
		networkNorm:   nn.NewRMSNorm(b, prefix+"post_attention_layernorm", c.Width, c.Epsilon),
		gate:          nn.NewDense(b.WithBias(c.NetworkBias), prefix+"mlp.gate_proj", c.Width, c.Hidden),
		up:            nn.NewDense(b.WithBias(c.NetworkBias), prefix+"mlp.up_proj", c.Width, c.Hidden),
		down:          nn.NewDense(b.WithBias(c.NetworkBias), prefix+"mlp.down_proj", c.Hidden, c.Width),
	}
}

func (k *block) addAdapters(b *nn.Builder, rank int) {
	for _, projection := range []*nn.Dense{k.attention.Query, k.attention.Key, k.attention.Value, k.attention.Out, k.gate, k.up, k.down} {
		projection.AddLoRA(b, rank, float64(rank))
	}
}

// A config is the config.json of transformers 4 or 5.
type config struct {
	Activation    string  `json:"hidden_act"`
	Vocabulary    int     `json:"vocab_size"`
	Width         int     `json:"hidden_size"`
	Hidden        int     `json:"intermediate_size"`
	Blocks        int     `json:"num_hidden_layers"`
	Heads         int     `json:"num_attention_heads"`
	KeyHeads      int     `json:"num_key_value_heads"`
	HeadSize      int     `json:"head_dim"`
	Padding       *int    `json:"pad_token_id"`
	Epsilon       float64 `json:"rms_norm_eps"`
	Dropout       float64 `json:"attention_dropout"`
	Causal        bool    `json:"is_causal"`
	Tied          bool    `json:"tie_word_embeddings"`
	AttentionBias bool    `json:"attention_bias"`
	NetworkBias   bool    `json:"mlp_bias"`

	folder *huggingface.Folder
	rotary *nn.Rotary
}

// check refuses what this program would get wrong.
func (c *config) check() error {
	switch {
	case c.Activation != "silu" && c.Activation != "swish":
		return fmt.Errorf("hidden_act is %q; only silu is supported", c.Activation)
	case !c.Causal:
		return errors.New("is_causal is false; only causal models are supported")
	case min(c.Vocabulary, c.Width, c.Hidden, c.Heads, c.KeyHeads) < 1 || c.Blocks > 1<<16:
		return errors.New("its sizes must be positive, with num_hidden_layers at most 65536")
	case c.Heads%c.KeyHeads != 0:
		return errors.New("num_key_value_heads must divide num_attention_heads")
	}
	return nil
}

// load reads a Hugging Face folder.
func load(ctx context.Context, device customdevice.Device, path string, rank int) (*llama, []*variable.Variable, error) {
	c := config{Activation: "silu", Causal: true, Vocabulary: 32000, Width: 4096, Hidden: 11008, Blocks: 32, Heads: 32, Epsilon: 1e-6}
	folder, err := huggingface.Open(path, &c, "llama")
	if err != nil {
		return nil, nil, fmt.Errorf("--model: %w", err)
	}
	c.folder = folder
	c.KeyHeads, c.HeadSize = cmp.Or(c.KeyHeads, c.Heads), cmp.Or(c.HeadSize, c.Width/max(c.Heads, 1))
	if err := c.check(); err != nil {
		return nil, nil, fmt.Errorf("%s/config.json: %w", path, err)
	}
	c.rotary, err = folder.Rotary(c.HeadSize, 10000, 2048)
	if err != nil {
		return nil, nil, err
	}
	if c.Tied {
		folder.Tie("lm_head.weight", "model.embed_tokens.weight")
	}
	return huggingface.Load(ctx, device, 0, folder, func(b *nn.Builder) *llama { return newLlama(b, c, rank) })
}
