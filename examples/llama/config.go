package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// A config is the config.json of transformers 4 or 5.
type config struct {
	Type          string  `json:"model_type"`
	Activation    string  `json:"hidden_act"`
	Quantization  any     `json:"quantization_config"`
	Vocabulary    int     `json:"vocab_size"`
	Width         int     `json:"hidden_size"`
	Hidden        int     `json:"intermediate_size"`
	Blocks        int     `json:"num_hidden_layers"`
	Heads         int     `json:"num_attention_heads"`
	KeyHeads      int     `json:"num_key_value_heads"`
	HeadSize      int     `json:"head_dim"`
	Context       int     `json:"max_position_embeddings"`
	Original      int     `json:"original_max_position_embeddings"`
	Padding       *int    `json:"pad_token_id"`
	Epsilon       float64 `json:"rms_norm_eps"`
	Dropout       float64 `json:"attention_dropout"`
	Causal        bool    `json:"is_causal"`
	Tied          bool    `json:"tie_word_embeddings"`
	AttentionBias bool    `json:"attention_bias"`
	NetworkBias   bool    `json:"mlp_bias"`
	Theta         float64 `json:"rope_theta"`
	Partial       float64 `json:"partial_rotary_factor"`
	Rope4         rope    `json:"rope_scaling"`
	Rope5         rope    `json:"rope_parameters"`

	rotary *nn.Rotary
	fields map[string]json.RawMessage // all of them, for saving
}

type rope struct {
	Type    string  `json:"rope_type"`
	OldType string  `json:"type"`
	Theta   float64 `json:"rope_theta"`
	Partial float64 `json:"partial_rotary_factor"`
	Factor  float64 `json:"factor"`
	Low     float64 `json:"low_freq_factor"`
	High    float64 `json:"high_freq_factor"`
	Context int     `json:"original_max_position_embeddings"`
}

func readConfig(folder string) (config, error) {
	path := filepath.Join(folder, "config.json")
	text, err := os.ReadFile(path)
	if err != nil {
		return config{}, fmt.Errorf("--model must be a Hugging Face folder: %w", err)
	}
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	c := config{Activation: "silu", Causal: true, Vocabulary: 32000, Width: 4096, Hidden: 11008, Blocks: 32, Heads: 32, Context: 2048, Epsilon: 1e-6, Theta: 1e4}
	err = cmp.Or(json.Unmarshal(text, &c), json.Unmarshal(text, &c.fields))
	if err == nil {
		err = c.complete()
	}
	if err != nil {
		return c, fmt.Errorf("%s: %w", path, err)
	}
	return c, nil
}

// complete derives what the file leaves out, and refuses what this program would get wrong.
func (c *config) complete() error {
	c.KeyHeads, c.HeadSize = cmp.Or(c.KeyHeads, c.Heads), cmp.Or(c.HeadSize, c.Width/max(c.Heads, 1))
	r := cmp.Or(c.Rope4, c.Rope5)
	kind, theta := cmp.Or(r.Type, r.OldType, "default"), cmp.Or(r.Theta, c.Theta)
	switch {
	case c.Type != "llama":
		return fmt.Errorf("model_type is %q; only llama is supported", c.Type)
	case c.Activation != "silu" && c.Activation != "swish":
		return fmt.Errorf("hidden_act is %q; only silu is supported", c.Activation)
	case !c.Causal:
		return errors.New("is_causal is false; only causal models are supported")
	case c.Quantization != nil:
		return errors.New("it has a quantization_config; use a model that is not quantized")
	case kind != "default" && kind != "llama3":
		return fmt.Errorf("rope_type is %q; only default and llama3 are supported", kind)
	case cmp.Or(r.Partial, c.Partial, 1) != 1:
		return errors.New("it has a partial_rotary_factor; only whole heads are supported")
	case kind == "llama3" && !(r.Factor > 0 && 0 < r.Low && r.Low < r.High):
		return errors.New("llama3 scaling needs a factor, and a low_freq_factor below its high_freq_factor")
	case min(c.Vocabulary, c.Width, c.Hidden, c.Heads, c.KeyHeads, c.HeadSize) < 1 || theta <= 0 || max(c.Blocks, c.HeadSize) > 1<<16:
		return errors.New("its sizes and rope_theta must be positive, with num_hidden_layers and head_dim at most 65536")
	case c.HeadSize%2 != 0 || c.Heads%c.KeyHeads != 0:
		return errors.New("head_dim must be even, and num_key_value_heads must divide num_attention_heads")
	}
	c.rotary = nn.NewRotary(c.HeadSize, theta)
	if kind == "llama3" {
		c.rotary = c.rotary.Stretched(r.Factor, r.Low, r.High, cmp.Or(c.Original, r.Context, c.Context))
	}
	return nil
}

// checkTie refuses a tied model whose files have a head of its own. Version 4 of transformers drops that, and version 5 keeps it.
func checkTie(folder string, c config) error {
	weights, err := variable.OpenWeights(folder, variable.WithMissingAllowed(func(string) bool { return true }))
	if err != nil {
		return err
	}
	defer weights.Close()
	head, err := weights.Read("lm_head.weight", tensor.Float32, c.Vocabulary, c.Width)
	if head == nil {
		return err
	}
	embedding, err := weights.Read("model.embed_tokens.weight", tensor.Float32, c.Vocabulary, c.Width)
	if embedding != nil && !bytes.Equal(head.Bytes(), embedding.Bytes()) {
		return fmt.Errorf("%s: lm_head.weight differs from the embedding; set tie_word_embeddings to false in config.json", folder)
	}
	return err
}
