package main

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

// companions are the files that go with a model, and that training leaves as they are.
var companions = []string{
	"generation_config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json",
	"added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja",
}

// save writes a folder that transformers loads, with any adapters merged into the weights.
func (m *llama) save(ctx context.Context, original, folder string) error {
	for _, layer := range m.projections() { // a step for each, so that only one weight is ever there twice
		if err := ops.Run(ctx, layer.Weight.Device(), func(s *ops.Scope) error { layer.MergeLoRA(s); return nil }); err != nil {
			return err
		}
	}
	weights := slices.DeleteFunc(slices.Clone(m.variables), func(v *variable.Variable) bool { return isAdapter(v.Name()) })
	if err := variable.SaveWeights(ctx, filepath.Join(folder, "model.safetensors"), weights); err != nil {
		return err
	}
	if err := removeShards(folder); err != nil {
		return err
	}
	for _, name := range companions {
		data, err := os.ReadFile(filepath.Join(original, name))
		if err == nil {
			err = os.WriteFile(filepath.Join(folder, name), data, 0o644)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	m.fields["dtype"], m.fields["torch_dtype"] = json.RawMessage(`"float32"`), json.RawMessage(`"float32"`)
	text, err := json.MarshalIndent(m.fields, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(folder, "config.json"), text, 0o644)
}

// removeShards removes the weights that were there before, as transformers does. A program that goes by their index would miss the new ones.
func removeShards(folder string) error {
	for _, pattern := range []string{"model.safetensors.index.json", "model-?????-of-?????.safetensors"} {
		names, _ := fs.Glob(os.DirFS(folder), pattern) // only a bad pattern fails
		for _, name := range names {
			if err := os.Remove(filepath.Join(folder, name)); err != nil {
				return err
			}
		}
	}
	return nil
}
