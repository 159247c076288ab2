package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// losses gives that of predicting each token of a sequence but the first.
func (m *llama) losses(s *ops.Scope, fields []ops.Handle) ops.Handle {
	seen, next := ops.Slice(s, fields[0], 1, 0, -1), ops.Slice(s, fields[0], 1, 1, ops.End)
	return m.head.CrossEntropy(s, m.states(s, seen, nil), next)
}

// fineTune returns the loss of the last batch.
func (m *llama) fineTune(ctx context.Context, data dataset.Source, steps int, rate float64) (float64, error) {
	adam, err := train.NewAdam(ctx, m.variables)
	if err != nil {
		return 0, err
	}
	progress, err := train.Fit(ctx, train.Job{
		Data: data, Loss: m.losses, Optimizer: adam, Schedule: train.Constant(rate), Steps: steps,
		AfterStep: func(p train.Progress) error {
			log.Printf("step %d: loss %.4f", p.Steps, p.Loss)
			return nil
		},
	})
	return progress.Loss, err
}

func readTokens(path string, batch int) (dataset.Source, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("--data must be an .npy file: %w", err)
	}
	defer file.Close()
	tokens, err := dataset.ReadNPY(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if shape := tokens.Shape(); !tokens.DType().IsInteger() || len(shape) != 2 || shape[1] < 2 {
		return nil, fmt.Errorf("%s holds %v%v; it must have a row of at least two integers for each sequence", path, tokens.DType(), shape)
	}
	return dataset.NewTable([]any{tokens}, batch)
}

// save writes a folder that transformers loads, with any adapters merged into the weights.
func (m *llama) save(ctx context.Context, device customdevice.Device, folder string) error {
	for _, layer := range m.projections() { // a step for each, so that only one weight is ever there twice
		if err := ops.Run(ctx, device, func(s *ops.Scope) error { layer.MergeLoRA(s); return nil }); err != nil {
			return err
		}
	}
	weights := slices.DeleteFunc(slices.Clone(m.variables), func(v *variable.Variable) bool { return isAdapter(v.Name()) })
	if err := variable.SaveWeights(ctx, filepath.Join(folder, "model.safetensors"), weights); err != nil {
		return err
	}
	m.fields["dtype"], m.fields["torch_dtype"] = json.RawMessage(`"float32"`), json.RawMessage(`"float32"`)
	text, err := json.MarshalIndent(m.fields, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(folder, "config.json"), text, 0o644)
}
