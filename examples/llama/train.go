package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"os"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/train"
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
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("--data must be an .npy file: %w", err)
	}
	tokens, err := dataset.ReadNPY(bytes.NewReader(data))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if shape := tokens.Shape(); !tokens.DType().IsInteger() || len(shape) != 2 || shape[1] < 2 {
		return nil, fmt.Errorf("%s holds %v%v; it must have a row of at least two integers for each sequence", path, tokens.DType(), shape)
	}
	return dataset.NewTable([]any{tokens}, batch)
}
